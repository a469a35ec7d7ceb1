"""Reads a language model's logged episodes from a run directory, an episodes file or a NeMo Gym rollout file."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from rollforge.data.fields import Fields, format_field_names
from rollforge.data.json_reader import read_json
from rollforge.data.media import require_no_media_fields
from rollforge.data.message_parser import require_image_data
from rollforge.data.messages import add_system_message, build_prompt_messages, parse_messages, parse_row_tools
from rollforge.data.nemo_gym import (
    ROLLOUT_INDEX,
    TASK_INDEX,
    build_token_sequences,
    get_failure_cause,
    is_truncated,
    parse_response_messages,
    parse_verdict_answer,
)
from rollforge.data.rows import find_value_error, validate_rows
from rollforge.data.task_store import open_stored_tasks
from rollforge.errors import InputError
from rollforge.images.store import IMAGE_STORE
from rollforge.runs.directory import EPISODES, EVAL_EPISODES, EVAL_TASK_ROWS, IMAGES, TASK_ROWS, RunDirectory, open_run
from rollforge.types import CompletionOutput, Episode, Message, Row, Task, ToolSchema
from rollforge.utils.files import make_not_found_error

ROLLFORGE_KEY = "rollforge"  # the key in a rollout record for episode fields that NeMo Gym's format lacks
INPUTS_SUFFIX = "_materialized_inputs.jsonl"
FAILURES_SUFFIX = "_failures.jsonl"
_MAX_LINE_CHARACTERS = 256 << 20  # a rollout repeats all prompt ids for each call


@dataclass(slots=True)
class LoggedEpisode(Episode):
    """An episode with its task. `messages[:prompt_length]` is the prompt, and `row` is None if it was not logged."""

    prompt_length: int = 0
    row: Row | None = None
    origin: str = ""  # "rollouts.jsonl, line 3", for error messages

    @property
    def task(self) -> Task:
        """The task that this episode was sampled for."""
        prompt = self.messages[: self.prompt_length]
        return Task(self.task_id, prompt, Fields(self.row or {}), self.origin, self.env, self.tools)

    def to_record(self) -> dict[str, Any]:
        """Return the fields that episodes.jsonl stores."""
        return {episode_field.name: getattr(self, episode_field.name) for episode_field in fields(Episode)}


_EPISODE_FIELDS = {episode_field.name for episode_field in fields(LoggedEpisode)}


def read_episodes(path: str | Path) -> Iterator[LoggedEpisode]:
    """Stream logged episodes, one at a time.

    Args:
        path: A run directory, a JSONL file of episodes, or a NeMo Gym rollout file.

    Yields:
        Each episode with its task. A failed episode has an `error` and no `reward`. `sequences` is empty if token ids
            were not logged.

    Raises:
        InputError: If `path` does not exist or a record is invalid.
    """
    path = Path(path).expanduser()
    rows = _iter_records(path)
    if first_row := next(rows, None):
        parse_records = _parse_rollouts if _is_rollout(first_row[1]) else _parse_episodes
        yield from parse_records(chain([first_row], rows), path / EPISODES if path.is_dir() else path)
    elif path.is_file():  # every rollout may have failed
        yield from _parse_rollouts(rows, path)


def detect_episode_format(path: object) -> str | None:
    """Return "episodes" or "nemo_gym" based on the first row, or None for other data such as offline RL steps."""
    if isinstance(path, str | Path):
        path = Path(path).expanduser()
        with suppress(InputError, OSError):
            if RunDirectory(path).is_run or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
                _, row = next(_iter_records(path), ("", {}))
                if _is_rollout(row):
                    return "nemo_gym"
                if {"task_id", "messages"} <= row.keys():
                    return "episodes"
    return None


def get_sibling_path(path: Path, suffix: str) -> Path:
    """Return the path of NeMo Gym's sibling file with `suffix` for the rollout file `path`."""
    return path.with_name(path.stem + suffix)


