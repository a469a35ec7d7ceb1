"""`rollforge view`, which serves the run viewer or exports it as an HTML report."""

import os
import sys
import webbrowser
from threading import Thread
from typing import Any

from rollforge.config.viewer import ViewSettings
from rollforge.recipes.loader import resolve_settings
from rollforge.utils.log import log_info, log_warning
from rollforge.viewer.export import export_report
from rollforge.viewer.runs import RunIndex
from rollforge.viewer.server import serve_page
from rollforge.viewer.terminal_findings import FindingsReporter


def run_command(directory: str, **overrides: Any) -> dict[str, Any]:
    """Serve or export the runs in `directory`. Return the URL or file, the runs' names and their findings."""
    settings = resolve_settings(ViewSettings, None, overrides)
    runs = RunIndex(directory)
    findings_reporter = FindingsReporter(runs, log_warning)

    def announce_url(url: str, one_time_url: str) -> None:
        run_count = len(runs.by_name)
        log_info(f"Showing {run_count} {'run' if run_count == 1 else 'runs'} at {url} until Ctrl-C.")
        should_open = _is_desktop_terminal() if settings.open is None else settings.open
        if should_open:
            Thread(target=webbrowser.open, args=[one_time_url], daemon=True).start()

    if settings.export is None:
        result = {"url": serve_page(runs, settings.port, findings_reporter, announce_url)}
    else:
        export_report(runs, settings.export, findings_reporter)
        result = {"export": settings.export}
    return result | {"runs": list(runs.by_name), "findings": findings_reporter.to_records()}


def print_result(result: dict[str, Any]) -> None:
    """Print the exported report's path, or that the server has stopped."""
    log_info(f"The report is in {result['export']}." if "export" in result else "Stopped.")


def _is_desktop_terminal() -> bool:
    """Return whether stderr is a terminal in a graphical session. Otherwise `webbrowser` may start a text browser."""
    return sys.stderr.isatty() and (sys.platform == "darwin" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)))
