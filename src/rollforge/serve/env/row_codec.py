"""Converts an environment's rows to and from the JSON that clients receive and send back for each episode."""

import copy
import hashlib
import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args

import orjson

from rollforge.config.serve import ServeEnvSettings
from rollforge.data.fields import Fields, apply_column_mapping
from rollforge.data.messages import build_prompt_messages, parse_row_tools
from rollforge.data.row_images import embed_row_images, store_row_images
from rollforge.envs.base import Environment
from rollforge.errors import InputError
from rollforge.serve.middleware import make_validation_error
from rollforge.types import Row, Split, Task

_ROW_REFERENCE_FIELD = "_rollforge_row"  # [split, index] of a built-in row that does not round-trip through JSON
_PROMPT_FIELDS = ("prompt", "messages", "responses_create_params")


class RowCodec:
    """Encodes built-in rows for clients, and builds tasks from the rows that clients send."""

    def __init__(self, environment: Environment, settings: ServeEnvSettings) -> None:
        self._environment = environment
        self._settings = settings
        self._list_builtin_rows = cache(self._read_builtin_rows)

    def _read_builtin_rows(self, split: Split) -> list[Row]:
        """Return the environment's rows with their images as data URLs. Only these rows may name files."""
        return [
            embed_row_images(store_row_images(row, Path(), is_permanent=False)) if isinstance(row, dict) else row
            for row in self._environment.list_builtin_rows(split)
        ]

    def encode_builtin_rows(self, split: Split) -> list[Row]:
        """Return the built-in rows of `split` as JSON objects.

        A row with a tuple, a set or a NumPy value also stores its split and index, so that the original can be
        restored.
        """
        rows = []
        for index, row in enumerate(self._list_builtin_rows(split)):
            json_row = to_json_value(row)
            is_exact = not isinstance(row, dict) or repr(json_row) == repr(dict(row))
            rows.append(json_row if is_exact else json_row | {_ROW_REFERENCE_FIELD: [split, index]})
        return rows

    def _restore_builtin_row(self, row: Row) -> Row:
        """Return `row` with the original Python values of the built-in row that it references, if any."""
        match row.get(_ROW_REFERENCE_FIELD):
            case None:
                return row
            case [split, int(index)] if split in get_args(Split) and 0 <= index < len(self._list_builtin_rows(split)):
                builtin_row = self._list_builtin_rows(split)[index]
                client_fields = {key: row[key] for key in row if key != _ROW_REFERENCE_FIELD}
                # The server regenerates responses_create_params, so it is not compared.
                fields = {key: value for key, value in builtin_row.items() if key != "responses_create_params"}
                if to_json_value(fields).items() <= client_fields.items():
                    return client_fields | copy.deepcopy(fields)
        raise make_validation_error(
            "The row is not one of the server's built-in tasks. tasks() should return the same rows on every call."
        )

    def prepare_row(self, row: Row) -> Fields:
        """Apply the column mapping and the environment's `prepare` to `row`. Raise HttpError if it is invalid."""
        try:
            fields = apply_column_mapping(self._restore_builtin_row(row), self._settings.columns)
            prepared = self._environment.prepare(store_row_images(fields, None, is_permanent=False))
            return store_row_images(prepared, None, is_permanent=False)
        except InputError as error:
            raise make_validation_error(str(error)) from None

    def check_deterministic_prompt(self, row: Row) -> None:
        """Raise HttpError if preparing `row` twice produces different prompts.

        A row is prepared again for each episode, and the graded prompt must equal the prompt that the model received.
        """
        prepared_rows = [to_json_value(self.prepare_row(copy.deepcopy(row))) for _ in range(2)]
        first, second = (
            [prepared[name] for name in _PROMPT_FIELDS if name in prepared] or prepared for prepared in prepared_rows
        )
        if first != second:
            raise make_validation_error(
                f"{self._environment.name}.prepare returned different prompts for one row, and a server calls it for "
                "every episode. Seed it from the row and a `seed` parameter, as in "
                " random.Random(f\"{seed}{row['question']}\")."
            )

    def build_task(self, row: Any, with_prompt_settings: bool = True, has_prompt: bool = True) -> Task:
        """Build a task from a NeMo Gym row. Its id is a content hash, so all episodes of a task get the same seed."""
        if not isinstance(row, dict):
            raise make_validation_error("task_data should be a task row (a JSON object).", "task_data")
        task_fields = {key: value for key, value in row.items() if not key.startswith("_ng_")}
        serialized = orjson.dumps(task_fields, option=orjson.OPT_SORT_KEYS)  # before `prepare` can mutate it
        prepared = self.prepare_row(task_fields)
        prompt_settings = (self._settings.system_prompt, self._settings.prompt_template)
        if not with_prompt_settings and "responses_create_params" in row:  # the model received it unmodified
            prompt_settings = (None, None)
        try:
            messages = build_prompt_messages(prepared, "The row", *prompt_settings) if has_prompt else []
            tools = self._environment.tool_schemas or parse_row_tools(prepared, "The row")
        except InputError as error:
            raise make_validation_error(str(error)) from None
        except (TypeError, LookupError):
            raise make_validation_error("The row's messages are malformed.") from None
        task_id = hashlib.sha256(serialized).hexdigest()[:16]
        return Task(
            id=task_id,
            messages=messages,
            row=prepared,
            origin="the row",
            env=self._environment.name,
            tools=tools,
            original=orjson.loads(serialized),
        )


def to_json_value(value: Any) -> Any:
    """Return the closest JSON representation of `value`. The result is the same in every process."""
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(to_json_value, value), key=repr)
    value_type = type(value)
    if (
        value_type in (str, bool, type(None))
        or (value_type is int and abs(value) < 2**63)
        or (value_type is float and math.isfinite(value))
    ):
        return value
    if hasattr(value_type, "tolist"):  # NumPy and PyTorch values
        return to_json_value(value.tolist())
    return re.sub(" at 0x[0-9a-f]+", "", str(value))
