"""Resolves the `env` setting to an environment. Only the Python file that the setting specifies is executed."""

import importlib
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rollforge.config.rollout import EnvEntry, EnvSettings
from rollforge.errors import InputError, suggest_closest_name
from rollforge.user_code.imports import find_local_imports

if TYPE_CHECKING:
    from rollforge.envs.base import Environment

ENTRY_POINT_GROUP = "rollforge.environments"
NEMO_GYM_PREFIX = "nemo_gym:"
_BUILTIN_PACKAGE = "rollforge.envs.builtin"
BUILTIN_ENVIRONMENTS = {
    "calendar": f"{_BUILTIN_PACKAGE}.calendar:Calendar",
    "code": f"{_BUILTIN_PACKAGE}.code:Code",
    "equivalence_rule": f"{_BUILTIN_PACKAGE}.equivalence_rule:EquivalenceRule",
    "format": f"{_BUILTIN_PACKAGE}.format:Format",
    "function_call": f"{_BUILTIN_PACKAGE}.function_call:FunctionCall",
    "guess_number": f"{_BUILTIN_PACKAGE}.guess_number:GuessNumber",
    "harbor": f"{_BUILTIN_PACKAGE}.harbor.environment:Harbor",
    "instruction_following": f"{_BUILTIN_PACKAGE}.instruction_following:InstructionFollowing",
    "judge": f"{_BUILTIN_PACKAGE}.judge:Judge",
    "math": f"{_BUILTIN_PACKAGE}.math:Math",
    "mcqa": f"{_BUILTIN_PACKAGE}.mcqa:MultipleChoice",
    "nvarc": f"{_BUILTIN_PACKAGE}.nvarc:Nvarc",
    "pairwise_judge": f"{_BUILTIN_PACKAGE}.pairwise_judge:PairwiseJudge",
    "python_math": f"{_BUILTIN_PACKAGE}.python_math:PythonMath",
    "mini_swe_agent": f"{_BUILTIN_PACKAGE}.harbor.mini_swe_agent:MiniSweAgent",
    "reasoning_gym": f"{_BUILTIN_PACKAGE}.reasoning_gym:ReasoningGym",
    "reward_model": "rollforge.inference.reward_model:ScoredByModel",  # in `inference`, since it loads a model
    "rubric": f"{_BUILTIN_PACKAGE}.rubric:Rubric",
    "shape_color": f"{_BUILTIN_PACKAGE}.shape_color:ShapeColor",
    "sql": f"{_BUILTIN_PACKAGE}.sql:Sql",
    "string_match": f"{_BUILTIN_PACKAGE}.string_match:StringMatch",
    "structured_output": f"{_BUILTIN_PACKAGE}.structured_output:StructuredOutput",
    "sums": f"{_BUILTIN_PACKAGE}.sums:Sums",
    "terminus": f"{_BUILTIN_PACKAGE}.terminus:Terminus",
    "tool_call": f"{_BUILTIN_PACKAGE}.tool_call:ToolCall",
}
# Substrings of NeMo Gym agent names, mapped to the built-in environments that read their rows.
NEMO_GYM_COUNTERPARTS = {
    "math_with_judge": "math",
    "equivalence_llm_judge": "judge",
    "code_gen": "code",
    "mcqa": "mcqa",
    "ns_tools": "python_math",
    "reasoning_gym": "reasoning_gym",
    "structured_outputs": "structured_output",
    "xlam_fc": "function_call",
    "single_step_tool_use_with_argument_comparison": "tool_call",
    "instruction_following": "instruction_following",
    "calendar": "calendar",
    "format_verification": "format",
    "citation_format": "format",
    "freeform_formatting": "format",
    "string_match": "string_match",
    "equivalence_rule": "equivalence_rule",
    "terminus_judge": "terminus",
    "nvarc": "nvarc",
    "multichallenge": "rubric",
    "inverse_if": "rubric",
    "genrm": "pairwise_judge",
    "genrm_compare": "pairwise_judge",
}
# Keyed by the path as written in a setting: each loaded file's resolved path, and the path of its copy on a worker.
LOADED_FILES: dict[str, Path] = {}
RELOCATED_PATHS: dict[str, Path] = {}
_ADDED_DIRECTORIES: set[str] = set()  # the directories that this module added to sys.path


def list_registered_environments() -> dict[str, str]:
    """Return the `module:name` reference of each registered environment. Built-in names override entry points."""
    from importlib.metadata import entry_points

    return {
        entry_point.name: entry_point.value for entry_point in entry_points(group=ENTRY_POINT_GROUP)
    } | BUILTIN_ENVIRONMENTS


def load_environment(entry: EnvEntry, settings: EnvSettings) -> "Environment":
    """Return the environment for `entry`: a client for a URL, and otherwise the wrapped class or function."""
    from rollforge.envs.python_env import PythonEnvironment  # imported lazily: offline RL does not need it
    from rollforge.envs.trl_rewards import is_trl_reward, trl_rewards

    if isinstance(entry.env, str) and entry.env.startswith(("http://", "https://")):
        from rollforge.envs.remote.connect import connect_environment

        return connect_environment(entry.env, entry, settings)
    if isinstance(entry.env, str) and entry.env.startswith(NEMO_GYM_PREFIX):
        from rollforge.envs.nemo_gym.environment import LoadedNemoGymServer

        return LoadedNemoGymServer(entry.env.removeprefix(NEMO_GYM_PREFIX), entry, settings)
    source, name = resolve_environment(entry.env) if isinstance(entry.env, str) else (entry.env, None)
    name = entry.name or name or str(getattr(source, "__name__", type(source).__name__)).strip("<>")
    if is_trl_reward(source):
        if len(settings.env) > 1:
            raise InputError(
                f"env '{name}' is a TRL-style reward function in a mixture, which routes each task to one environment. "
                "To sum several reward functions, set env=rollforge.trl_rewards(first, second)."
            )
        source = trl_rewards(source)
    return PythonEnvironment(source, name, settings.env_args | entry.args, settings)


