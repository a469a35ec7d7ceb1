"""Prints the viewer's findings in the terminal, once each."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rollforge.utils.console import truncate_to_line
from rollforge.viewer.runs import RunIndex, RunReader


class FindingsReporter:
    """Logs each finding of each run the first time that it appears."""

    def __init__(self, runs: RunIndex, log_warning: Callable[[str], None]) -> None:
        self._runs = runs
        self._log_warning = log_warning
        self._reported_findings: set[tuple[str, str]] = set()

    def report_new_findings(self, run: RunReader) -> None:
        """Log the findings of `run` that have not been logged yet."""
        for finding in run.compute_findings():
            if (run.name, finding.title) not in self._reported_findings:
                self._reported_findings.add((run.name, finding.title))
                self._log_warning(truncate_to_line(f"{run.name}: {finding}", 1000))

    def to_records(self) -> list[dict[str, Any]]:
        """Return the current findings of all runs as dictionaries, each with its run's name."""
        return [
            {"run": name, **asdict(finding)}
            for name, run in self._runs.by_name.items()
            for finding in run.compute_findings()
        ]
