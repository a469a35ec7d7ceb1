"""`rollforge export`, which writes a language model as a model directory, or a control policy as an ONNX model."""

from pathlib import Path
from typing import Any

from rollforge.api.export import export_language_model
from rollforge.config.export import ModelExportSettings
from rollforge.errors import InputError, format_flag
from rollforge.recipes.loader import resolve_settings
from rollforge.runs.directory import RunDirectory, is_control_run
from rollforge.runs.model_paths import is_control_model, reject_missing_policy
from rollforge.utils.console import create_plain_console, escape_control_characters


def run_command(run: str, out: str | None, **overrides: Any) -> dict[str, Any]:
    """Export the language model or the control policy `run` to `out`, and return a description of the result."""
    run = str(Path(run).expanduser()) if run.startswith("~") else run
    reject_missing_policy(run)
    stored_settings = RunDirectory(run).read_effective_settings()
    if not is_control_model(run) and not (stored_settings and is_control_run(stored_settings)):
        return export_language_model(run, out, resolve_settings(ModelExportSettings, None, overrides))
    if unused_names := sorted(overrides.keys() & ModelExportSettings.model_fields.keys()):
        raise InputError(f"{format_flag(unused_names[0])} is for language models, and {run} holds a control policy.")
    from rollforge.offline_rl.policy_loading import load_policy

    return load_policy(run, **overrides).export_onnx(Path(out or Path(run, "policy.onnx")).expanduser())


def print_result(result: dict[str, Any]) -> None:
    """Print a language model's path and size, or an ONNX model's path, inputs and output, and their elements."""
    if "dtype" in result:
        message = f"{result['out']} holds the model in {result['dtype']} ({result['bytes'] / 1e6:,.1f} MB)."
        create_plain_console().print(escape_control_characters(message))
        return
    inputs = ", ".join(f"{name} ({spec['type']} {spec['shape']})" for name, spec in result["inputs"].items())
    lines = [f"{result['out']} takes {inputs}, and gives {', '.join(result['outputs'])}."]
    for key, names in result["names"].items():
        if names:
            lines.append(f"{key}: " + ", ".join(f"{index} is {name}" for index, name in enumerate(names))[:500])
    create_plain_console().print(escape_control_characters("\n".join(lines)))
