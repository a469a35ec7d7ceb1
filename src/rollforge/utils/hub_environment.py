"""Sets the environment variables that the Hugging Face libraries read when they are imported."""

import os

HUB_DEFAULTS = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # above it, the hub's HTTP client raises OverflowError when it connects


def configure_hub_environment() -> None:
    """Turn telemetry off unless the user has set it, and limit the hub's timeouts to what `poll` accepts."""
    for name, value in HUB_DEFAULTS.items():
        os.environ.setdefault(name, value)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > _MAX_TIMEOUT_SECONDS:
            os.environ[name] = str(_MAX_TIMEOUT_SECONDS)
