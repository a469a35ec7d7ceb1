"""The mixture of environments in a run, and the loading and routing of their tasks."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollforge.config.rollout import EnvEntry, EnvSettings, TaskSettings
from rollforge.data.messages import build_prompt_messages, parse_row_tools
from rollforge.data.row_images import store_row_images
from rollforge.data.rows import get_image_directory, read_fields
from rollforge.data.task_directories import FILES_DIGEST_FIELD, read_task_directories
from rollforge.data.task_store import serialize_row
from rollforge.envs.base import Environment
from rollforge.envs.registry import BUILTIN_ENVIRONMENTS, NEMO_GYM_COUNTERPARTS, load_environment
from rollforge.envs.task_fields import require_task_fields_used
from rollforge.errors import InputError
from rollforge.types import Row, Split, Task
from rollforge.user_code.input_fingerprints import fingerprint_inputs


class EnvMixture:
    """The environments that the `env` setting lists, keyed by name."""

    def __init__(self, settings: EnvSettings) -> None:
        self.entries: dict[str, EnvEntry] = {}
        self.environments: dict[str, Environment] = {}
        for entry in settings.env:
            environment = load_environment(entry, settings)
            if environment.name in self.entries:
                raise InputError(f"env has '{environment.name}' twice. In a recipe, give each entry its own 'name'.")
            self.entries[environment.name] = entry
            self.environments[environment.name] = environment
        accepted_names = {name for environment in self.environments.values() for name in environment.argument_names}
        if unknown_names := settings.env_args.keys() - accepted_names:
            name = next(iter(unknown_names))
            raise InputError(f"env_args has '{name}', which none of the environments takes.")

    def compute_code_fingerprint(self) -> str:
        """Return the concatenated code fingerprints of the environments, which detect changed code on resume."""
        return "".join(
            environment.compute_fingerprint(was_named=isinstance(self.entries[name].env, str))
            for name, environment in self.environments.items()
        )

    @property
    def name(self) -> str:
        """The environments' names, joined with "+"."""
        return "+".join(self.environments)

    @property
    def single_environment(self) -> Environment | None:
        """The only environment, or None if there are several."""
        return next(iter(self.environments.values())) if len(self.environments) == 1 else None

    def build_pools(self, tasks: list[Task]) -> list[tuple[list[Task], float | dict[int, float]]]:
        """Partition `tasks` into non-empty (tasks, sampling weight) pools.

        If any entry has a weight, there is one pool per environment, which gets that fraction of every step. Otherwise
        all tasks are in one pool and are equally likely.
        """
        if all(entry.weight is None for entry in self.entries.values()):
            return [(tasks, 1.0)]
        pools = [
            ([task for task in tasks if task.env == name], entry.weight or 1.0) for name, entry in self.entries.items()
        ]
        return [(pool_tasks, weight) for pool_tasks, weight in pools if pool_tasks]

    def route_row(self, row: Row) -> Environment:
        """Return the environment that grades `row`, or raise InputError if none matches.

        The row selects it with `env`, or with NeMo Gym's `agent_ref`, whose name contains the environment's name.
        """
        agent_ref = row.get("agent_ref")
        first_name = next(iter(self.environments))
        is_single = len(self.environments) == 1
        if is_single and (agent_ref is None or first_name not in NEMO_GYM_COUNTERPARTS.values()):
            return self.environments[first_name]
        source_name = agent_ref.get("name") if isinstance(agent_ref, dict) else row.get("task_source")
        requested_name = str(row.get("env") or source_name)
        names_by_alias = {alias: name for alias, name in NEMO_GYM_COUNTERPARTS.items() if alias in requested_name}
        names_by_alias |= {name: name for name in self.environments}
        matches = [alias for alias in names_by_alias if re.search(rf"(^|_){re.escape(alias)}($|_)", requested_name)]
        name = first_name if is_single else None
        # A counterpart that is not in the run takes precedence only over built-in environments.
        if any(alias in self.environments and alias not in BUILTIN_ENVIRONMENTS for alias in matches):
            matches = [alias for alias in matches if names_by_alias[alias] in self.environments]
        if matches:
            name = names_by_alias[max(matches, key=len)]
        if name is None and requested_name == "None":
            raise InputError(
                f"it has no 'env' field to select one of {', '.join(self.environments)}. To add rewards up, write "
                'one function that returns them by name, as in {"right": 1.0, "short": 0.2}.'
            )
        if name not in self.environments:
            raise InputError(
                f"its 'env' or 'agent_ref' is '{requested_name}', which names none of: {', '.join(self.environments)}."
            )
        return self.environments[name]

    def load_tasks(self, tasks: str | Sequence[Row] | None, split: Split, settings: TaskSettings) -> "TaskSet":
        """Return the tasks from `tasks`, routed by row, and those of the `env` entries that have a `tasks` setting.

        If `tasks` is None, the remaining environments supply their built-in tasks for `split`.
        """
        sources = [] if tasks is None else [_TaskSource(tasks, "tasks", environment=None)]
        for name, environment in self.environments.items():
            if self.entries[name].tasks is not None:
                sources.append(_TaskSource(self.entries[name].tasks or (), name, environment))
            elif tasks is None:
                rows = environment.list_builtin_rows(split)
                if not rows and split == "held_out" and environment.list_builtin_rows("train"):
                    raise InputError(
                        f"env '{name}' has only training tasks, and a score on those would overestimate a trained "
                        "model. Give --tasks, or have tasks(split) return rows when split is 'held_out'."
                    )
                if not rows:
                    raise InputError(f"tasks (--tasks) is required, since '{name}' has no tasks of its own.")
                sources.append(_TaskSource(rows, name, environment, is_builtin=True))
        return TaskSet(self, sources, settings)

    def load_explicit_tasks(
        self, eval_tasks: str | Sequence[Row], settings: TaskSettings, name: str = "eval_tasks"
    ) -> "TaskSet":
        """Return the tasks from `eval_tasks`, routed by row. `name` is their setting."""
        return TaskSet(self, [_TaskSource(eval_tasks, name, environment=None)], settings)

    def load_builtin_held_out_tasks(self, settings: TaskSettings, is_enabled: bool) -> "TaskSet":
        """Return the built-in held-out tasks, or an empty set if `is_enabled` is false.

        Entries that set `tasks` are skipped: only built-in training tasks are known to be disjoint from this split.
        """
        if not is_enabled:
            return TaskSet(self, [], settings)
        sources = []
        for name, environment in self.environments.items():
            if self.entries[name].tasks is None and (rows := environment.list_builtin_rows("held_out")):
                sources.append(_TaskSource(rows, name, environment, is_builtin=True))
        return TaskSet(self, sources, settings)


