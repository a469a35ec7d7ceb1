"""Groups steps into episodes: joins chunks, finds episode boundaries and drops duplicates."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from rollforge.offline_rl.data.dataset import UNKNOWN, compute_timesteps
from rollforge.offline_rl.data.spaces import Array


@dataclass(frozen=True)
class Segmentation:
    """The episode boundaries of a dataset's steps, with counts of the irregularities found."""

    starts: Array  # as in OfflineDataset
    repeats: int  # duplicate episodes or chunks that were dropped
    shared_ids: int  # retained episodes that reuse an earlier episode's id with different content
    gaps: int  # splits at missing step numbers
    jumps: int  # splits only because next_obs differs from the following row's obs
    bad_rows: int  # rows dropped by skip_bad_rows
    clock: "Clock | None"


@dataclass(frozen=True)
class Clock:
    """Statistics of a dataset's timestamps."""

    period: float  # the median time between consecutive rows
    is_even: bool
    breaks: int  # splits where the time jumps or decreases


def segment_episodes(
    columns: dict[str, Array], time_limit: int | None, trusts_steps: bool
) -> tuple[Array, Segmentation]:
    """Return the retained steps in order, as indices into `columns`, and their episodes. May modify `columns`.

    `columns` may be a partition of the steps, so its `positions` column has each step's index in order of arrival.
    `time_limit` splits steps that have no episode id. With `trusts_steps`, the step column is used without validation.
    """
    if "time" in columns:
        _sort_by_time(columns)
    ids = columns["episodes"]
    order = np.argsort(ids, kind="stable")
    if "step" in columns and not trusts_steps and not _is_step_counter(columns, order):
        del columns["step"]
    order, repeats = _order_by_step_number(columns) or (order, None)
    boundaries, gaps, jumps = _find_boundaries(columns, order, is_numbered=repeats is not None)
    is_bad = columns["is_bad"][order]
    clock = None
    initial_boundary_count = boundaries.sum()
    boundaries |= is_bad[:-1] | is_bad[1:]
    if "time" in columns:
        clock = _split_at_time_gaps(np.diff(columns["time"][order]), boundaries)
    starts = np.concatenate([[0], np.flatnonzero(boundaries) + 1, [len(order)]])
    if time_limit and ids.min() < 0:
        times = compute_timesteps(starts)
        starts = np.append(np.flatnonzero((times == 0) | ((times % time_limit == 0) & (ids[order] < 0))), len(order))
    is_valid = ~is_bad[starts[:-1]]
    is_retained = (
        _find_unique_episodes(np.where(is_valid, ids[order[starts[:-1]]], -1), starts, columns["hashes"][order])
        & is_valid
    )
    lengths = np.diff(starts)
    retained_ids = ids[order[starts[:-1]]][is_retained]
    reused_id_count = int(((np.diff(retained_ids) == 0) & (retained_ids[1:] >= 0)).sum())
    return order[np.repeat(is_retained, lengths)], Segmentation(
        starts=np.append(0, np.cumsum(lengths[is_retained])),
        repeats=(repeats or 0) + int((is_valid & ~is_retained).sum()),
        shared_ids=max(0, reused_id_count - gaps - int(boundaries.sum() - initial_boundary_count)),
        gaps=gaps,
        jumps=jumps,
        bad_rows=int(is_bad.sum()),
        clock=clock,
    )


def _sort_by_time(columns: dict[str, Array]) -> None:
    """Sort `columns` by timestamp in place if they are in reverse or random order.

    Columns whose timestamps decrease only occasionally are not sorted.
    """
    times = columns["time"]
    ids = columns["episodes"]
    sources = columns["sources"]
    by_id = np.lexsort((ids, sources))
    is_same = (np.diff(ids[by_id]) == 0) & (np.diff(sources[by_id]) == 0)
    if 3 * (np.diff(times[by_id])[is_same] < 0).sum() <= is_same.sum():
        return
    order = np.lexsort((times, ids, sources))
    if 10 * (np.diff(times[order])[is_same] == 0).sum() < is_same.sum():  # else it is time within an episode
        columns |= {name: values[order] for name, values in columns.items()}
        columns["ends"] = columns["is_flagged"]
        columns["positions"] = np.arange(len(order))


def _split_at_time_gaps(deltas: Array, boundaries: Array) -> Clock | None:
    """Mark the gaps in the timestamp differences `deltas` as episode `boundaries`, in place.

    Return the timestamp statistics, or None if the median of `deltas` is not positive, as in a date column.
    """
    episode_deltas = deltas[~boundaries & ~np.isnan(deltas)]
    if not len(episode_deltas) or (period := float(np.median(episode_deltas))) <= 0:
        return None
    is_even = bool((np.abs(episode_deltas - period) <= period / 2).mean() >= 0.75)
    breaks = ~boundaries & ((deltas < 0) | (deltas > period * (1.5 if is_even else 10)))
    boundaries |= breaks
    return Clock(period, is_even, int(breaks.sum()))