def get_tasks_file_name(episodes_file_name: str) -> str:
    """Return the name of the file in a run directory that stores the tasks of `episodes_file_name`."""
    return EVAL_TASK_ROWS if episodes_file_name == EVAL_EPISODES else TASK_ROWS


def _is_rollout(row: Row) -> bool:
    return "responses_create_params" in row and "response" in row


def _iter_records(path: Path) -> Iterator[tuple[str, Row]]:
    """Yield each record of a JSON file or a run's episodes.jsonl, with its location."""
    rows: Iterator[tuple[str, Any]]
    if path.is_dir():
        rows = (
            (f"{path / EPISODES}, line {line_number}", row)
            for line_number, row in enumerate(open_run(path).read_records(EPISODES), 1)
        )
    elif path.is_file():
        rows = read_json(path, _MAX_LINE_CHARACTERS)
    else:
        raise make_not_found_error(path)
    for location, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{location}: an episode is an object, not {type(row).__name__}.")
        yield location, row


def _parse_episodes(rows: Iterator[tuple[str, Row]], path: Path) -> Iterator[LoggedEpisode]:
    """Yield the episodes in Rollforge's format, with rows and tools from the run's stored tasks if available."""
    with ExitStack() as stack:
        run_directory = RunDirectory(path.parent)
        IMAGE_STORE.add_directory(path.parent / IMAGES)
        tasks_file_name = get_tasks_file_name(path.name)
        has_tasks = run_directory.is_run and (run_directory.path / tasks_file_name).exists()
        tasks = stack.enter_context(open_stored_tasks(run_directory, tasks_file_name)) if has_tasks else None

        @cache
        def get_shared_tools(env: str) -> list[ToolSchema]:
            """Return the tools of `env` if all its tasks have the same ones. Used if an agent modified the prompt."""
            serialized_tools = {json.dumps(task.tools) for task in tasks or () if task.env == env}
            return json.loads(serialized_tools.pop()) if len(serialized_tools) == 1 else []

        for location, row in rows:
            if not {"task_id", "messages"} <= row.keys():
                raise InputError(
                    f"{location} is neither an episode, with 'task_id' and 'messages', nor a NeMo Gym rollout, with "
                    f"'responses_create_params' and 'response' (its fields: {format_field_names(row)})."
                )
            messages = parse_messages(row["messages"], f"{location}, field 'messages'")
            extra_fields = Fields({key: value for key, value in row.items() if key not in _EPISODE_FIELDS})
            require_no_media_fields(extra_fields, messages, location)
            require_image_data(messages, location)
            messages = add_system_message(messages, extra_fields, location, None)
            parsed_fields = {"messages": messages, "tools": parse_row_tools(Fields(row), location), "origin": location}
            episode = _validate_episode({"step": 0, "group": 0, "sample": 0} | row | parsed_fields, location)
            task = tasks[episode.task_id] if tasks and episode.task_id in tasks else None
            if task and messages[: len(task.messages)] == task.messages:
                episode.row = task.row
                episode.tools = episode.tools or task.tools
                episode.prompt_length = len(task.messages)
            else:
                episode.tools = episode.tools or get_shared_tools(episode.env)
                episode.prompt_length = episode.prompt_length or _infer_prompt_length(messages, episode.turns)
            yield episode


def _infer_prompt_length(messages: list[Message], turns: int) -> int:
    """Return the index of the first sampled message. The prompt may contain few-shot assistant messages."""
    assistant_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return (assistant_indices[-turns:] or [len(messages)])[0]


class _Item(BaseModel):
    prompt_token_ids: list[NonNegativeInt] | None = None
    generation_token_ids: list[NonNegativeInt] | None = None
    generation_log_probs: list[FiniteFloat] | None = None


class _Usage(BaseModel):
    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None


class _Response(BaseModel):
    output: list[_Item]
    usage: _Usage | None = None


class _RollforgeMetadata(BaseModel):
    episode: dict[str, Any] = {}
    versions: list[int] = []  # the weight version of each model call
    added: list[str] = []  # the fields that the task's row did not have


