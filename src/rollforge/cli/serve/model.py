"""`rollforge serve model`, which serves a model through OpenAI-compatible APIs."""

from typing import Any

from rollforge.cli.serve.env import print_result
from rollforge.serve.model.server import serve_model
from rollforge.utils.log import log_info

__all__ = ["print_result", "run_command"]


def run_command(model: str, **overrides: Any) -> dict[str, Any]:
    """Serve `model` until the process is signaled, and return the URL that was served."""
    served_urls: list[str] = []

    def announce_url(url: str) -> None:
        served_urls.append(url)
        log_info(f"Serving. Use it with --base-url {url}")

    serve_model(model, announce_url, **overrides)
    return {"served": served_urls}
