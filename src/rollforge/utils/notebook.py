"""A progress bar for Jupyter. It is plain HTML, so it needs no widget extension."""

import sys
import time
from typing import Any

_MIN_REFRESH_SECONDS = 0.1  # Jupyter drops the output of a kernel that sends too many messages


def is_notebook_kernel() -> bool:
    """Return whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """A bar in the output of the current cell, which later cells can update."""

    def __init__(self, count: int, total: int) -> None:
        self._count = count
        self._total = total
        self._refresh_time = 0.0
        self._handle: Any = sys.modules["IPython"].display.display(self._render_bar(), raw=True, display_id=True)

    def set_count(self, count: int) -> None:
        """Show `count` items as complete, unless the bar was refreshed a moment ago."""
        self._count = count
        if count == self._total or time.monotonic() - self._refresh_time >= _MIN_REFRESH_SECONDS:
            self._refresh_bar()

    def close(self) -> None:
        """Show the final count."""
        self._refresh_bar()

    def _refresh_bar(self) -> None:
        self._refresh_time = time.monotonic()
        self._handle.update(self._render_bar(), raw=True)

    def _render_bar(self) -> dict[str, str]:
        label = f"{self._count}/{self._total}"
        html = f'<progress value="{self._count}" max="{self._total}" style="width: 20em"></progress> {label}'
        return {"text/html": html, "text/plain": label}
