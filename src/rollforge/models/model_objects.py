"""Connects a user's transformers or peft model object to a run, whose workers load models only from files.

The object is saved as the run's initial model, and the trained weights are later copied back into it. It is never
trained itself, so its device, dtype, attention implementation and training mode do not change.
"""

import copy
import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.models.adapter_files import INITIAL_ADAPTER_FILE, PEFT_PREFIX
from rollforge.models.export import copy_processor_files
from rollforge.models.lora_targets import shorten_layer_names
from rollforge.models.multimodal import get_vision_modules
from rollforge.models.network_reader import load_memory_mapped_network, suppress_transformers_output
from rollforge.runs.adapter_paths import ADAPTER_WEIGHTS_FILE, LORA_VARIANT_OPTIONS
from rollforge.runs.directory import ADAPTER, MODEL, RunDirectory
from rollforge.utils.checksums import compute_checksums
from rollforge.utils.files import fsync_path, translate_write_errors
from rollforge.utils.log import log_warning

_INITIAL_MODELS = "initial_models"
_DIGEST_LENGTH = 16
_CONVERSION_ADVICE = "Call merge_and_unload() on it, and give lora_rank for a new adapter."


class ModelObject:
    """A validated model object, with its tokenizer.

    Attributes:
        lora_settings: The settings that reproduce the object's LoRA adapter, or {} if it has none.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Raise InputError if training would ignore something about `model`. `tokenizer` may be an object or a name."""
        model = getattr(model, "_orig_mod", model)  # from torch.compile
        is_peft = isinstance(model, nn.Module) and hasattr(model, "get_base_model")
        self._network: Any = model.get_base_model() if is_peft else model
        if not isinstance(self._network, transformers.PreTrainedModel):
            raise InputError(
                f"model is a {type(model).__name__}, but should be a name, or a transformers or peft model."
            )
        self._has_scalar_head = hasattr(self._network, "score")
        self._vision_modules = set(nn.ModuleList(get_vision_modules(self._network)).modules())
        self._adapter_name = ""
        self.lora_settings: dict[str, Any] = {}
        self._has_dropout = False
        if peft_configs := getattr(model, "peft_config", None):
            self._read_adapter(peft_configs)
        self._require_loadable_network()
        self._require_expected_trainable_parameters()
        self._tokenizer = _load_tokenizer(tokenizer, self._network.name_or_path)

    def attach_to_run(self, settings: TrainSettings) -> TrainSettings:
        """Save the object beside the run directory, and return `settings` with that copy as `model`.

        Raise InputError if the object does not suit the algorithm, or if `out` has a run of other initial weights.
        """
        if self._has_scalar_head != settings.algorithm_spec.has_scalar_head:
            model_class = "AutoModelForCausalLM" if self._has_scalar_head else "AutoModelForSequenceClassification"
            raise InputError(f"For {settings.base_algorithm}, load the model object with {model_class}.")
        if self._has_dropout:
            log_warning("lora_dropout has no effect, since training never applies dropout.", quiet=settings.quiet)
        runs_directory = Path(settings.out).resolve().parent if settings.out else Path("runs").resolve()
        model_directory = self._save_initial_model(runs_directory / _INITIAL_MODELS)
        if settings.out and (run := RunDirectory(settings.out)).is_run and run.has_results:
            stored_model = str((run.read_effective_settings() or {}).get("model"))
            if Path(stored_model).name != model_directory.name:
                raise InputError(
                    f"{run.path} started from other weights, configuration or tokenizer than the model object has "
                    f'now. To resume it, give model="{stored_model}". To train the object, choose another out.'
                )
        return settings.model_copy(update={"model": str(model_directory)})

    def _save_initial_model(self, parent_directory: Path) -> Path:
        """Save the object in `parent_directory`, and return its directory, whose name is a hash of the content."""
        with translate_write_errors(parent_directory):
            parent_directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent_directory, prefix=".") as temporary_directory:
                directory = Path(temporary_directory, MODEL)
                with suppress_transformers_output():
                    self._write_files(directory)
                checksums = compute_checksums(directory)
                digest = hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[:_DIGEST_LENGTH]
                destination = parent_directory / f"{self._network.config.model_type}-{digest}"
                for path in directory.iterdir():
                    fsync_path(path)
                with suppress(OSError):  # it exists, from an earlier or a concurrent run
                    directory.rename(destination)
        if compute_checksums(destination) != checksums:
            raise InputError(f"{destination} was modified, and no longer matches the model object. Delete it.")
        return destination

    @torch.no_grad()
    def load_trained_weights(self, run_directory: Path) -> None:
        """Copy the weights that the run has exported into the object, in place, rounding them to its dtypes."""
        if self._adapter_name:
            tensors = load_file(run_directory / ADAPTER / ADAPTER_WEIGHTS_FILE)
            for name, tensor in self._get_adapter_tensors().items():
                tensor.copy_(tensors[name])
            return
        trained_network = load_memory_mapped_network(str(run_directory / MODEL), 0 if self._has_scalar_head else None)
        self._network.load_state_dict(trained_network.state_dict())

    def _write_files(self, directory: Path) -> None:
        network = self._network
        tensors = {
            name.replace(".base_layer.", "."): tensor
            for name, tensor in network.state_dict().items()
            if ".lora_" not in name
        }
        # An adapter that was injected by transformers would otherwise make it save only the adapter.
        has_injected_adapter = getattr(network, "_hf_peft_config_loaded", False)
        network._hf_peft_config_loaded = False
        try:
            network.save_pretrained(directory, state_dict=tensors)
        finally:
            network._hf_peft_config_loaded = has_injected_adapter
        self._tokenizer.save_pretrained(directory)
        if get_vision_modules(network) and network.name_or_path:
            copy_processor_files(network.name_or_path, directory)
        if self._adapter_name:
            adapter_tensors = {name: tensor.contiguous() for name, tensor in self._get_adapter_tensors().items()}
            save_file(adapter_tensors, directory / INITIAL_ADAPTER_FILE)

    def _get_adapter_tensors(self) -> dict[str, Tensor]:
        """Return the text decoder's LoRA factors, by their names in peft's file format."""
        return {
            PEFT_PREFIX + name.replace(f".{self._adapter_name}.weight", ".weight"): parameter.detach()
            for name, parameter in self._network.named_parameters()
            if ".lora_" in name and not self._is_vision_parameter(name)
        }

    def _is_vision_parameter(self, name: str) -> bool:
        return self._network.get_submodule(name.rpartition(".")[0]) in self._vision_modules

    def _read_adapter(self, peft_configs: dict[str, Any]) -> None:
        """Set `lora_settings`. Raise InputError unless there is one plain LoRA adapter, and it is active."""
        from peft.tuners.lora import Linear, LoraLayer

        layers = {name: module for name, module in self._network.named_modules() if isinstance(module, LoraLayer)}
        if not layers and not any(config.is_prompt_learning for config in peft_configs.values()):
            return  # merge_and_unload() leaves the configuration behind; any other adapter's modules are refused later
        if len(peft_configs) > 1 or not layers:
            raise InputError(f"model should have exactly one peft adapter, of type LoRA. {_CONVERSION_ADVICE}")
        ((self._adapter_name, config),) = peft_configs.items()
        for option in (*LORA_VARIANT_OPTIONS, "modules_to_save"):
            if getattr(config, option):
                raise InputError(f"model's LoRA adapter sets {option}, which is not supported. {_CONVERSION_ADVICE}")
        for name, layer in layers.items():
            if layer.merged or layer.disable_adapters:
                raise InputError("model's LoRA adapter is merged or disabled. Unmerge and enable it.")
            if layer.lora_variant or layer.scaling[self._adapter_name] != config.lora_alpha / config.r:
                raise InputError(f"model's {name} is not a plain LoRA layer. {_CONVERSION_ADVICE}")
            if type(layer) is not Linear or layer is self._network.get_output_embeddings():
                raise InputError(f"model's {name} is not a linear layer of the backbone. {_CONVERSION_ADVICE}")
            if layer in self._vision_modules and layer.get_parameter(f"lora_B.{self._adapter_name}.weight").any():
                raise InputError(f"model has a trained adapter on the vision layer {name}. {_CONVERSION_ADVICE}")
        vision_names = {name for name, module in self._network.named_modules() if module in self._vision_modules}
        targets = shorten_layer_names(self._network, list(layers))
        targets = [name for name in targets if name not in vision_names]
        self.lora_settings = {"lora_rank": config.r, "lora_alpha": config.lora_alpha, "lora_targets": targets}
        self._has_dropout = config.lora_dropout > 0

    def _require_loadable_network(self) -> None:
        """Raise InputError unless transformers builds the same modules from the object's configuration."""
        network = self._network
        if not type(network).__module__.startswith("transformers."):
            raise InputError(f"model is a {type(network).__name__}, but only transformers' own classes can be trained.")
        if getattr(network, "hf_quantizer", None) or any(parameter.is_meta for parameter in network.parameters()):
            raise InputError("model is quantized or offloaded. Load all of its weights, without quantization.")
        with torch.device("meta"), suppress_transformers_output():
            expected_network = type(network)(copy.deepcopy(network.config))
        expected_modules = dict(expected_network.named_modules())
        for name, module in network.named_modules():
            if self._adapter_name and (".lora_" in name or hasattr(module, "base_layer")):
                continue
            expected_module = expected_modules.get(name.removesuffix(".base_layer") if self._adapter_name else name)
            if type(module) is not type(expected_module):
                raise InputError(
                    f"model has a {type(module).__name__} at {name}, which its configuration does not create. "
                    "Training would ignore that change."
                )
        if not self._adapter_name and len([*network.parameters()]) != len([*expected_network.parameters()]):
            raise InputError("model's parameters are not those of its configuration. Check tie_word_embeddings.")

    def _require_expected_trainable_parameters(self) -> None:
        """Raise InputError unless exactly the adapter, or else every parameter, requires gradients."""
        for name, parameter in self._network.named_parameters():
            if self._is_vision_parameter(name):  # the settings determine whether it is trained
                continue
            is_trained = not self._adapter_name or ".lora_" in name
            if is_trained and not parameter.requires_grad:
                raise InputError(
                    f"model's {name} is frozen, but would be trained. Set its requires_grad or, for a peft adapter, "
                    "load it with is_trainable=True."
                )
            if parameter.requires_grad and not is_trained:
                raise InputError(f"model's {name} requires gradients, but only the LoRA adapter would be trained.")


def _load_tokenizer(tokenizer: Any, checkpoint: str | None) -> Any:
    """Return `tokenizer`, which is loaded if it is a name. The default is the one in `checkpoint`."""
    if isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        return tokenizer
    if not isinstance(tokenizer, str | Path | None):
        raise InputError(
            f"tokenizer is a {type(tokenizer).__name__}, but should be a transformers tokenizer or a name."
        )
    if not (source := tokenizer or checkpoint):
        raise InputError("model was not loaded from a checkpoint, so it has no tokenizer. Give tokenizer=.")
    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub's errors and the tokenizers library's share no base class
        raise InputError(f"No tokenizer could be loaded from '{source}'. Give tokenizer=. {error}") from error