def _is_step_counter(columns: dict[str, Array], order: Array) -> bool:
    """Return whether the step column increments by 1. A column named `t` may instead be a time or a temperature."""
    step_numbers = columns["step"]
    ids = columns["episodes"]
    same_id = np.diff(ids[order]) == 0
    deltas = np.diff(step_numbers[order])[same_id]
    if not len(deltas) or not deltas.all():
        return False
    wraps = (deltas < 0) & ((np.diff(columns["positions"][order]) == 1) & (ids[order[1:]] >= 0))[same_id]
    if (deltas == 1).mean() >= 0.5 and not wraps.any():
        return True
    return bool((np.diff(step_numbers[np.lexsort((step_numbers, ids))])[same_id] == 1).all())


def _order_by_step_number(columns: dict[str, Array]) -> tuple[Array, int] | None:
    """Return the deduplicated order by (id, step) and the duplicate count, or None if that key is not unique."""
    ids = columns["episodes"]
    step_numbers = columns.get("step")
    if step_numbers is None or (ids < 0).any():
        return None
    is_sorted = ((np.diff(ids) > 0) | ((np.diff(ids) == 0) & (np.diff(step_numbers) > 0))).all()
    order = np.arange(len(ids)) if is_sorted else np.lexsort((step_numbers, ids))
    same_id = np.diff(ids[order]) == 0
    is_duplicate = same_id & (np.diff(step_numbers[order]) == 0)
    if (is_duplicate & (np.diff(columns["hashes"][order]) != 0)).any():
        return None
    if not is_duplicate.any():
        return order, 0
    is_first_copy = np.append(True, ~is_duplicate)
    copies = np.diff(np.flatnonzero(is_first_copy), append=len(order))
    # Keep the last copy: an episode that was unfinished when first written may have its end flag in a later one.
    return order[np.append(~is_duplicate, True)], int((copies[np.append(True, ~same_id)[is_first_copy]] - 1).sum())


def _find_boundaries(columns: dict[str, Array], order: Array, is_numbered: bool) -> tuple[Array, int, int]:
    """Return a mask of the episode boundaries between consecutive steps, and the counts of gaps and jumps."""
    before, after = order[:-1], order[1:]
    ids = columns["episodes"][order]
    boundaries: Array = (ids[:-1] != ids[1:]) | columns["ends"][before]
    has_next_obs = columns["next_rows"][before] != UNKNOWN
    is_unnamed = ids[1:] < 0
    is_adjacent = np.diff(columns["positions"][order]) == 1
    jumps = has_next_obs & (columns["next_hashes"][before] != columns["obs_hashes"][after])
    deltas = np.diff(columns["step"][order]) if "step" in columns else np.ones(1)
    if not is_numbered:
        is_other_source = columns["sources"][before] != columns["sources"][after]
        # Unless rows are interleaved, a recurring id may continue its episode, repeat it, or belong to a new one.
        id_recurs = ~has_next_obs & ~is_adjacent & (2 * (is_adjacent & ~boundaries).sum() > (~boundaries).sum())
        run_starts = np.append(0, np.flatnonzero(ids[:-1] != ids[1:]) + 1)
        lengths = np.diff(run_starts, append=len(order))
        hashes = columns["hashes"][order]
        matches_first_step = (hashes == np.repeat(hashes[run_starts], lengths))[1:] & ~is_unnamed
        has_end_flag = (
            np.repeat(np.logical_or.reduceat(columns["is_flagged"][order], run_starts), lengths)[1:] & ~is_unnamed
        )
        boundaries |= matches_first_step & (jumps | id_recurs)
        boundaries |= id_recurs & ~has_end_flag & ("step" not in columns)
        boundaries |= is_other_source & (jumps | (~has_next_obs & ~(is_adjacent & has_end_flag)))
        boundaries |= (deltas < 0) & (is_unnamed | ~is_adjacent)
    gaps = ~boundaries & (deltas > 1) & (jumps | ~has_next_obs)
    unlabeled_jumps = ~boundaries & jumps & is_unnamed
    return boundaries | gaps | unlabeled_jumps, int(gaps.sum()), int(unlabeled_jumps.sum())


def _find_unique_episodes(ids: Array, starts: Array, hashes: Array) -> Array:
    """Return a mask of the episodes that are not a copy or a prefix of another episode with the same id."""
    is_retained = np.ones(len(ids), bool)
    same_id = (np.diff(ids) == 0) & (ids[1:] >= 0)
    shared_id_indices = np.flatnonzero(np.append(same_id, False) | np.append(False, same_id))
    for _, indices in groupby(shared_id_indices.tolist(), key=ids.__getitem__):
        contents = sorted((hashes[starts[index] : starts[index + 1]].tobytes(), index) for index in indices)
        for (content, index), (next_content, _) in zip(contents, contents[1:], strict=False):  # noqa: RUF007
            is_retained[index] = not next_content.startswith(content)
    return is_retained
