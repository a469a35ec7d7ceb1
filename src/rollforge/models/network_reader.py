"""Reads a Hugging Face model directory into a transformers model on the CPU. Remote code is never executed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, core_model_loading
from transformers.modeling_layers import GenericForSequenceClassification

from rollforge.errors import InputError
from rollforge.models.multimodal import freeze_vision_modules, is_multimodal_config

_SCALAR_HEAD_WEIGHT = "score.weight"
_INITIAL_SCORE_SCALE = 0.01  # the approximate magnitude of a new scalar head's outputs
_HALF_DTYPES = (torch.bfloat16, torch.float16)


def read_network(source: str, head_seed: int | None = None) -> Any:
    """Load a float32 transformers model on the CPU. Raise InputError if it is unreadable, incomplete or quantized.

    With `head_seed`, load it with a scalar head, which is initialized from that seed unless `source` has one.
    """
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False, "output_loading_info": True}
    if head_seed is not None:
        options["num_labels"] = 1
    try:
        with suppress_transformers_output():  # missing weights are reported below
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            model_class = _select_generative_class(config) if head_seed is None else _select_classifier_class(config)
            network, loading_info = model_class.from_pretrained(source, **options)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        description = "as a causal language model" if head_seed is None else "with a scalar head"
        raise InputError(f"model '{source}' could not be loaded {description}: {str(error)[:500]}") from error
    if _SCALAR_HEAD_WEIGHT in loading_info["unexpected_keys"]:
        raise InputError(f"model '{source}' is a reward model, which has a scalar head and cannot generate text.")
    if head_seed is not None and not isinstance(getattr(network, "score", None), torch.nn.Linear):
        raise InputError(f"model '{source}' is not a causal language model with a scalar head in transformers.")
    if head_seed is not None and _SCALAR_HEAD_WEIGHT in loading_info["missing_keys"]:
        loading_info["missing_keys"].remove(_SCALAR_HEAD_WEIGHT)
        random_weight = torch.randn(network.score.weight.shape, generator=torch.Generator().manual_seed(head_seed))
        network.score.weight.data = random_weight * _INITIAL_SCORE_SCALE / random_weight.numel() ** 0.5
    if missing := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"model '{source}' lacks {len(missing)} of its weights, such as {missing[0]}, which would be randomly "
            "initialized. Use a complete checkpoint of a causal language model."
        )
    if any(parameter.element_size() == 1 or not parameter.is_floating_point() for parameter in network.parameters()):
        raise InputError(f"model '{source}' is quantized. Use the unquantized checkpoint.")
    freeze_vision_modules(network)
    return network


def _select_generative_class(config: Any) -> Any:
    """Return the auto class that loads all of a checkpoint. AutoModelForCausalLM drops some models' vision weights."""
    return AutoModelForImageTextToText if is_multimodal_config(config) else AutoModelForCausalLM


def _select_classifier_class(config: Any) -> Any:
    """Return the class of the backbone for `config` with a `score` head, which is created if transformers has none."""
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_multimodal_config(config):
        raise ValueError(f"its model_type, {config.model_type}, is not a causal language model.")
    backbone_class: Any = transformers.MODEL_MAPPING[type(config)]
    return _create_classifier_class(backbone_class)


@cache
def _create_classifier_class(backbone_class: type) -> type:
    """Return a sequence classifier over `backbone_class`, defined and named as transformers does for other families."""
    family_class: Any = next(base for base in backbone_class.__mro__ if base.__name__.endswith("PreTrainedModel"))
    # transformers treats a class from any other module as custom code, and skips its checkpoint conversions.
    attributes = {"__module__": backbone_class.__module__, "base_model_prefix": family_class.base_model_prefix}
    name = f"{backbone_class.__name__.removesuffix('Model')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family_class), attributes)


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers. The hub's download progress bar stays visible."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def load_memory_mapped_network(source: str, head_seed: int | None = None) -> Any:
    """Load `source` with each parameter in its stored dtype, because a conversion would read it into memory."""
    with _keep_half_dtypes():
        network = read_network(source, head_seed)
    for buffer in network.buffers():
        if buffer.dtype in _HALF_DTYPES:
            buffer.data = buffer.float()
    return network


@contextmanager
def _keep_half_dtypes() -> Iterator[None]:
    """Stop transformers from converting 16-bit tensors as it loads them. Its options allow only one dtype per model."""
    namespace = vars(core_model_loading)
    materialize_copy = namespace["_materialize_copy"]

    def materialize_tensor(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Any:
        tensor = stored[...]
        return materialize_copy(tensor, device, None if tensor.dtype in _HALF_DTYPES else dtype)

    namespace["_materialize_copy"] = materialize_tensor
    try:
        yield
    finally:
        namespace["_materialize_copy"] = materialize_copy


def build_meta_network(config: Any) -> Any:
    """Return a float32 model with parameters on the meta device and real buffers."""

    def move_to_meta_device(_: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return parameter if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(move_to_meta_device):  # type: ignore[arg-type]
        return _select_generative_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
