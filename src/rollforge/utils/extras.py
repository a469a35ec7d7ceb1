"""Checks whether the package's optional dependencies (extras) are installed."""

from importlib.util import find_spec

from rollforge.errors import InputError

EXTRAS = {  # extra name -> the module that it installs
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "datasets": "datasets",
    "mcp": "mcp",
    "ray": "ray",
    "reasoning-gym": "reasoning_gym",
    "mini-swe-agent": "minisweagent",
    "onnx": "onnxscript",
}


def is_installed(extra: str) -> bool:
    """Return whether the module of `extra` is installed, without importing it."""
    spec = find_spec(EXTRAS[extra])
    return spec is not None and spec.origin is not None  # a user's directory of that name has no origin


def require_extra(feature: str, extra: str) -> None:
    """Raise InputError, naming `feature` and the pip command, unless `extra` is installed."""
    if not is_installed(extra):
        raise InputError(f"{feature} needs the '{extra}' extra. Run: pip install 'rollforge[{extra}]'")
