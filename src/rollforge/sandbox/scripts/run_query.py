"""Runs one read-only SQLite statement in the sandbox. Reads the job from stdin, and writes the result to stdout."""

import json
import sqlite3
import sys


def main(database: sqlite3.Connection) -> None:
    """Run the job's setup script and statement, and print the columns and rows, or the error, as JSON."""
    job = json.load(sys.stdin)
    database.text_factory = lambda data: data.decode(errors="replace")
    database.executescript((job["script"] or "") + "\n;PRAGMA query_only = ON")
    try:
        cursor = database.execute(job["sql"])
        rows = cursor.fetchmany(job["max_rows"] + 1)
        result = {"columns": [column[0] for column in cursor.description or ()], "rows": rows}
    except (sqlite3.Error, ValueError, MemoryError) as error:
        result = {"error": str(error) or type(error).__name__}  # type: ignore[dict-item]
    json.dump(result, sys.stdout, default=repr)


if __name__ == "__main__":
    main(globals()["database"])  # opened by the setup code in sql.py, before privileges are dropped
