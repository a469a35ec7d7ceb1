"""`rollforge env new`, which creates a working environment and its test from a template."""

import keyword
import shlex
import sys
from pathlib import Path
from typing import Any

from rollforge.envs.builtin.harbor.files import write_tree
from rollforge.envs.builtin.harbor.generated import generate_task
from rollforge.errors import InputError
from rollforge.utils.files import translate_write_errors

_SCAFFOLD_PATH = Path(__file__).with_name("scaffold.py")
_SCAFFOLD_TASK = "fix-function-0"
_TEST_TEMPLATE = """from pathlib import Path

import rollforge


def test_only_correct_answer_is_rewarded():
    result = rollforge.check_environment(f"{{Path(__file__).with_name('{module}.py')}}:{cls}")
    assert result["problems"] == []
"""


def run_command(name: str, harbor: bool = False) -> dict[str, Any]:
    """Write the environment `name` and its test, or a Harbor task. Return the paths, and the value to pass as --env."""
    if harbor:
        return _write_harbor_task(Path(name))
    path = Path(name.removesuffix(".py"))
    module = path.name.replace("-", "_")
    if not module.isidentifier() or keyword.iskeyword(module) or module in sys.stdlib_module_names:
        raise InputError(f"'{path.name}' is not usable as a Python module name. Try a name such as word_game.")
    class_name = module.title().replace("_", "")
    files = {
        path.with_name(f"{module}.py"): _SCAFFOLD_PATH.read_text(encoding="utf-8").replace("Counter", class_name),
        path.with_name(f"test_{module}.py"): _TEST_TEMPLATE.format(module=module, cls=class_name),
    }
    for file in files:
        if file.exists():
            raise InputError(f"{file} already exists. Choose another name.")
    for file, text in files.items():
        with translate_write_errors(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
    return {"files": [str(file) for file in files], "env": f"{next(iter(files))}:{class_name}"}


def _write_harbor_task(directory: Path) -> dict[str, Any]:
    if directory.exists():
        raise InputError(f"{directory} already exists. Choose another name.")
    paths = write_tree(generate_task(_SCAFFOLD_TASK), directory)
    return {"files": list(map(str, paths)), "env": "harbor", "tasks": str(directory)}


def print_result(result: dict[str, Any]) -> None:
    """Print the files that were written, and the commands to run next."""
    print(f"Wrote {result.get('tasks') or ' and '.join(result['files'])}. Next:")
    target = result["env"] + (f" --tasks {shlex.quote(result['tasks'])}" if "tasks" in result else "")
    for command in ("env play {}", "env check {}", "eval --env {} --model HuggingFaceTB/SmolLM2-135M-Instruct"):
        print(f"  rollforge {command.format(target)}")
