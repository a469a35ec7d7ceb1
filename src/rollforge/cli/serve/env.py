"""`rollforge serve env`, which serves an environment over HTTP."""

from typing import Any

from rollforge.serve.env.server import serve_environment
from rollforge.utils.log import log_info


def run_command(env: str, **overrides: Any) -> dict[str, Any]:
    """Serve `env` until the process is signaled, and return the URLs that were served."""
    served_urls: list[str] = []

    def announce_urls(urls: list[str]) -> None:
        served_urls.extend(urls)
        log_info(f"Serving. Use it with --env {','.join(urls)}")

    serve_environment(env, announce_urls, **overrides)
    return {"served": served_urls}


def print_result(result: dict[str, Any]) -> None:
    """Print that the server has stopped."""
    log_info("Stopped.")