@dataclass
class _TaskSource:
    """A task file or a sequence of rows, with the environment that grades it."""

    rows: str | Sequence[Row]
    name: str
    environment: Environment | None  # None if each row is routed separately
    is_builtin: bool = False
    id_field: str | None = None
    row_count: int = 0


class TaskSet:
    """A lazy collection of tasks: every row is validated on construction, and read again on each iteration."""

    def __init__(self, mixture: EnvMixture, sources: list[_TaskSource], settings: TaskSettings) -> None:
        self._mixture = mixture
        self._sources = sources
        self._settings = settings
        digest = hashlib.sha256()
        for source in sources:
            ids_by_field: dict[str, set[str]] = {"task_id": set(), "id": set()}
            for task in self._read_tasks(source):
                if not source.is_builtin:
                    require_task_fields_used(task, mixture.environments[task.env], settings)
                source.row_count += 1
                digest.update(serialize_row(task.original or task.row))
                if files_digest := task.row.get(FILES_DIGEST_FIELD):
                    digest.update(str(files_digest).encode())
                for field, task_ids in ids_by_field.items():
                    if task.row.get(field) is not None:
                        task_ids.add(str(task.row[field]))
            if not source.row_count:
                name = source.rows if isinstance(source.rows, str) else source.name
                raise InputError(f"{name} has no rows. A task is a row with a 'prompt'.")
            # Use a field as the task id if its values are unique, and otherwise the zero-based row index.
            source.id_field = next(
                (field for field, task_ids in ids_by_field.items() if len(task_ids) == source.row_count), None
            )
        self.fingerprint = digest.hexdigest()

    def __iter__(self) -> Iterator[Task]:
        return self.iter_tasks(None)

    def iter_tasks(self, limit: int | None) -> Iterator[Task]:
        """Yield the tasks, at most `limit` from each source."""
        for source in self._sources:
            yield from islice(self._read_tasks(source), limit)

    def count_tasks(self, limit: int | None) -> int:
        """Return the number of tasks that `iter_tasks(limit)` yields."""
        return sum(min(source.row_count, limit or source.row_count) for source in self._sources)

    def _read_tasks(self, source: _TaskSource) -> Iterator[Task]:
        """Read, route and prepare the rows of `source`, and yield one task for each."""
        settings = self._settings
        has_several_sources = max(len(self._mixture.environments), len(self._sources)) > 1
        prefix = f"{source.name}/" if source.environment and has_several_sources else ""
        template = settings.prompt_template
        if isinstance(source.rows, str) and os.path.isdir(source.rows):  # noqa: PTH112
            rows = read_task_directories(source.rows)
        else:
            columns = {} if source.is_builtin else settings.columns
            # A server's row never names a file on this machine.
            is_remote = source.is_builtin and source.environment is not None and source.environment.source is None
            rows = read_fields(source.rows, columns, source.name, template, reads_files=not is_remote)
        image_directory = get_image_directory(source.rows)
        if sole_environment := source.environment or self._mixture.single_environment:
            rows = sole_environment.prefetch_rows(rows)
        for index, (location, original) in enumerate(rows):
            try:
                environment = source.environment or self._mixture.route_row(original)
                row = environment.prepare(original)
                if environment.has_prepare_hook:
                    row = store_row_images(row, None if environment.source is None else image_directory)
            except InputError as error:  # a context manager here would cost as much as reading the row
                raise InputError(f"{location}: {error}") from error
            yield Task(
                id=f"{prefix}{row[source.id_field] if source.id_field else index}",
                messages=build_prompt_messages(row, location, settings.system_prompt, template),
                row=row,
                origin=location,
                original=original,
                env=environment.name,
                tools=environment.tool_schemas or parse_row_tools(row, location),
            )


def fingerprint_mixture_inputs(mixture: EnvMixture, env_args: Mapping[str, Any]) -> dict[str, str]:
    """Return the digests of `fingerprint_inputs` for the environments of a run."""
    sources = [
        (environment.source, isinstance(mixture.entries[name].env, str))
        for name, environment in mixture.environments.items()
    ]
    entry_arguments = {
        f"{name}.{key}": value for name, entry in mixture.entries.items() for key, value in entry.args.items()
    }
    return fingerprint_inputs(sources, [env_args, entry_arguments])
