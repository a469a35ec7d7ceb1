"""An evaluation's episode file: resuming it, appending to it with progress, and applying the reward floor."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import orjson

from rollforge.rollout.reward_floor import MAX_ERRORS_WITHOUT_SCORE, RewardFloor, raise_if_all_failed
from rollforge.runs.directory import EPISODES, SUMMARY, RunDirectory
from rollforge.types import Episode
from rollforge.utils.files import write_atomically
from rollforge.utils.progress import Progress

_PROGRESS_INTERVAL_SECONDS = 10


class EpisodeRecorder:
    """Appends finished episodes to the run's file, counts their errors, and reports progress."""

    def __init__(self, append: Callable[[object], None], progress: Progress) -> None:
        self.needs_rewrite = False
        self.rescored: dict[tuple[str, int], Episode] = {}  # by task id and sample
        self._append = append
        self._progress = progress
        self._failure_count = 0
        self._reward_error_count = 0
        self._errors: list[str | None] = []  # newest first, up to the first real score, whose entry is None
        self._reward_count = 0
        self._reward_sum = 0.0
        self._last_report_time = time.monotonic()

    def add_stored_episode(self, episode: dict[str, Any]) -> None:
        """Count an episode that was stored before the evaluation was resumed."""
        self._count_errors(None, episode.get("reward_error"))

    def add_episode(self, episode: Episode) -> None:
        """Store `episode`. Raise once MAX_ERRORS_WITHOUT_SCORE episodes have failed and none has a score."""
        self._append(episode)
        self._progress.advance()
        self._progress.log_failure(episode)
        self._count_errors(episode.error, episode.reward_error)
        if episode.reward is not None:
            self._reward_count += 1
            self._reward_sum += episode.reward
        if self._failure_count + self._reward_error_count >= MAX_ERRORS_WITHOUT_SCORE:
            self.require_valid_score()
        if time.monotonic() - self._last_report_time > _PROGRESS_INTERVAL_SECONDS:
            self._report_progress()

    def replace_stored_episode(self, episode: Episode) -> None:
        """Queue `episode` to replace the stored episode with the same task and sample when recording ends."""
        self.rescored[episode.task_id, episode.sample] = episode
        self.needs_rewrite = True

    def require_valid_score(self) -> None:
        """Raise RecoverableError if every episode has a failure or a reward error."""
        raise_if_all_failed(self._errors, "episodes")

    def _count_errors(self, error: str | None, reward_error: str | None) -> None:
        if None not in self._errors:
            self._errors.insert(0, error if reward_error is None else reward_error)
        if reward_error is not None:
            self._reward_error_count += 1
            self.needs_rewrite = True
        elif error is not None:
            self._failure_count += 1

    def _report_progress(self) -> None:
        self._last_report_time = time.monotonic()
        parts = [f"{self._progress.done}/{self._progress.total} episodes"]
        if self._reward_count:
            parts.append(f"reward {self._reward_sum / self._reward_count:.3f}")
        parts.append(f"failed {self._failure_count}")
        if self._reward_error_count:
            parts.append(f"reward errors {self._reward_error_count}")
        self._progress.log_info("  ".join([*parts, f"{self._progress.estimate_remaining_time()} left"]))


def resume_evaluation(
    directory: RunDirectory, progress: Progress, total: int, *, rerun_all: bool = False
) -> set[tuple[str, int]]:
    """Prepare `directory` to run the remainder of its `total` episodes.

    Return the task id and sample index of each retained episode. The summary is deleted, since new episodes make it
    stale. Failed episodes, or all episodes with `rerun_all`, are moved to superseded/ so that they run again.
    """
    (directory.path / SUMMARY).unlink(missing_ok=True)
    if rerun_all:
        directory.rewind_logs({})
    directory.supersede_failures()
    completed_keys = {(episode["task_id"], episode["sample"]) for episode in directory.read_records(EPISODES)}
    pending_count = total - len(completed_keys)
    progress.log_info(f"{pending_count} of {total} episodes to run. The run directory is {directory.path}.")
    return completed_keys


@contextmanager
def record_episodes(
    directory: RunDirectory, progress: Progress, done_count: int, total: int
) -> Iterator[EpisodeRecorder]:
    """Yield a recorder that appends to the `done_count` episodes stored in `directory`.

    Raise RecoverableError if every episode ends in a failure or a reward error.
    """
    with directory.open_appender(EPISODES) as append, progress.show_bar(done_count, total):
        recorder = EpisodeRecorder(append, progress)
        for episode in directory.read_records(EPISODES):
            recorder.add_stored_episode(episode)
        try:
            yield recorder
        finally:
            if recorder.needs_rewrite:
                _rewrite_episodes(directory, recorder.rescored)
    recorder.require_valid_score()


def _rewrite_episodes(directory: RunDirectory, rescored: dict[tuple[str, int], Episode]) -> None:
    """Store the `rescored` episodes, and assign the evaluation's reward floor to each episode with a reward error.

    If no episode has a score from its environment, the reward function may be faulty. Reward errors are then converted
    to failures, which are retried on resume.
    """

    def read_episodes() -> Iterator[dict[str, Any]]:
        for episode in directory.read_records(EPISODES):
            replacement = rescored.get((episode["task_id"], episode["sample"]))
            yield episode if replacement is None else orjson.loads(orjson.dumps(replacement))

    floor = RewardFloor()
    for episode in read_episodes():
        if episode["reward"] is not None and episode.get("reward_error") is None:
            floor.add_score(episode["env"], episode["reward"], episode["rewards"])
    with write_atomically(directory.path / EPISODES) as temporary_path, temporary_path.open("wb") as file:
        for episode in read_episodes():
            if episode.get("reward_error") is not None:
                if floor.score_count:
                    episode.update(reward=floor.reward, rewards=floor.get_named_rewards(episode["env"]))
                else:
                    episode.update(reward=None, error=episode["reward_error"], reward_error=None)
            file.write(orjson.dumps(episode, option=orjson.OPT_APPEND_NEWLINE))
