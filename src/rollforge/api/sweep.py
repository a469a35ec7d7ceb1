"""`rollforge.sweep`: trains one run for each combination of a grid of settings and a list of seeds."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollforge.api.sweep_resume import compute_model_key, is_control_run_unchanged
from rollforge.api.train import open_inputs, resolve_train_settings, train
from rollforge.cluster.cell_process import encode_request, run_cell_process, run_cells_on_ray
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError, RollforgeError, add_error_location, sanitize_message
from rollforge.evaluation.compare_groups import compare_groups
from rollforge.recipes.loader import load_raw_values
from rollforge.runs.directory import RunDirectory
from rollforge.utils.log import log_info, log_warning
from rollforge.utils.text import normalize_name

_MAX_CELLS = 10_000
_MAX_VALUE_CHARACTERS = 32  # in a directory name


@dataclass(frozen=True)
class _Cell:
    """One run of a sweep. `overrides` are the keyword arguments of `train`, and `settings` their validated form."""

    out: str
    overrides: dict[str, Any]
    settings: TrainSettings | ControlTrainSettings


def sweep(
    recipe: str | Path | None = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Sequence[int] | None = None,
    parallel: int = 1,
    metric: str | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Train one run for each combination of `grid` and `seeds`, or resume the sweep in `out`.

    All runs are validated before the first starts. A run that fails does not stop the others.

    Args:
        recipe: As for `train`.
        grid: The values of each setting that varies, such as `{"lr": [1e-5, 2e-5]}`.
        seeds: The seeds of each combination. The default is the `seed` setting.
        parallel: The number of concurrent runs. Above 1, they are Ray tasks, on `cluster` or on this machine.
        metric: The metric of the final table, as for `compare`.
        **overrides: The settings that all runs share, as for `train`. `out` is the sweep's directory.

    Returns:
        `out`, `runs` (all run directories), `failed` (the error of each failed run), `passed` (whether none failed) and
            `comparison` (the grouped result of `compare`, or None). With `dry_run`, nothing is trained.

    Raises:
        InputError: The grid, or a setting of any run, is invalid.
    """
    if not isinstance(parallel, int) or parallel < 1:
        raise InputError(f"parallel (--parallel) is {parallel!r}, but should be an integer of at least 1.")
    shared_values = load_raw_values(TrainSettings, recipe, overrides)
    default_out = Path("runs", f"{Path(recipe).stem}-sweep" if recipe else "sweep")
    out = Path(shared_values.get("out") or default_out).expanduser()
    if RunDirectory(out).is_run:
        raise InputError(f"out is {out}, which is a run directory. Give a separate directory for the sweep.")
    cells = _plan_cells(recipe, _validate_grid(grid or {}, seeds, overrides), seeds, overrides, out)
    result = {"out": str(out), "runs": [cell.out for cell in cells], "failed": {}, "passed": True, "comparison": None}
    if cells[0].settings.dry_run:
        return result

    failed = {}
    for cell, error in _resume_cells(recipe, cells, parallel):
        if error is None:
            log_info(f"Finished {cell.out}.", quiet=cell.settings.quiet)
        else:
            failed[cell.out] = error
            log_warning(f"{cell.out} failed: {error}", quiet=cell.settings.quiet)
    # A failed cell may hold a finished run with other settings, so it is not compared.
    finished_paths = [cell.out for cell in cells if cell.out not in failed]
    comparison = compare_groups(finished_paths, metric) if finished_paths else None
    return result | {"failed": failed, "passed": not failed, "comparison": comparison}


def _validate_grid(
    grid: Mapping[str, Sequence[Any]], seeds: Sequence[int] | None, overrides: Mapping[str, Any]
) -> dict[str, Sequence[Any]]:
    """Return `grid` with normalized names, in sorted order. Raise InputError if it or `seeds` is malformed."""
    if not isinstance(grid, Mapping):
        raise InputError("grid should map settings to lists of values, such as {'lr': [1e-5, 2e-5]}.")
    axes = {normalize_name(str(name)): values for name, values in grid.items()}
    for name in axes:
        if name in ("seed", "out", "cluster", "dry_run"):
            raise InputError(f"grid cannot vary {name}." + (" Give seeds (--seeds)." if name == "seed" else ""))
        if name in overrides:
            raise InputError(f"{name} is given both in grid and as a shared setting. Remove one.")
    if seeds is not None and "seed" in overrides:
        raise InputError("Give seed or seeds, not both.")
    cell_count = 1
    for name, values in (axes if seeds is None else axes | {"seeds": seeds}).items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"The values of {name} should be a non-empty list.")
        cell_count *= len(values)
    if cell_count > _MAX_CELLS:
        raise InputError(f"The sweep has {cell_count:,} runs, and the limit is {_MAX_CELLS:,}.")
    return dict(sorted(axes.items()))


