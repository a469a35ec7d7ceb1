"""The `sql` environment: questions about a SQLite database, which the model explores with tools."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, require_field
from rollforge.envs.builtin.code_blocks import find_code_blocks
from rollforge.envs.builtin.common import add_default_prompt, select_example_split
from rollforge.envs.builtin.sql_answers import extract_stated_values, match_stated_values, normalize_cell, split_values
from rollforge.errors import EpisodeError, InputError
from rollforge.sandbox.bubblewrap import build_sandbox_command
from rollforge.sandbox.grader_pool import read_script_source, validate_cpu_limit
from rollforge.sandbox.runner import run_program
from rollforge.types import Row, Score, Split
from rollforge.utils.reasoning import get_final_text

_MAX_DISPLAYED_ROWS = 50
_MAX_COMPARED_ROWS = 10_000
_INSTRUCTION = (
    "Explore the database with the tools. End with 'Answer: ' and the value, or with a ```sql block that selects it."
)
_EXAMPLE_DATABASE = """
CREATE TABLE shelves (id INTEGER PRIMARY KEY, room TEXT);
CREATE TABLE plants (name TEXT, height_cm INTEGER, shelf_id INTEGER REFERENCES shelves);
INSERT INTO shelves VALUES (1, 'kitchen'), (2, 'hall'), (3, 'study');
INSERT INTO plants VALUES ('basil', 20, 1), ('mint', 15, 1), ('fern', 45, 2), ('ivy', 80, 3), ('aloe', 30, 3);
"""
_EXAMPLES = [
    ("How many plants are there?", "SELECT count(*) FROM plants"),
    ("Which plant is the tallest?", "SELECT name FROM plants ORDER BY height_cm DESC LIMIT 1"),
    ("In which room is the fern?", "SELECT room FROM shelves JOIN plants ON id = shelf_id WHERE name = 'fern'"),
    ("Which plants are under 25 cm?", "SELECT name FROM plants WHERE height_cm < 25"),
]


class Sql:
    """Explore a SQLite database with tools, then answer with a value or with a query."""

    keeps_its_own_time = True
    requires_sandbox = True

    def __init__(self, task: Row, seconds: float = 10.0) -> None:
        self.task = task
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split(
            [{"question": text, "setup": _EXAMPLE_DATABASE, "sql": sql} for text, sql in _EXAMPLES], split
        )

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings, seconds: float = 10.0) -> Fields:
        """Validate `seconds` and the row's database and expected answer, and add a default prompt."""
        validate_cpu_limit(seconds)
        require_field(row, "answer", "sql")
        if get_first_field(row, "setup") is None:
            with Path(require_field(row, "database")).open("rb") as file:
                if file.read(16) != b"SQLite format 3\0":
                    raise InputError(f"{row['database']} is not a SQLite database.")
            write_ahead_log = Path(f"{Path(row['database']).resolve()}-wal")
            if write_ahead_log.exists() and write_ahead_log.stat().st_size:
                raise InputError(
                    f"{write_ahead_log} holds changes that are not in {row['database']}, and queries would not see "
                    "them. Close the database's writers, or run 'PRAGMA wal_checkpoint(TRUNCATE)' on it."
                )
        return add_default_prompt(row, _INSTRUCTION, settings)

    async def list_tables(self) -> str:
        """Shows every table, with its columns."""
        result = await self._run_query("SELECT sql FROM sqlite_master WHERE sql NOT NULL", _MAX_COMPARED_ROWS)
        return str(result.get("error") or "\n".join(row[0] for row in result["rows"]))

    async def query(self, sql: str) -> str:
        """Runs one read-only SQLite statement, and shows its first rows.

        Args:
            sql: The statement.
        """
        result = await self._run_query(sql, _MAX_DISPLAYED_ROWS)
        if "error" in result:
            return f"Error: {result['error']}"
        lines = [" | ".join(map(str, row)) for row in [result["columns"], *result["rows"][:_MAX_DISPLAYED_ROWS]]]
        if len(result["rows"]) > _MAX_DISPLAYED_ROWS:
            lines.append("(more rows follow)")
        return "\n".join(lines)

    async def reward(self, reply: str) -> Score:
        """Return 1 if the answer values in `reply`, or else its last SQL block's result, equal the expected rows."""
        text = get_final_text(reply)
        expected = await self._compute_expected_rows()
        is_ordered = _has_order_by_clause(str(get_first_field(self.task, "sql")))
        if stated := extract_stated_values(text):
            return Score(match_stated_values(stated, expected, is_ordered), ", ".join(split_values(stated)))
        queries = find_code_blocks(text, "sql", "sqlite")
        result = await self._run_query(queries[-1], len(expected)) if queries else {}
        if "rows" not in result:
            return Score(0, parsed=False)
        rows = _normalize_rows(result["rows"])
        is_equal = rows == expected if is_ordered else Counter(rows) == Counter(expected)
        return Score(is_equal, ", ".join(cell for row in rows for cell in row))

    async def examples(self) -> dict[str, Any]:
        """Return example episodes for `env check`."""
        answer = ", ".join(cell for row in await self._compute_expected_rows() for cell in row)
        return {
            "right": [{"name": "list_tables", "arguments": {}}, f"Answer: {answer}"],
            "wrong": "Answer: nothing of the kind",
            "malformed": [{"name": "query", "arguments": {"sql": "SELEC"}}, "```sql\nSELEC\n```"],
        }

    async def _compute_expected_rows(self) -> list[tuple[str, ...]]:
        """Return the normalized rows of the task's `answer`, or else the result of its `sql` query."""
        if (answer := get_first_field(self.task, "answer")) is not None:
            rows = answer if isinstance(answer, list) else [answer]
            return _normalize_rows([row if isinstance(row, list) else [row] for row in rows])
        result = await self._run_query(get_first_field(self.task, "sql"), _MAX_COMPARED_ROWS)
        if "error" in result or len(result["rows"]) > _MAX_COMPARED_ROWS:
            raise EpisodeError(f"The task's reference query failed: {result.get('error', 'it has too many rows')}")
        return _normalize_rows(result["rows"])

    async def _run_query(self, sql: str, max_rows: int) -> dict[str, Any]:
        """Run `sql` in the sandbox. Return `columns` and up to `max_rows + 1` `rows`, or an `error` message."""
        script = get_first_field(self.task, "setup")
        files = {} if script else {"/data/database": Path(self.task["database"]).resolve()}
        job = json.dumps({"script": script, "sql": sql, "max_rows": max_rows}).encode()
        uri = ":memory:" if script else "file:/data/database?immutable=1"
        setup = f"import sqlite3; database = sqlite3.connect({uri!r}, uri=True)"
        command = build_sandbox_command(read_script_source("run_query"), packages=(), files=files, setup=setup)
        result = await run_program(command, job, self.seconds)
        return {"error": result.error_message} if result.error_message else dict(json.loads(result.output))


def _has_order_by_clause(sql: str) -> bool:
    """Return whether the outermost query has an ORDER BY clause."""
    while (outer_sql := re.sub(r"'[^']*'|\([^()']*\)", " ", sql)) != sql:
        sql = outer_sql
    return bool(re.search(r"\border\s+by\b", sql, re.IGNORECASE))


def _normalize_rows(rows: list[list[Any]]) -> list[tuple[str, ...]]:
    return [tuple(map(normalize_cell, row)) for row in rows]
