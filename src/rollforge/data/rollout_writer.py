"""Writes episodes as NeMo Gym rollout files, which `read_episodes` reads back without loss."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from rollforge.data.nemo_gym import ROLLOUT_INDEX, TASK_INDEX, build_request, build_response, build_verdict
from rollforge.data.responses_items import build_token_fields
from rollforge.data.rollouts import (
    FAILURES_SUFFIX,
    INPUTS_SUFFIX,
    ROLLFORGE_KEY,
    LoggedEpisode,
    get_sibling_path,
    parse_rollout,
)
from rollforge.data.row_images import embed_row_images
from rollforge.errors import InputError
from rollforge.images.references import save_referenced_images
from rollforge.runs.directory import IMAGES
from rollforge.types import Row, TokenSequence
from rollforge.utils.files import write_atomically

METRICS_SUFFIX = "_aggregate_metrics.json"


@contextmanager
def open_jsonl_writer(path: Path) -> Iterator[Callable[[object], object]]:
    """Yield a function that writes one JSON record per line. `path` is created atomically when the context exits."""

    def serialize_value(value: Any) -> Any:
        if not is_dataclass(value):
            return str(value)
        return {field.name: getattr(value, field.name) for field in fields(value) if not field.name.startswith("_")}

    def write_record(record: object) -> None:
        line = json.dumps(record, default=serialize_value) + "\n"
        save_referenced_images(line.encode(), path.parent / IMAGES)
        file.write(line)

    with write_atomically(path) as temporary_path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("w", encoding="utf-8") as file:
            yield write_record


def write_rollouts(episodes: Iterable[LoggedEpisode], path: Path) -> Iterator[tuple[LoggedEpisode, Row]]:
    """Write each of `episodes` to `path`, and yield it with its rollout record.

    As in NeMo Gym, task rows and failed episodes are written to sibling files.
    """
    task_indices: dict[str, int] = {}
    task_allocator = _IndexAllocator()
    rollout_allocators = defaultdict[str, _IndexAllocator](_IndexAllocator)
    with ExitStack() as stack:
        write_rollout, write_input, write_failure = (
            stack.enter_context(open_jsonl_writer(output_path))
            for output_path in (path, get_sibling_path(path, INPUTS_SUFFIX), get_sibling_path(path, FAILURES_SUFFIX))
        )
        for episode in episodes:
            task_id = episode.task_id
            if task_id not in task_indices:
                task_indices[task_id] = task_allocator.allocate(
                    int(task_id) if task_id.isdecimal() and len(task_id) < 16 else len(task_indices)
                )
            indices = {
                TASK_INDEX: task_indices[task_id],
                ROLLOUT_INDEX: rollout_allocators[task_id].allocate(episode.sample),
            }
            row, rollout = _build_rollout(episode, indices)
            write_input(embed_row_images(row))
            if episode.reward is None:
                write_failure(rollout)
            else:
                write_rollout(rollout)
            yield episode, rollout


class _IndexAllocator:
    """Allocates unique indices. They can collide when training samples the same task in two steps."""

    def __init__(self) -> None:
        self._allocated: set[int] = set()
        self._next_index = 0

    def allocate(self, preferred_index: int) -> int:
        """Return `preferred_index` if it is non-negative and unused, and otherwise the maximum used index plus 1."""
        index = self._next_index if preferred_index in self._allocated or preferred_index < 0 else preferred_index
        self._allocated.add(index)
        self._next_index = max(self._next_index, index + 1)
        return index


def _build_rollout(episode: LoggedEpisode, indices: dict[str, int]) -> tuple[Row, Row]:
    """Return the input row and rollout record of `episode`, with non-NeMo Gym fields under ROLLFORGE_KEY."""
    task = episode.task
    original = episode.row or {}
    request = build_request(task.messages, task.tools, original.get("responses_create_params"))
    agent = {"type": "responses_api_agents", "name": f"{episode.env or 'rollforge'}_simple_agent"}
    row = {"agent_ref": agent} | original | {"responses_create_params": request} | indices
    output_messages = [dict(message) for message in episode.messages[episode.prompt_length :]]
    assistant_messages = [message for message in output_messages if message["role"] == "assistant"]
    calls = [call for sequence in episode.sequences for call in _iter_model_calls(sequence)]
    if len(calls) == len(episode.turn_order):  # an agent returned to an earlier fork
        calls = [call for _, call in sorted(zip(episode.turn_order, calls, strict=True), key=itemgetter(0))]
    if len(calls) == len(assistant_messages):
        for message, (token_fields, _) in zip(assistant_messages, calls, strict=True):
            message |= token_fields
    usage = episode.prompt_tokens, episode.sampled_tokens
    response = build_response(output_messages, request, usage=usage, is_cut=episode.stop_reason == "length")
    rollout = {"responses_create_params": request, "response": response, "agent_ref": row["agent_ref"], **indices}
    if episode.reward is None:
        rollout |= {"reward": 0.0, "mask_sample": True, "failure_reason": episode.error}
        rollout["_ng_failure_class"] = "agent_run_error"
    else:
        rollout |= build_verdict(episode.reward, episode.rewards, episode.answer)
        if episode.reward_error:
            rollout["reward_error"] = episode.reward_error
    metadata: dict[str, Any] = {"versions": [version for _, version in calls]}
    metadata["added"] = [name for name in ("agent_ref", "responses_create_params") if name not in original]
    rollout[ROLLFORGE_KEY] = metadata
    try:
        parsed_episode = parse_rollout(rollout, row, episode.origin)
    except InputError as error:
        raise InputError(f"{error} So it cannot be written as a NeMo Gym rollout.") from None
    names = [*episode.to_record(), "prompt_length"]
    if episode.row is None:
        names.append("row")
    metadata["episode"] = {
        name: value for name in names if (value := getattr(episode, name)) != getattr(parsed_episode, name)
    }
    return row, rollout


def _iter_model_calls(sequence: TokenSequence) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield the token fields of each completion, with the weight version at its start."""
    for span in sequence.find_completion_spans():
        yield build_token_fields(sequence, span), (sequence.versions[span] or [0])[0]