def resolve_environment(env: str) -> tuple[Any, str]:
    """Import the class or function that `env` names, and return it with its short name."""
    target = BUILTIN_ENVIRONMENTS.get(env) or (env if ":" in env else list_registered_environments().get(env, env))
    if not (parts := _parse_reference(target)):
        raise InputError(
            f"env is '{env}'. Give file.py:name, package.module:name, an http:// address or one of: "
            f"{', '.join(list_registered_environments())}.{_suggest_environment(env)}"
        )
    source, attribute = parts
    module = importlib.import_module(source) if env in BUILTIN_ENVIRONMENTS else _import_source(source, "env")
    name = attribute if target == env else env
    return _get_module_attribute(module, source, attribute), name


def _suggest_environment(env: str) -> str:
    """Return a hint, to append to an error message, for an `env` value that could not be resolved."""
    if env in NEMO_GYM_COUNTERPARTS:
        return f" Its counterpart here is '{NEMO_GYM_COUNTERPARTS[env]}'."
    if re.fullmatch(r"[\w.-]+:\d+/?", env):
        return f" Did you mean 'http://{env}'?"
    if not env.endswith(".py"):
        return suggest_closest_name(env, list_registered_environments())
    text = Path(env).read_text(errors="replace") if Path(env).is_file() else ""
    defined_names = re.findall(r"^(?:class|def|async def) ([^\W_]\w*)", text, re.MULTILINE)
    name = "reward" if "reward" in defined_names or not defined_names else defined_names[-1]
    return f" Did you mean '{env}:{name}'?"


def resolve_code_reference(code: Any, setting: str) -> Any:
    """Import the object that `code` names as file.py:name or package.module:name. Return a non-string unchanged.

    Raise InputError, naming `setting`, if the reference is malformed or cannot be imported.
    """
    if not isinstance(code, str):
        return code
    if not (parts := _parse_reference(code)):
        hint = f" For a registered environment, give gymnasium:{code}." if setting == "env" else ""
        raise InputError(f"{setting} is '{code}'. Give file.py:name or package.module:name.{hint}")
    source, attribute = parts
    return _get_module_attribute(_import_source(source, setting), source, attribute)


def _parse_reference(code: str) -> tuple[str, str] | None:
    """Split `source:attribute` into its two parts, or return None if `code` does not have that form."""
    source, _, attribute = code.rpartition(":")
    return (source, attribute) if source and attribute.isidentifier() else None


def _get_module_attribute(module: ModuleType, source: str, attribute: str) -> Any:
    if not hasattr(module, attribute):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{source} defines no '{attribute}'.{suggest_closest_name(attribute, functions)}")
    return getattr(module, attribute)


def _import_source(source: str, setting: str) -> ModuleType:
    """Import a .py file or a module. On failure, raise InputError with the last line of user code in the traceback."""
    is_file = source.endswith(".py")
    original_source = source
    source = str(RELOCATED_PATHS.get(source, source))
    if is_file and not Path(source).is_file():
        raise InputError(f"{setting} names the file {source}, which does not exist.")
    if is_file:
        LOADED_FILES[original_source] = Path(source).resolve()
    # A reward file may import sibling modules, and a package may be in the working directory.
    directory = str(Path(source).resolve().parent if is_file else Path.cwd())
    _add_import_directory(
        directory, find_local_imports(LOADED_FILES[original_source], Path(directory)) if is_file else []
    )
    try:
        return _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(directory)]
        user_frames = [
            frame for frame in frames if frame.filename != __file__ and "site-packages" not in frame.filename
        ]
        location = f"{user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else source
        raise InputError(f"{setting} could not be imported. {location}: {type(error).__name__}: {error}") from error


def _add_import_directory(directory: str, imported_paths: list[Path]) -> None:
    """Add `directory` to sys.path after the installed packages, but before other environments' directories.

    Modules from those directories with the same names as `imported_paths` are evicted from sys.modules.
    """
    top_level_names = {
        path.relative_to(directory).parts[0].removesuffix(".py")
        for path in imported_paths
        if path.is_relative_to(directory)
    }
    other_directories = _ADDED_DIRECTORIES - {directory}
    for name in [name for name in sys.modules if other_directories and name.partition(".")[0] in top_level_names]:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        top_level_name = name.partition(".")[0]
        if any(
            file == Path(other, f"{top_level_name}.py") or file.is_relative_to(Path(other, top_level_name))
            for other in other_directories
        ):
            del sys.modules[name]
    if directory in _ADDED_DIRECTORIES or directory not in sys.path:
        entries = [entry for entry in sys.path if entry != directory]
        insert_index = next((index for index, entry in enumerate(entries) if entry in other_directories), len(entries))
        sys.path[:] = [*entries[:insert_index], directory, *entries[insert_index:]]
        _ADDED_DIRECTORIES.add(directory)


def _import_file(path: Path) -> ModuleType:
    """Execute the file at `path` as a new module, and return the module."""
    # The module name is prefixed, so that a user's math.py does not shadow the standard library's.
    module = sys.modules[f"rollforge_env_{path.stem}"] = ModuleType(f"rollforge_env_{path.stem}")
    module.__file__ = str(path.resolve())
    # Compile from source: cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module
