"""Decides which validation results a resumed run retains."""

import orjson

from rollforge.runs.checkpoints import TrainerState
from rollforge.runs.directory import BEST, EVAL_EPISODES, EVAL_METRICS, RunDirectory

_REWARD_CHANGE_KEY = "reward_changed_after_step"


def supersede_evaluations(directory: RunDirectory, step: int) -> None:
    """Move best/ and every evaluation to superseded/, since the reward changes after `step`."""
    directory.update_manifest(**{_REWARD_CHANGE_KEY: step})
    if (directory.path / BEST).exists():
        directory.supersede_entry(directory.path / BEST, f"{BEST}-before-step-{step + 1}")
    directory.rewind_logs(directory.get_log_lengths() | {EVAL_METRICS: 0, EVAL_EPISODES: 0})


def get_reward_change_step(directory: RunDirectory) -> int:
    """Return the step after which the reward last changed, or 0."""
    return int(directory.read_manifest().get(_REWARD_CHANGE_KEY, 0))


def get_retained_log_lengths(directory: RunDirectory, trainer_state: TrainerState) -> dict[str, int]:
    """Return each log's byte length at `trainer_state`, including that step's evaluation if it was completed."""
    lengths = dict(trainer_state.log_lengths)
    if not trainer_state.step:
        return lengths
    if get_reward_change_step(directory) >= trainer_state.step:  # the checkpoint's lengths refer to superseded logs
        lengths[EVAL_METRICS] = lengths[EVAL_EPISODES] = 0
    # An evaluation's line of metrics is written after its episodes.
    last_step = trainer_state.step
    for log_name in (EVAL_METRICS, EVAL_EPISODES):
        lengths[log_name], last_step = _skip_lines(directory, log_name, lengths.get(log_name, 0), last_step)
    return lengths


def _skip_lines(directory: RunDirectory, log_name: str, offset: int, max_step: int) -> tuple[int, int]:
    """Skip the complete lines of `log_name`, starting at `offset`, whose step is at most `max_step`.

    Return the byte offset after them, and the step of the last skipped line, or -1 if there is none.
    """
    last_step = -1
    if not (directory.path / log_name).exists():
        return offset, last_step
    with (directory.path / log_name).open("rb") as file:
        file.seek(offset)
        for line in file:
            try:
                step = orjson.loads(line)["step"]
            except orjson.JSONDecodeError:
                break
            if step > max_step or not line.endswith(b"\n"):
                break
            offset += len(line)
            last_step = step
    return offset, last_step
