"""Implements `rollforge export` for a language model: a standalone model directory, with any adapter merged."""

from pathlib import Path
from typing import Any

from rollforge.config.export import ModelExportSettings
from rollforge.config.rollout import PromptSettings
from rollforge.errors import InputError
from rollforge.runs.adapter_paths import is_reward_model
from rollforge.runs.model_paths import resolve_model_source, verify_run_weights


def export_language_model(model: str, out: str | None, settings: ModelExportSettings) -> dict[str, Any]:
    """Write `model` to the new directory `out`, and return that path, the dtype and the size in bytes."""
    source = resolve_model_source(model)
    if out is None:
        raise InputError("Give --out, the directory to which the language model is exported.")
    output_directory = Path(out).expanduser()
    if output_directory.exists():
        raise InputError(f"out is {out}, which already exists. Choose a new directory.")
    verify_run_weights(model)

    import torch

    from rollforge.chat.loading import load_renderer
    from rollforge.models.embeddings import grow_embeddings_for_tokenizer
    from rollforge.models.export import copy_processor_files, save_model
    from rollforge.models.loading import read_source_network
    from rollforge.utils.files import translate_write_errors, write_atomically

    renderer = load_renderer(PromptSettings(model=model))
    network = read_source_network(source, 0 if is_reward_model(source) else None, is_memory_mapped=True)
    if settings.resize_embeddings:
        grow_embeddings_for_tokenizer(network, source)
    with translate_write_errors(output_directory):
        output_directory.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output_directory) as directory:
        dtype = getattr(torch, settings.save_dtype)
        save_model(network, network.state_dict(), source, directory, renderer.stop_ids, dtype)
        renderer.save_tokenizer(directory)
        copy_processor_files(source, directory)
    byte_count = sum(path.stat().st_size for path in output_directory.iterdir())
    return {"out": str(output_directory), "dtype": settings.save_dtype, "bytes": byte_count}
