"""Updates the weights of a vLLM server: through its weight transfer routes, or else from a directory."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rollforge.errors import InputError, MissingWeightsError, RecoverableError
from rollforge.inference.vllm_client import VllmReplica
from rollforge.inference.vllm_process import PLUGIN_BACKEND
from rollforge.inference.weight_receiver import WeightReceiver
from rollforge.inference.weight_transfer.chunks import PROTOCOL_VERSION, Chunk, Manifest
from rollforge.inference.weight_transfer.shared_buffer import SharedBuffer

_RESUME_TIMEOUT_SECONDS = 30


class VllmWeightReceiver(WeightReceiver):
    """Passes chunks on to the plugin in the workers of `replica`. A broadcast chunk goes through shared memory."""

    def __init__(self, replica: VllmReplica, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._replica = replica
        self._shared_buffer: SharedBuffer | None = None
        self._is_asleep = False
        self._has_unfinished_update = True  # an external server may have one from an earlier run
        replica.forget_weights()

    async def describe_server(self) -> tuple[bool, str | None]:
        """Return whether the server is known to have the plugin, and its dtype if that is known."""
        await self._replica.start()
        config = self._replica.server_config
        has_plugin = (config.get("weight_transfer_config") or {}).get("backend") == PLUGIN_BACKEND
        dtype = config.get("model_config", {}).get("dtype")
        return has_plugin, dtype and str(dtype).removeprefix("torch.")

    async def release_memory(self) -> None:
        """Make the server free its weights and its KV cache. The next transfer wakes it."""
        if self._replica.can_sleep:
            self._is_asleep = True
            await self._replica.call_with_restarts(lambda: self._post("/sleep?level=2&mode=wait"))
            self._replica.forget_weights()

    async def begin_transfer(self, manifest: Manifest) -> int | None:
        replica = self._replica

        async def start_update() -> int | None:
            await replica.verify_weights_version()
            base_version = replica.version if replica.weights_label else None
            replica.forget_weights()
            await self._post("/wake_up?tags=weights" if self._is_asleep else "/pause?mode=wait")
            if self._has_unfinished_update:
                await self._post("/collective_rpc", {"method": "abandon_weight_update"})
            self._has_unfinished_update = True
            init_info = {"protocol_version": PROTOCOL_VERSION, "manifest": asdict(manifest)}
            await self._post("/init_weight_transfer_engine", {"init_info": init_info})
            await self._post("/start_weight_update")
            return base_version

        base_version: int | None = await replica.call_with_restarts(start_update)
        self._version = manifest.version
        self._generation = replica.generation
        return base_version

    async def load_chunk(self, chunk: Chunk) -> None:
        if not (chunk.shared_path or chunk.delta):
            data = await self.receive_broadcast(chunk)
            if self._shared_buffer is None or len(self._shared_buffer.data) < chunk.byte_count:
                self._shared_buffer = SharedBuffer(chunk.byte_count)
            self._shared_buffer.data[: chunk.byte_count] = data
            chunk = replace(chunk, shared_path=self._shared_buffer.path)

        async def send_chunk() -> None:
            self._require_same_server()
            await self._post("/update_weights", {"update_info": {"chunk": asdict(chunk)}})

        await self._replica.call_with_restarts(send_chunk)

    async def finish_transfer(self) -> None:
        """Resume generation. After a failed transfer the server stays paused, since its weights are inconsistent."""

        async def finish_update() -> None:
            self._require_same_server()
            await self._post("/finish_weight_update")
            self._has_unfinished_update = False
            if self._is_asleep:
                await self._post("/wake_up")
                self._is_asleep = False
            await self._start_generation(self._version)

        await self._replica.call_with_restarts(finish_update)

    async def load_directory(self, directory: Path, version: int) -> None:
        """Make a server without the plugin load the model in `directory` as `version`."""

        async def reload_weights() -> None:
            self._replica.forget_weights()
            arguments = {"method": "reload_weights", "kwargs": {"weights_path": str(directory)}}
            # On a GPU, a reload borrows the KV cache's memory, which is free only while generation is paused.
            # The default mode would abort other clients' requests.
            try:
                await self._post_if_supported("/pause?mode=wait")
                await self._post("/collective_rpc", arguments)
            except BaseException:
                with suppress(Exception):  # a paused server refuses all its clients
                    await asyncio.wait_for(self._post("/resume"), _RESUME_TIMEOUT_SECONDS)
                raise
            await self._start_generation(version)

        await self._replica.call_with_restarts(reload_weights)

    def _require_same_server(self) -> None:
        if self._replica.generation != self._generation:
            self._has_unfinished_update = True
            raise MissingWeightsError("The connection to vLLM was lost during a transfer of weights.")

    async def _start_generation(self, version: int) -> None:
        """Resume generation, reset the prefix cache, and label the server's weights as this run's `version`."""
        await self._post_if_supported("/resume")
        # Keys and values that the old weights computed would otherwise serve the next prompts.
        if not (await self._post("/reset_prefix_cache?reset_running_requests=true") or {}).get("success", True):
            raise RecoverableError("vLLM could not clear its prefix cache. Is something else using it?")
        label = f"rollforge-{version}-{uuid.uuid4().hex}"
        has_label = await self._post_if_supported("/update_weight_version", {"new_version": label})
        self._replica.record_weights(version, label if has_label else None)

    async def _post_if_supported(self, path: str, body: Any = None) -> bool:
        """Post to `path`. Return False if the server's release has no such route."""
        try:
            await self._post(path, body)
        except InputError:
            return False
        return True

    async def _post(self, path: str, body: Any = None) -> Any:
        return await self._replica.send_request("POST", path, json=body)
