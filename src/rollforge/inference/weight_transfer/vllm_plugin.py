"""A weight transfer engine for vLLM, which serves its routes /start_weight_update, /update_weights and so on.

vLLM's workers import this module because of `--worker-extension-cls`, which registers the backend "rollforge". vLLM's
own backends would need the learners to import vLLM, and to have its versions of PyTorch and NCCL.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.model_loader import get_model_loader, reload

from .checkpoint_tensors import TensorAssembler, add_aliases, merge_adapter
from .chunks import PROTOCOL_VERSION, Manifest

_HAS_RELOAD_MODES = hasattr(reload, "start_reload")  # as in vLLM 0.36. In 0.32, every reload is layerwise


@dataclass
class _InitInfo:
    protocol_version: int
    manifest: dict[str, Any]


@dataclass
class _UpdateInfo:
    chunk: dict[str, Any]


class ChunkTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """Loads the tensors of each chunk into the model, one layer at a time. Every worker of a server has one."""

    init_info_cls = _InitInfo
    update_info_cls = _UpdateInfo

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._assembler = TensorAssembler(self.device)
        self._manifest = Manifest(0)
        self._adapter: dict[str, Tensor] = {}
        self._unloaded_names: set[str] = set()
        self._is_reloading = False

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        """Store the manifest of the next transfer."""
        if init_info.protocol_version != PROTOCOL_VERSION:
            raise ValueError("The server's copy of the plugin is from another version of Rollforge.")
        self._manifest = Manifest(**init_info.manifest)

    def start_weight_update(self) -> None:
        """Restore the layers to their checkpoint layout."""
        with suppress(Exception):  # an earlier update failed, and this one replaces all of its weights
            self.finalize_layers()
        self._adapter = {}
        self._unloaded_names = {name for name, weight in self.model.named_parameters() if weight.dim() > 1}
        if _HAS_RELOAD_MODES:
            reload.start_reload(self.model)
        else:
            reload.initialize_layerwise_reload(self.model)
        self._is_reloading = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Load one chunk. The base class would synchronize an accelerator, which fails on a CPU."""
        self.receive_weights(self.parse_update_info(update_info))
        self._synchronize_device()

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        """Load the tensors that a chunk completes, or store them if they belong to an adapter."""
        tensors = list(self._assembler.read_chunk(update_info.chunk))
        if self._manifest.is_adapter:
            self._adapter.update(tensors)
        elif tensors:
            self._load_tensors(tensors)

    def finish_weight_update(self) -> None:
        """Merge any adapter into the checkpoint's weights. Raise ValueError if a weight matrix was not loaded."""
        if self._manifest.is_adapter:
            checkpoint = get_model_loader(self.vllm_config.load_config).get_all_weights(self.model_config, self.model)
            self._load_tensors(merge_adapter(checkpoint, self._adapter, self._manifest))
            self._adapter = {}
        self.finalize_layers()
        self._synchronize_device()
        if self._unloaded_names and self.model_config.quantization is None:
            raise ValueError(f"The transfer had no values for {min(self._unloaded_names)}.")

    def finalize_layers(self) -> None:
        """Return the layers to their kernels' layout. After a failed update, this discards their partial loads."""
        if not self._is_reloading:
            return
        self._is_reloading = False
        if _HAS_RELOAD_MODES:
            reload.finish_reload(self.model, self.model_config, self.device)
        else:
            reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Free the mapped buffers and the chunks' history."""
        self._assembler = TensorAssembler(self.device)

    def _load_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        loaded_names = self.model.load_weights(add_aliases(tensors, self._manifest))
        if loaded_names is None:  # this architecture does not report them
            self._unloaded_names.clear()
        else:
            self._unloaded_names -= set(loaded_names)

    def _synchronize_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()


class WorkerExtension:
    """The methods that vLLM adds to its workers, and that /collective_rpc calls."""

    def abandon_weight_update(self: Any) -> None:
        """End an update whose sender stopped partway, since vLLM would refuse to start another."""
        if self._weight_update_active:
            with suppress(Exception):  # it reports the missing weights
                self.finish_weight_update()
            self._weight_update_active = False


WeightTransferEngineFactory.register_engine("rollforge", ChunkTransferEngine)
