"""Reads the metadata of a peft adapter's directory, which may be given as `model`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rollforge.errors import InputError
from rollforge.runs.model_paths import resolve_model_source, split_revision
from rollforge.utils.tensor_files import read_header

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# The options with which an adapter is not `W + lora_alpha / r * B @ A` over the unmodified base weights.
LORA_VARIANT_OPTIONS = ("use_rslora", "rank_pattern", "alpha_pattern", "lora_bias", "use_dora")
_UNSUPPORTED_OPTIONS = ("megatron_config", "layer_replication", "alora_invocation_tokens", "trainable_token_indices")
NEW_ADAPTER_ADVICE = (
    "To train all weights, give --lora-rank 0. For a new adapter, first merge it with `rollforge export`."
)
_SAMPLED_BYTES_PER_TENSOR = 1024
_BASE_PRESERVING_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "eva")


def is_adapter_directory(source: str | Path) -> bool:
    """Return whether `source` is a directory with an adapter and no model."""
    return Path(source, ADAPTER_CONFIG_FILE).is_file() and not Path(source, "config.json").exists()


def read_adapter_config(source: str | Path) -> dict[str, Any]:
    """Return the configuration of the adapter in `source`. Raise InputError unless it is a LoRA that can be merged."""
    path = Path(source, ADAPTER_CONFIG_FILE)
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise InputError(f'{path} should have "peft_type": "LORA". Merge any other kind of adapter with peft.')
    for name in ("r", "lora_alpha"):
        if type(config.get(name)) not in (int, float) or not config[name] > 0:
            raise InputError(f"{path} has {name}={config.get(name)!r}, but it should be a positive number.")
    unsupported_options = [name for name in _UNSUPPORTED_OPTIONS if config.get(name)]
    if config.get("init_lora_weights", True) not in _BASE_PRESERVING_INITIALIZATIONS:
        unsupported_options.append("init_lora_weights")
    if unsupported_options:
        name = unsupported_options[0]
        raise InputError(
            f"{path} has {name}={config.get(name)!r}, which is not supported. Merge the adapter with peft."
        )
    return config


def read_adapter_shapes(source: str | Path) -> dict[str, list[int]]:
    """Return the shape of each tensor of the adapter in `source`, by name."""
    with _open_weights_file(Path(source, ADAPTER_WEIGHTS_FILE)) as file:
        return {name: file.get_slice(name).get_shape() for name in list(file.keys())}


def read_adapter_metadata(source: str | Path) -> dict[str, str]:
    """Return the entries that `build_adapter_metadata` stored with the adapter in `source`. peft's have none."""
    with _open_weights_file(Path(source, ADAPTER_WEIGHTS_FILE)) as file:
        return file.metadata() or {}


def build_adapter_metadata(base_model: str, quantization: str | None) -> dict[str, str]:
    """Return the metadata for an adapter's weights file, which identifies the weights that it was trained on."""
    metadata = {"quantization": quantization} if quantization else {}
    if Path(base_model).is_dir():
        metadata |= {"base_model": base_model, "base_fingerprint": _compute_directory_fingerprint(Path(base_model))}
    return metadata


@contextmanager
def _open_weights_file(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def _compute_directory_fingerprint(directory: Path) -> str:
    """Return a hash of the bytes in the middle of each tensor of the model `directory`, which any training changes."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("model*.safetensors")):
        with _open_weights_file(path), path.open("rb") as file:  # the first validates the header
            header = read_header(file)
            data_offset = file.tell()
            for name in sorted(header.keys() - {"__metadata__"}):
                start, end = header[name]["data_offsets"]
                middle = (start + end) // 2
                file.seek(data_offset + middle)
                digest.update(file.read(min(_SAMPLED_BYTES_PER_TENSOR, end - middle)))
    return digest.hexdigest()


def resolve_base_source(source: str) -> str:
    """Return the base model of `source` if that is an adapter's directory, and otherwise `source`.

    Raise InputError if the base model is unavailable, or if its weights have changed since the adapter was saved.
    """
    if not is_adapter_directory(source):
        return source
    base_model = get_base_model_name(source)
    try:
        base_source = resolve_model_source(base_model)
    except InputError as error:
        raise InputError(f"The base model in {Path(source, ADAPTER_CONFIG_FILE)} is unavailable: {error}") from error
    if is_adapter_directory(base_source):
        raise InputError(f"The base model of the adapter '{source}' is another adapter, '{base_model}'.")
    metadata = read_adapter_metadata(source)
    is_recorded_base = metadata.get("base_model") == base_model  # a user who edits the name chooses other weights
    if is_recorded_base and metadata.get("base_fingerprint") != _compute_directory_fingerprint(Path(base_source)):
        raise InputError(
            f"The weights in {base_model} have changed since the adapter '{source}' was trained on them. "
            "Restore them, or use the model/ directory of the adapter's run, which has the adapter merged."
        )
    return base_source


def get_base_model_name(source: str | Path) -> str:
    """Return the `model` setting that loads the base model of the adapter in `source`, with any revision."""
    config = read_adapter_config(source)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InputError(f"{Path(source, ADAPTER_CONFIG_FILE)} should name a model in base_model_name_or_path.")
    return f"{name}@{config['revision']}" if config.get("revision") and not Path(name).is_dir() else name


def resolve_tokenizer_source(source: str) -> str:
    """Return `source`, or its base model if it is an adapter's directory without a tokenizer."""
    return source if Path(source, "tokenizer_config.json").exists() else resolve_base_source(source)


def count_adapter_tokens(source: str) -> int:
    """Return the row count of the embeddings that the adapter in `source` replaces, or 0 if there are none."""
    shapes = read_adapter_shapes(source) if is_adapter_directory(source) else {}
    return max((shape[0] for name, shape in shapes.items() if len(shape) == 2 and ".lora_" not in name), default=0)


def is_reward_model(source: str) -> bool:
    """Return whether the model or adapter `source` is a sequence classifier."""
    if is_adapter_directory(source):
        return read_adapter_config(source).get("task_type") == "SEQ_CLS"
    from transformers import AutoConfig

    return "SequenceClassification" in str(AutoConfig.from_pretrained(source, trust_remote_code=False).architectures)


def get_continuation_settings(model: str, values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that continue to train the adapter `model`, or {} if it is none or `lora_rank` is 0.

    Raise InputError if `values`, the user's settings, contradict the adapter.
    """
    source = model if split_revision(model)[1] is None else resolve_model_source(model)
    if not is_adapter_directory(source) or str(values.get("lora_rank")) == "0":
        return {}
    config = read_adapter_config(source)
    for option in LORA_VARIANT_OPTIONS:
        if config.get(option):
            raise InputError(
                f"The adapter '{source}' sets {option}, so it cannot be trained further. {NEW_ADAPTER_ADVICE}"
            )
    settings = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
    for name, value in settings.items():
        if name in values and str(values[name]).removesuffix(".0") != f"{value:g}":
            raise InputError(
                f"{name} is {values[name]}, but the adapter '{source}' has {value:g}. {NEW_ADAPTER_ADVICE}"
            )
    if values.get("lora_targets"):
        raise InputError(f"The adapter '{source}' determines lora_targets. {NEW_ADAPTER_ADVICE}")
    if quantization := read_adapter_metadata(source).get("quantization"):
        settings["quantization"] = quantization
    return settings