class _Request(BaseModel):
    instructions: str | None = None


class _Rollout(BaseModel):
    responses_create_params: _Request | None = None
    response: _Response | None = None
    rollforge: _RollforgeMetadata = _RollforgeMetadata()


def _parse_rollouts(rows: Iterator[tuple[str, Row]], path: Path) -> Iterator[LoggedEpisode]:
    """Yield the episodes of a rollout file, then the last attempt of each rollout that never succeeded.

    NeMo Gym stores failed attempts in a sibling file.
    """
    failures: dict[str, str] = {}  # rollout key -> location of its last failure
    if has_failures := (failures_path := get_sibling_path(path, FAILURES_SUFFIX)).is_file():
        failures = {_format_rollout_key(row): location for location, row in _iter_records(failures_path)}
    group_by_request: dict[bytes, int] = {}
    sample_counts = Counter[str]()

    def parse_record(location: str, record: Row) -> LoggedEpisode:
        row = get_task_row(record.get(TASK_INDEX))
        episode = parse_rollout(record, row, location)
        if not episode.task_id:
            request_text = json.dumps([record["responses_create_params"], record.get("agent_ref")], sort_keys=True)
            episode.group = group_by_request.setdefault(
                hashlib.sha256(request_text.encode()).digest(), len(group_by_request)
            )
            episode.task_id = str(episode.group)
        if record.get(ROLLOUT_INDEX) is None:
            sample_counts[episode.task_id] += 1
            episode.sample = sample_counts[episode.task_id] - 1
        return episode

    with _open_task_rows(get_sibling_path(path, INPUTS_SUFFIX)) as get_task_row:
        for location, record in rows:
            if not _is_rollout(record):
                raise InputError(
                    f"{location} is not a NeMo Gym rollout, which has 'responses_create_params' and 'response' (its "
                    f"fields: {format_field_names(record)})."
                )
            failures.pop(_format_rollout_key(record), None)
            yield parse_record(location, record)
        if has_failures:
            for location, record in _iter_records(failures_path):
                if failures.get(_format_rollout_key(record)) == location:
                    yield parse_record(location, {"mask_sample": True} | record)


def _format_rollout_key(record: Row) -> str:
    return repr((record.get(TASK_INDEX), record.get(ROLLOUT_INDEX)))


@contextmanager
def _open_task_rows(path: Path) -> Iterator[Callable[[Any], Row | None]]:
    """Yield a function that returns the input row for a task index, or None. Only file offsets are kept in memory."""
    if not path.is_file():
        yield lambda _: None
        return

    def read_row(offset: int, line_number: int) -> Row:
        file.seek(offset)
        try:
            row = json.loads(file.readline(_MAX_LINE_CHARACTERS))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line_number}: not valid JSON ({error}).") from None
        return next(validate_rows([(f"{path}, line {line_number}", row)]))[1]

    with path.open("rb") as file:
        positions: dict[str, tuple[int, int]] = {}
        offset = 0
        line_number = 0
        while line := file.readline(_MAX_LINE_CHARACTERS):
            line_number += 1
            if not line.isspace():
                positions.setdefault(str(read_row(offset, line_number).get(TASK_INDEX)), (offset, line_number))
            offset += len(line)
        yield lambda index: read_row(*positions[str(index)]) if index is not None and str(index) in positions else None


