"""Locates and parses the reward file that a Harbor task's tests write."""

import json
import math
import re
import secrets
from dataclasses import dataclass, replace

from rollforge.envs.builtin.harbor.files import FileTree
from rollforge.types import Score

_DEFAULT_DIRECTORY = "/logs/verifier"
_FILE_NAMES = ("reward.json", "reward.txt")  # in order of precedence
_REDIRECTION = re.compile(rb"(>\s*[\"']?)/logs/verifier(/reward\.(?:txt|json))")
_COMMENT = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_ZERO_REWARD = re.compile(rb"echo [\"']?0[\"']? *> *\S*reward\.txt")
_MAX_MAGNITUDE = 1e15


class NoRewardError(Exception):
    """The tests produced no trustworthy reward. The message is the reason."""


@dataclass(frozen=True)
class RewardLocation:
    """The directory of the reward file, its possible names, and the tests that write it there."""

    directory: str
    file_names: list[str]
    tests: FileTree


def locate_reward_file(tests: FileTree) -> RewardLocation:
    """Return where to read the reward, so that a file that the code under test writes is ignored if possible.

    A file that the tests do not name is not theirs. If only shell redirections in test.sh name it, they are changed
    to a random directory.
    """
    sources = {path: _COMMENT.sub(b"", entry.read_bytes()) for path, entry in tests.items()}
    text = b"\n".join(sources.values())
    mention_count = sum(text.count(name.encode()) for name in _FILE_NAMES)
    if mention_count <= len(_ZERO_REWARD.findall(text)):  # another program writes the reward of a successful run
        return RewardLocation(_DEFAULT_DIRECTORY, list(_FILE_NAMES), tests)
    if mention_count > len(_REDIRECTION.findall(sources["test.sh"])):
        return RewardLocation(_DEFAULT_DIRECTORY, [name for name in _FILE_NAMES if name.encode() in text], tests)
    directory = f"/harness/{secrets.token_hex(8)}"
    script = _REDIRECTION.sub(rb"\1%s\2" % directory.encode(), tests["test.sh"].read_bytes())
    return RewardLocation(directory, list(_FILE_NAMES), {**tests, "test.sh": replace(tests["test.sh"], content=script)})


def parse_reward(file_name: str, content: bytes, reward_key: str) -> Score:
    """Return the score in the reward file `file_name`. Raise NoRewardError if it is invalid or ambiguous."""
    try:
        values = json.loads(content) if file_name == "reward.json" else {reward_key: float(content)}
        is_valid = isinstance(values, dict) and all(map(math.isfinite, values.values()))
    except (ValueError, TypeError, OverflowError, RecursionError):
        is_valid = False
    if not is_valid or any(abs(value) > _MAX_MAGNITUDE for value in values.values()):
        raise NoRewardError(f"{file_name} should contain finite numbers, but contains {content[:80]!r}")
    if len(values) == 1:
        return Score(float(*values.values()))
    if reward_key not in values:
        raise NoRewardError(f"reward.json has the keys {list(values)}. Select one with 'reward_key' in env_args")
    components = {name: float(value) for name, value in values.items() if name != reward_key}
    return Score(float(values[reward_key]), rewards=components)
