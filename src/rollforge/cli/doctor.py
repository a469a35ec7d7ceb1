"""`rollforge doctor`, which reports the device, library versions and optional dependencies."""

import platform
import shutil
from importlib import metadata
from typing import Any

import torch

from rollforge import __version__
from rollforge.distributed.device import Device, get_total_memory_bytes
from rollforge.sandbox.bubblewrap import diagnose_sandbox
from rollforge.utils.console import create_plain_console
from rollforge.utils.extras import EXTRAS, is_installed

_GIB = 2**30


def run_command() -> dict[str, Any]:
    """Return the devices, memory, disk space, versions, installed extras and sandbox status of this machine."""
    return {
        "device": str(Device.select()),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "platform": platform.platform(),
        "memory_gib": round(get_total_memory_bytes() / _GIB, 1),
        "free_disk_gib": round(shutil.disk_usage(".").free / _GIB, 1),
        "versions": {"rollforge": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in ("torch", "transformers", "tokenizers", "safetensors")},
        "optional": {name: is_installed(name) for name in EXTRAS},
        "sandbox": diagnose_sandbox() or "ready",
    }


def print_result(report: dict[str, Any]) -> None:
    """Print the report as two aligned columns."""
    lines = {
        "device": report["device"],
        "GPUs": ", ".join(report["gpus"]) or "none",
        "platform": report["platform"],
        "memory": f"{report['memory_gib']} GiB",
        "free disk": f"{report['free_disk_gib']} GiB",
        "sandbox": report["sandbox"],
        **report["versions"],
    }
    for name, installed in report["optional"].items():
        lines[name] = "installed" if installed else f"not installed (the '{name}' extra)"
    create_plain_console().print("\n".join(f"{name:<16}{value}" for name, value in lines.items()))
