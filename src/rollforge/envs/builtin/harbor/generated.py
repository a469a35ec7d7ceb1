"""Generates small tasks in Harbor's layout. A task's name, such as `count-lines-2`, is its seed."""

import random
import shlex
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from rollforge.envs.builtin.harbor.files import FileTree, make_text_file, prefix_paths
from rollforge.errors import InputError, suggest_closest_name
from rollforge.types import Row, Split

_WORDS = (
    *("apple", "bridge", "cloud", "delta", "ember", "forest", "garden", "harbor", "island", "jungle", "kettle"),
    *("lemon", "meadow", "north", "ocean", "pepper", "quartz", "river", "stone", "tiger", "valley", "window"),
)
_TASK_CONFIG = """\
schema_version = "1.4"

[agent]
timeout_sec = 120

[verifier]
timeout_sec = 30

[environment]
workdir = "/app"
network_mode = "no-network"
"""
_TEST_SCRIPT = """\
#!/bin/bash
if {condition}; then
    echo 1 >/logs/verifier/reward.txt
else
    echo 0 >/logs/verifier/reward.txt
fi
"""


@dataclass(frozen=True)
class _Definition:
    instruction: str
    files: dict[str, str]
    solution: str  # a shell command
    condition: str  # a shell command that succeeds if the task is solved


