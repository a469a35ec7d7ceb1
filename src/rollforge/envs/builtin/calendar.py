"""The `calendar` environment: a JSON schedule that satisfies every event's constraints."""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, require_field
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    reject_misspelled_keys,
    select_example_split,
)
from rollforge.errors import InputError
from rollforge.types import Row, Score, Split

_MINUTES_PER_DAY = 24 * 60
_MAX_SOLVED_EVENTS = 14  # the search for an example schedule is exponential in the number of events
_TIME = re.compile(r"(?P<hour>[0-9]{1,2})(?::(?P<minute>[0-5][0-9]))? ?(?P<period>am|pm)?")
_LIST_OF_OBJECTS = re.compile(r"\[\s*+\{")
_INSTRUCTION = 'Reply with a JSON list of the events, each with "event_id", "start_time" (HH:MM) and "duration".'
_EXAMPLES = [
    ((30, "before 11am"), (60, "at 10am")),
    ((45, "after 2pm"), (90, "between 1pm and 3pm")),
    ((60, "at 9:30am"), (15, "before 10am")),
]


@dataclass(frozen=True)
class _Event:
    """An expected event's duration and its range of valid start times, in minutes."""

    duration: int
    earliest_start: int
    latest_start: int


class Calendar:
    """A JSON list of events with the expected durations, within their time constraints and without overlaps."""

    def __init__(self, task: Row) -> None:
        self.events = _parse_expected_events(task)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        rows = []
        for example in _EXAMPLES:
            events = [
                {"event_id": index, "duration": duration, "constraint": constraint}
                for index, (duration, constraint) in enumerate(example)
            ]
            rows.append({"question": f"Schedule these events without overlaps: {json.dumps(events)}", "events": events})
        return select_example_split(rows, split)

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings) -> Fields:
        """Validate the row's expected events, and add a default prompt."""
        _parse_expected_events(row)
        return add_default_prompt(row, _INSTRUCTION, settings)

    async def reward(self, final_text: str) -> Score:
        """Return 1 if the first JSON list of objects is a valid schedule. Without expected events, any text is."""
        if not self.events:
            return Score(bool(final_text.strip()), parsed=bool(final_text.strip()))
        schedule = _extract_schedule(final_text)
        if schedule is None:
            return Score(0, parsed=False)
        if sorted(event_id for event_id, _, _ in schedule) != sorted(self.events):
            return Score(0)
        intervals = []
        for event_id, start, duration in schedule:
            event = self.events[event_id]
            if duration != event.duration or not event.earliest_start <= start <= event.latest_start:
                return Score(0)
            intervals.append((start, start + event.duration))
        return Score(all(end <= next_start for (_, end), (next_start, _) in pairwise(sorted(intervals))))

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        if not self.events:
            return {}
        examples = {"malformed": '[{"event_id": 0'}
        if starts := _find_schedule(self.events):
            schedule = [
                {"event_id": key, "start_time": f"{start // 60}:{start % 60:02}", "duration": self.events[key].duration}
                for key, start in starts.items()
            ]
            examples["right"] = json.dumps(schedule)
        return examples


def _parse_time(value: Any) -> int:
    """Return the minutes since midnight of a time such as "14:30" or "2pm". Raise ValueError if it is invalid."""
    match = _TIME.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match and (match["minute"] or match["period"]):
        hour = int(match["hour"])
        minute = int(match["minute"] or 0)
        if not match["period"] and hour * 60 + minute <= _MINUTES_PER_DAY:
            return hour * 60 + minute
        if match["period"] and hour <= 12:
            return (hour % 12 + (12 if match["period"] == "pm" else 0)) * 60 + minute
    raise ValueError(f"{value!r:.80} is not a time such as '14:30' or '2pm'")


def _extract_schedule(text: str) -> list[tuple[str, int, Any]] | None:
    """Return the id, start and duration of each event in the first list of objects, or None if it is malformed."""
    opening = _LIST_OF_OBJECTS.search(text)
    if not opening:
        return None
    try:
        entries, _ = json.JSONDecoder().raw_decode(text, opening.start())
        return [(str(entry["event_id"]), _parse_time(entry["start_time"]), entry["duration"]) for entry in entries]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _parse_expected_events(row: Row) -> dict[str, _Event]:
    """Return the row's expected events by id. Raise InputError if one is malformed."""
    entries = decode_json_field(require_field(row, "exp_cal_state", "events"))
    if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
        entries_by_id = {str(entry.get("event_id", index)): entry for index, entry in enumerate(entries)}
        entries = entries_by_id if len(entries_by_id) == len(entries) else None
    if not isinstance(entries, dict):
        raise InputError("'events' should be a list of objects, each with its own 'event_id' and a 'duration'.")
    events = {}
    for event_id, entry in entries.items():
        if isinstance(entry, dict):
            reject_misspelled_keys(entry, ("constraint", "min_time", "max_time"), f"event {event_id}")
        try:
            if entry is not None:  # Parquet stores a null for each id that only other rows have
                events[str(event_id)] = _parse_event(entry)
        except ValueError as error:
            raise InputError(f"event {event_id} is invalid: {error}.") from None
    return events


def _parse_event(entry: Any) -> _Event:
    duration = entry.get("duration") if isinstance(entry, dict) else None
    if not isinstance(duration, int) or duration <= 0:
        raise ValueError(f"its 'duration' should be a positive integer of minutes, but is {duration!r}")
    earliest_start = _parse_time(entry.get("min_time") or "0:00")
    latest_start = _parse_time(entry.get("max_time") or "24:00") - duration
    keyword, _, times = str(entry.get("constraint") or "").strip().lower().partition(" ")
    match keyword, times.split(" and "):
        case "", _:
            bounds = (earliest_start, latest_start)
        case "at", [time]:
            bounds = (_parse_time(time), _parse_time(time))
        case "after", [time]:
            bounds = (_parse_time(time), latest_start)
        case "before", [time]:
            bounds = (earliest_start, _parse_time(time) - duration)
        case "between", [start, end]:
            bounds = (_parse_time(start), _parse_time(end) - duration)
        case _:
            raise ValueError(
                f"its 'constraint' is {entry['constraint']!r:.80}, but should be 'at TIME', 'after TIME', "
                "'before TIME' or 'between TIME and TIME'"
            )
    return _Event(duration, max(earliest_start, bounds[0]), min(latest_start, bounds[1]))


def _find_schedule(events: dict[str, _Event]) -> dict[str, int] | None:
    """Return a valid start time for each event, or None if there is none or there are too many events."""
    if len(events) > _MAX_SOLVED_EVENTS:
        return None
    # For each subset of the events, the earliest end time and the start times that reach it.
    schedules: dict[frozenset[str], tuple[int, dict[str, int]]] = {frozenset(): (0, {})}
    for _ in events:
        previous_schedules, schedules = schedules, {}
        for subset, (end, starts) in previous_schedules.items():
            for event_id, event in events.items():
                start = max(end, event.earliest_start)
                if event_id in subset or start > event.latest_start:
                    continue
                best = schedules.get(subset | {event_id})
                if best is None or start + event.duration < best[0]:
                    schedules[subset | {event_id}] = (start + event.duration, starts | {event_id: start})
    return next((starts for _, starts in schedules.values()), None)
