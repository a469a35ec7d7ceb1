"""Exports the viewer as one HTML file, with the runs' curves and their episodes up to a size limit."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import orjson

from rollforge.errors import InputError
from rollforge.runs.jsonl import find_line_start
from rollforge.runs.jsonl_ranges import iter_coarse_to_fine
from rollforge.utils.files import write_atomically
from rollforge.viewer.episode_search import Query, Record, search_episodes, to_list_row
from rollforge.viewer.html import REPORT_HEADER, render_page
from rollforge.viewer.images import collect_preview_urls
from rollforge.viewer.runs import EPISODE_LOGS, RunIndex, RunReader
from rollforge.viewer.terminal_findings import FindingsReporter
from rollforge.viewer.tokens import make_token_annotator

EPISODE_BYTES = 8 << 20  # the budget for all logs together
IMAGE_BYTES = 8 << 20
_MAX_SAMPLED_GROUPS = 257  # from one log that exceeds its budget


def export_report(runs: RunIndex, file: str, findings_reporter: FindingsReporter) -> None:
    """Write the report of `runs` to `file`, with at most about EPISODE_BYTES and IMAGE_BYTES of data."""
    path = _validate_export_path(file)
    sizes = {
        (run, log): run.file_stats[EPISODE_LOGS[log]][0]
        for run in runs.by_name.values()
        for log in run.get_list_entry()["logs"]
    }
    episodes: dict[RunReader, dict[str, Any]] = {}
    remaining_bytes = EPISODE_BYTES
    # Smallest first, so that the budget that a small log does not use is divided among the larger ones.
    for index, (run, log) in enumerate(sorted(sizes, key=sizes.__getitem__)):
        byte_budget = min(sizes[run, log], remaining_bytes // (len(sizes) - index))
        run.load_settings()
        with run.open_file(EPISODE_LOGS[log]) as log_file:
            format_episode = make_token_annotator(run, EPISODE_LOGS[log])
            episodes.setdefault(run, {})[log] = _select_episodes(
                run, log_file, format_episode, sizes[run, log], byte_budget
            )
        remaining_bytes -= byte_budget
    run_details = []
    for run in runs.by_name.values():
        findings_reporter.report_new_findings(run)
        while (details := run.get_details())["share_read"] < 1:
            pass
        logs = episodes.get(run, {})
        items = (episode for log in logs.values() for episode in log["items"])
        images = collect_preview_urls(run, items, IMAGE_BYTES // len(runs.by_name))
        run_details.append(details | {"episodes": logs, "images": images})
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(render_page({"folder": runs.name, "runs": run_details}), encoding="utf-8")


def _validate_export_path(file: str) -> Path:
    """Return the absolute path of `file`. Raise InputError if it is not writable, or exists and is not a report."""
    path = Path(file).absolute()
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):  # noqa: PTH112
        raise InputError(f"export is {file}, but {path.parent} is not a writable directory.")
    if os.path.lexists(path):
        is_report = False
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as existing:
                is_report = REPORT_HEADER.encode().startswith(existing.read(len(REPORT_HEADER)))
        if not is_report:
            raise InputError(f"export is {file}, which exists and is not a report of the viewer. Choose another name.")
    return path


def _select_episodes(
    run: RunReader, file: IO[bytes], format_episode: Callable[[Record], Record], size: int, byte_budget: int
) -> dict[str, Any]:
    """Return all episodes if `size` fits `byte_budget`, and otherwise complete groups from evenly spaced offsets."""

    def iter_matches(
        query: Query, format_episode: Callable[[Record], Record], max_items: float = math.inf
    ) -> Iterator[Record]:
        while True:
            result = search_episodes(file, query, format_episode, max_items, is_ordered=run.is_training)
            yield from result.items
            if result.cursor is None:
                return
            query = query.model_copy(update={"cursor": result.cursor})

    if size <= byte_budget:
        return {"items": list(iter_matches(Query(tokens=True), format_episode)), "is_sample": False}
    groups: dict[str, tuple[int, list[Record]]] = {}
    visited_offsets = set[int]()
    for position_index in iter_coarse_to_fine(range(_MAX_SAMPLED_GROUPS)):
        if byte_budget <= 0:
            break
        offset = find_line_start(file, max(1, size * position_index // (_MAX_SAMPLED_GROUPS - 1)), size)
        if offset in visited_offsets:  # several positions can fall inside one long line
            continue
        visited_offsets.add(offset)
        if (row := next(iter_matches(Query(newest_first=True, cursor=offset), to_list_row, max_items=1), None)) is None:
            continue
        key = str([row["step"], row.get("task_id"), row.get("group", row.get("sample"))])
        if key not in groups:
            filters = {"first_step": row["step"], "last_step": row["step"], "task": row.get("task_id"), "tokens": True}
            query = Query.model_construct(group=row.get("group"), near=row["place"], **filters)
            groups[key] = offset, list(iter_matches(query, format_episode)) if "group" in row else [row]
            byte_budget -= len(orjson.dumps(groups[key][1]))
    sorted_groups = sorted(groups.values(), key=lambda pair: pair[0])
    return {"items": [episode for _, group in sorted_groups for episode in group], "is_sample": True}