def _join_lines(lines: Sequence[object]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _build_content_check(path: str, lines: Sequence[object]) -> str:
    expected = shlex.quote(_join_lines(lines).removesuffix("\n"))
    return f"[[ -f {path} && $(<{path}) == {expected} ]]"


def _define_filter(
    instruction: str, command: str, generator: random.Random, lines: Sequence[object], expected_lines: Sequence[object]
) -> _Definition:
    """Return a task that derives the file `{target}` from the file `{source}`."""
    source, target = (f"{word}.txt" for word in generator.sample(_WORDS, 2))
    return _Definition(
        instruction.format(source=source, target=target),
        {source: _join_lines(lines)},
        f"{command.format(source=source)} > {target}",
        _build_content_check(target, expected_lines),
    )


def _define_copy_file(generator: random.Random) -> _Definition:
    source, target, *lines = generator.sample(_WORDS, 5)
    source, target = f"{source}.txt", f"{target}.txt"
    condition = f"{_build_content_check(source, lines)} && {_build_content_check(target, lines)}"
    return _Definition(f"Copy {source} to {target}.", {source: _join_lines(lines)}, f"cp {source} {target}", condition)


def _define_rename_file(generator: random.Random) -> _Definition:
    source, target, *lines = generator.sample(_WORDS, 5)
    source, target = f"{source}.txt", f"{target}.txt"
    condition = f"[[ ! -e {source} ]] && {_build_content_check(target, lines)}"
    files = {source: _join_lines(lines)}
    return _Definition(f"Rename {source} to {target}.", files, f"mv {source} {target}", condition)


def _define_delete_file(generator: random.Random) -> _Definition:
    target, other = (f"{word}.txt" for word in generator.sample(_WORDS, 2))
    files = {target: "obsolete\n", other: "current\n"}
    return _Definition(f"Delete {target}.", files, f"rm {target}", f"[[ ! -e {target} && -s {other} ]]")


def _define_make_directory(generator: random.Random) -> _Definition:
    name = "_".join(generator.sample(_WORDS, 2))
    files = {"notes.txt": "current\n"}  # Harbor requires the directory environment/
    return _Definition(f"Create the directory {name}.", files, f"mkdir {name}", f"[[ -d {name} ]]")


def _define_count_lines(generator: random.Random) -> _Definition:
    lines = generator.choices(_WORDS, k=generator.randint(20, 90))
    instruction = "Write the number of lines in {source}, and nothing else, to {target}."
    return _define_filter(instruction, "wc -l < {source}", generator, lines, [len(lines)])


def _define_sort_numbers(generator: random.Random) -> _Definition:
    numbers = generator.sample(range(1, 300), 12)
    instruction = "Sort the numbers in {source} in ascending order, into {target}."
    return _define_filter(instruction, "sort -n {source}", generator, numbers, sorted(numbers))


def _define_filter_log(generator: random.Random) -> _Definition:
    levels = generator.sample(["INFO", "WARNING", "ERROR"], 12, counts=[4, 4, 4])
    lines = [f"{level} {generator.choice(_WORDS)}" for level in levels]
    instruction = "Write the lines of {source} that start with " + levels[0] + " to {target}."
    expected_lines = [line for line in lines if line.startswith(levels[0])]
    return _define_filter(instruction, f"grep ^{levels[0]} {{source}}", generator, lines, expected_lines)


def _define_sum_column(generator: random.Random) -> _Definition:
    amounts = {word: generator.randint(1, 500) for word in generator.sample(_WORDS, 9)}
    lines = ["item,amount", *(f"{word},{amount}" for word, amount in amounts.items())]
    instruction = "{source} is a CSV table. Write the sum of its column amount to {target}."
    command = "awk -F, 'NR > 1 {{ sum += $2 }} END {{ print sum }}' {source}"
    return _define_filter(instruction, command, generator, lines, [sum(amounts.values())])


def _define_find_file(generator: random.Random) -> _Definition:
    words = generator.sample(_WORDS, 12)
    files = {f"{words[index]}/{words[index + 4]}.txt": f"{words[index + 8]}\n" for index in range(4)}
    instruction = f"One file contains the word {words[8]}. Write its name, without the directory, to answer.txt."
    solution = f'basename "$(grep -rl {words[8]} .)" > answer.txt'
    return _Definition(instruction, files, solution, _build_content_check("answer.txt", [f"{words[4]}.txt"]))


def _define_fix_function(generator: random.Random) -> _Definition:
    module = generator.choice(_WORDS)
    name, description, wrong_body, right_body = generator.choice(
        [
            ("sum_to", "the sum of 1 to n, inclusive", "sum(range(n))", "sum(range(n + 1))"),
            ("is_even", "whether n is even", "n % 2 == 1", "n % 2 == 0"),
            ("count_digits", "the number of digits in n", "len(str(n)) - 1", "len(str(n))"),
            ("square", "the square of n", "n + n", "n * n"),
        ]
    )
    assertion = f"from {module} import {name}; assert all({name}(n) == ({right_body}) for n in range(1, 200))"
    return _Definition(
        f"{name}(n) in {module}.py should return {description}. Fix it.",
        {f"{module}.py": f"def {name}(n):\n    return {wrong_body}\n"},
        f"sed -i 's/return .*/return {right_body}/' {module}.py",
        f"python3 -c {shlex.quote(assertion)}",
    )


_FAMILIES: dict[str, Callable[[random.Random], _Definition]] = {
    "copy-file": _define_copy_file,
    "count-lines": _define_count_lines,
    "fix-function": _define_fix_function,
    "filter-log": _define_filter_log,
    "find-file": _define_find_file,
    "rename-file": _define_rename_file,
    "delete-file": _define_delete_file,
    "make-directory": _define_make_directory,
    "sort-numbers": _define_sort_numbers,
    "sum-column": _define_sum_column,
}


def _define_task(name: str) -> _Definition:
    family = name.rpartition("-")[0]
    if family not in _FAMILIES:
        hint = suggest_closest_name(family, _FAMILIES)
        raise InputError(f"There is no task family '{family}'.{hint} Families: {', '.join(_FAMILIES)}.")
    return _FAMILIES[family](random.Random(name))


def generate_task(name: str) -> FileTree:
    """Return the files of the task `name`, which is a family and an index."""
    definition = _define_task(name)
    return {
        "instruction.md": make_text_file(definition.instruction),
        "task.toml": make_text_file(_TASK_CONFIG),
        "solution/solve.sh": make_text_file(f"#!/bin/bash\n{definition.solution}\n", is_executable=True),
        "tests/test.sh": make_text_file(_TEST_SCRIPT.format(condition=definition.condition), is_executable=True),
        **prefix_paths({path: make_text_file(text) for path, text in definition.files.items()}, "environment"),
    }


def list_generated_rows(split: Split, families: Sequence[str], tasks_per_family: int) -> list[Row]:
    """Return `tasks_per_family` rows of each of `families` (by default, all). The splits share no instruction."""
    if isinstance(families, str) or type(tasks_per_family) is not int or tasks_per_family < 1:
        raise InputError("env_args: families should be a list of names, and tasks_per_family a positive integer.")
    names_by_family = []
    for family in families or _FAMILIES:
        names = (f"{family}-{index}" for index in range(tasks_per_family * 100))
        names_by_family.append(list(islice((name for name in names if _get_split(name) == split), tasks_per_family)))
    return [{"id": name, "generated_task": name} for names in zip(*names_by_family, strict=True) for name in names]


def _get_split(name: str) -> Split:
    return "held_out" if zlib.crc32(_define_task(name).instruction.encode()) % 4 == 0 else "train"