def parse_rollout(record: Row, row: Row | None, location: str) -> LoggedEpisode:
    """Convert a NeMo Gym rollout `record` to an episode. Raise InputError if it is invalid.

    `row` is its line in the materialized inputs. If it is None, the fields that the grader echoed are used instead.
    """
    request = record.get("responses_create_params") or (row or {}).get("responses_create_params")
    validated = _validate_with_location(
        _Rollout.model_validate, record | {"responses_create_params": request}, location
    )
    metadata = validated.rollforge
    response = validated.response or _Response(output=[])
    request_fields = Fields(responses_create_params=request)
    prompt = build_prompt_messages(request_fields, location, None, None) if request else []
    output_messages = (
        parse_response_messages(record["response"], f"{location}, field 'response.output'") if response.output else []
    )
    versions = iter(metadata.versions)
    calls = []
    for item in response.output:
        if item.prompt_token_ids is not None and item.generation_token_ids is not None:
            completion = CompletionOutput(
                item.generation_token_ids, item.generation_log_probs or [], "stop", next(versions, 0)
            )
            calls.append((item.prompt_token_ids, completion))
    sequences = build_token_sequences(calls, location)
    usage = response.usage or _Usage()
    error = get_failure_cause(record)
    answer, parsed = parse_verdict_answer(record)
    agent = record.get("agent_ref")
    if is_truncated(record.get("response") or {}):
        stop_reason = "length"
    elif record.get("truncated") or (output_messages and output_messages[-1]["role"] == "tool"):
        stop_reason = "turns"
    else:
        stop_reason = "stop"
    task_index = record.get(TASK_INDEX)
    excluded_keys = (*metadata.added, "response", "reward", "reward_error", ROLLFORGE_KEY)
    values = {
        "task_id": "" if task_index is None else task_index,
        "step": 0,
        "group": task_index or 0,
        "sample": record.get(ROLLOUT_INDEX) or 0,
        "messages": prompt + output_messages,
        "stop_reason": stop_reason,
        "reward": None if error else record.get("reward"),
        "error": error,
        "reward_error": None if error else record.get("reward_error"),
        "env": (agent.get("name") if isinstance(agent, dict) else None) or "",
        "rewards": record.get("reward_components") or {},
        "answer": answer,
        "parsed": parsed,
        "turns": sum(message["role"] == "assistant" for message in output_messages),
        "forks": max(len(sequences) - 1, 0),
        "prompt_tokens": usage.input_tokens or sum(len(ids) for ids, _ in calls),
        "sampled_tokens": usage.output_tokens or sum(len(completion.token_ids) for _, completion in calls),
        "sequences": sequences,
        "tools": parse_row_tools(request_fields, location),
        "prompt_length": len(prompt),
        "row": {key: value for key, value in (row or record).items() if key not in excluded_keys and key[:4] != "_ng_"},
    }
    return _validate_episode(values | metadata.episode | {"origin": location}, location)


@cache
def _get_episode_adapter() -> TypeAdapter[list[LoggedEpisode]]:
    return TypeAdapter(list[LoggedEpisode], config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


def _validate_episode(values: dict[str, Any], location: str) -> LoggedEpisode:
    """Return the episode with these field `values`. Raise InputError if one is invalid or cannot be serialized."""
    for name, value in values.items():
        if name != "sequences" and (error_message := find_value_error(value)):
            raise InputError(f"{location}, field '{name}': {error_message}")
    (episode,) = _validate_with_location(_get_episode_adapter().validate_python, [values], location)
    for name, value in episode.to_record().items():
        try:
            orjson.dumps(value)
        except TypeError as error:  # the value could not be written to a run directory
            raise InputError(f"{location}, field '{name}': {error}.") from None
    for sequence in episode.sequences:
        if not len(sequence.token_ids) == len(sequence.trained) == len(sequence.logprobs) or not {
            *sequence.trained
        } <= {0, 1}:
            raise InputError(
                f"{location}, field 'sequences': token_ids, trained (0 or 1) and logprobs should be of one length."
            )
    if episode.error:
        episode.reward = None
    elif episode.reward is None:
        episode.error = "It was logged with no reward."
    return episode


def _validate_with_location[Result](validate: Callable[[Any], Result], value: Any, location: str) -> Result:
    """Return `validate(value)`, converting a ValidationError to an InputError with the location and field name."""
    try:
        return validate(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        name = ".".join(part for part in first_error["loc"] if isinstance(part, str))
        raise InputError(f"{location}, field '{name}': {first_error['msg']}.") from None