def _plan_cells(
    recipe: str | Path | None,
    grid: Mapping[str, Sequence[Any]],
    seeds: Sequence[int] | None,
    shared_overrides: Mapping[str, Any],
    out: Path,
) -> list[_Cell]:
    """Validate and return every cell, seed by seed, so that an interrupted sweep covers the whole grid."""
    cells: dict[str, _Cell] = {}
    seed_overrides = [{}] if seeds is None else [{"seed": seed} for seed in seeds]
    for seed_override, values in itertools.product(seed_overrides, itertools.product(*grid.values())):
        overrides = {**shared_overrides, **dict(zip(grid, values, strict=True)), **seed_override}
        positions = ", ".join(f"value {list(grid[name]).index(overrides[name]) + 1} of {name}" for name in grid)
        with add_error_location(f"The sweep's run with {positions}" if grid else "The sweep"):
            settings = resolve_train_settings(recipe, dict(overrides))
            if isinstance(settings, TrainSettings) and seed_override is seed_overrides[0]:
                with open_inputs(settings):
                    pass
        record = settings.to_record()
        group_name = ",".join(f"{name}={_format_path_component(record[name])}" for name in grid)
        cell_out = str(out / group_name / f"seed={settings.seed}")
        if cell_out in cells:
            raise InputError(f"Two runs would both be {cell_out}. Remove the repeated value from grid or seeds.")
        cells[cell_out] = _Cell(cell_out, overrides | {"out": cell_out}, settings.model_copy(update={"out": cell_out}))
    return list(cells.values())


def _format_path_component(value: object) -> str:
    """Return a setting's `value` as part of a directory name, with a digest if it had to be abbreviated."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if re.fullmatch(r"[\w.+-]+", text, re.ASCII) and len(text) <= _MAX_VALUE_CHARACTERS:
        return text
    abbreviation = re.sub(r"[^\w.]+", "-", text, flags=re.ASCII)[-_MAX_VALUE_CHARACTERS:].strip("-")
    return f"{abbreviation}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _resume_cells(
    recipe: str | Path | None, cells: Sequence[_Cell], parallel: int
) -> Iterator[tuple[_Cell, str | None]]:
    """Yield each of `cells` with its error message or None. Run those that are not known to be finished."""
    first_outs_by_key: dict[str, str] = {}
    dependent_cells: dict[str, list[_Cell]] = {}  # by the finished run whose process compares the models for them
    cells_to_run = []
    for cell in cells:
        is_unchanged = False
        model_key = None
        with suppress(Exception):  # the cell's process reports it
            if isinstance(cell.settings, TrainSettings):
                model_key = compute_model_key(recipe, cell.settings)
            else:
                is_unchanged = is_control_run_unchanged(cell.settings)
        if is_unchanged:
            yield cell, None
        elif model_key and (first_out := first_outs_by_key.setdefault(model_key, cell.out)) != cell.out:
            dependent_cells.setdefault(first_out, []).append(cell)
        else:
            cells_to_run.append(cell)
    unverified_cells = []
    for cell, error in _run_cells(recipe, cells_to_run, parallel):
        yield cell, error
        for dependent_cell in dependent_cells.get(cell.out, []):
            if error is None:
                yield dependent_cell, None
            else:
                unverified_cells.append(dependent_cell)
    yield from _run_cells(recipe, unverified_cells, parallel)


def _run_cells(recipe: str | Path | None, cells: Sequence[_Cell], parallel: int) -> Iterator[tuple[_Cell, str | None]]:
    """Run `cells`, and yield each as it ends, with its error message or None."""
    requests = [encode_request(recipe, cell.overrides) for cell in cells]
    if parallel > 1 and cells:
        if None in requests:
            raise InputError("With parallel above 1, give code as file.py:name and data as files, not Python objects.")
        jobs = [(cell.overrides, cell.settings) for cell in cells]
        for index, error in run_cells_on_ray(recipe, jobs, parallel):
            yield cells[index], error
        return
    for index, (cell, request) in enumerate(zip(cells, requests, strict=True), 1):
        log_info(f"Run {index} of {len(cells)}: {cell.out}", quiet=cell.settings.quiet)
        yield cell, run_cell_process(request, Path.cwd()) if request else _train_in_process(recipe, cell)


def _train_in_process(recipe: str | Path | None, cell: _Cell) -> str | None:
    """Train a cell whose settings contain Python objects. Return its error message, or None."""
    try:
        train(recipe, **cell.overrides)
    except RollforgeError as error:
        return str(error)
    except Exception as error:  # such as one from a custom objective
        return sanitize_message(f"{type(error).__name__}: {error}")
    return None
