"""A vLLM server subprocess. It cannot outlive this process, and is unreachable by other users and machines."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from rollforge.config.serve import ServeModelSettings
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.runs.adapter_paths import is_adapter_directory
from rollforge.runs.model_paths import resolve_model_source

# With chunked prefill, which is on by default, vLLM's CPU engine crashes when it splits the prompt of a seeded request.
CHUNKED_PREFILL_FLAG = "enable_chunked_prefill"
SLEEP_FLAG = "enable_sleep_mode"
TENSOR_PARALLEL_FLAG = "tensor_parallel_size"
PLUGIN_BACKEND = "rollforge"
_PLUGIN_PACKAGE = "rollforge_weight_transfer"  # the name under which a server imports the directory weight_transfer
PLUGIN_FLAGS = {
    "worker_extension_cls": f"{_PLUGIN_PACKAGE}.vllm_plugin.WorkerExtension",
    "weight_transfer_config": {"backend": PLUGIN_BACKEND},
}
# The stdin pipe closes when the parent exits for any reason, and a watchdog then kills the server's process group.
_WATCHDOG_SCRIPT = 'exec 3<&0; (read _ <&3; rm -rf "$0"; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_REQUIRED_ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1"}  # enables the routes that update weights
_DEFAULT_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
_CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class LaunchConfig:
    """The executable, model, flags, device and log file with which to run `vllm serve`."""

    program: str
    model: str
    flags: Mapping[str, Any]
    device: str  # cpu, cuda or cuda:N, which is the first of its GPUs
    log: Path


def build_launch_config(
    settings: TrainSettings | ServeModelSettings,
    device_name: str,
    *,
    log_path: Path | None = None,
    context_tokens: int | None = None,
    cpu_flags: Mapping[str, Any] | None = None,
    gpu_flags: Mapping[str, Any] | None = None,
) -> LaunchConfig:
    """Return the configuration that serves `settings.model` on `device_name`. Raise InputError if vLLM is missing.

    `settings.vllm_args` override every flag except `logprobs_mode`. Without `log_path`, the log is in a new temporary
    directory, which the caller must remove.
    """
    from rollforge.distributed.device import Device  # imports torch, which callers of find_program must not wait for

    program = find_program(settings.vllm_path)
    device = Device.select(device_name, settings.precision)
    flags: dict[str, Any] = {"dtype": device.precision, "generation_config": "vllm", "disable_uvicorn_access_log": True}
    # Of a multimodal checkpoint, such as Qwen 3.5, only the language model is trained and exported.
    flags["language_model_only"] = True
    if context_tokens:
        flags["max_model_len"] = context_tokens
    if device.is_cpu:
        flags["enforce_eager"] = True
    flags.update((cpu_flags if device.is_cpu else gpu_flags) or {})
    flags |= {name.lstrip("-").replace("-", "_"): value for name, value in settings.vllm_args.items()}
    flags["logprobs_mode"] = "processed_logprobs"
    model = resolve_model_source(settings.model)
    if is_adapter_directory(model):
        raise InputError(
            f"model is the adapter '{settings.model}', which vLLM cannot start from. Merge it with `rollforge export`."
        )
    log_path = log_path or Path(tempfile.mkdtemp(prefix="rollforge-"), "vllm.log")
    return LaunchConfig(program, model, flags, str(device.torch_device), log_path)


def find_program(program: str) -> str:
    """Return the path of `program` in Python's directory or on PATH. Raise InputError if it is in neither."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (program_path := shutil.which(program, path=search_path)):
        raise InputError(
            f"sampler is vllm, but the program '{program}' was not found. Install vLLM (pip install vllm), "
            "optionally in a separate environment, and give its executable with --vllm-path; or give --vllm-url."
        )
    return program_path


class VllmServer:
    """A running `vllm serve`. It uses a Unix socket in a private directory, since its weight routes need no API key."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._log_path = launch.log
        socket_directory = tempfile.mkdtemp(prefix="rf-", dir="/tmp")  # a Unix socket's path must be short
        self.socket = f"{socket_directory}/socket"
        command = [launch.program, "serve", launch.model, "--uds", self.socket]
        for name, value in launch.flags.items():
            flag = name.lstrip("-").replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{'' if value else 'no-'}{flag}")
            else:
                command.append(f"--{flag}={value if isinstance(value, str) else orjson.dumps(value).decode()}")
        defaults = (
            _DEFAULT_ENVIRONMENT
            | (_CPU_ENVIRONMENT if launch.device == "cpu" else {})
            | {"VLLM_RPC_BASE_PATH": socket_directory, "PYTHONPATH": socket_directory}
        )
        Path(socket_directory, _PLUGIN_PACKAGE).symlink_to(Path(__file__).with_name("weight_transfer"))
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VLLM_API_KEY")}
        if launch.device != "cpu":
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            device_index = int(launch.device.partition(":")[2] or 0)
            indices = range(device_index, device_index + int(launch.flags.get(TENSOR_PARALLEL_FLAG, 1)))
            gpu_ids = visible_devices.split(",")[indices.start : indices.stop] if visible_devices else map(str, indices)
            inherited["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        with launch.log.open("ab") as log_file:
            self._process = subprocess.Popen(
                ["sh", "-c", _WATCHDOG_SCRIPT, socket_directory, *command],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=defaults | inherited | _REQUIRED_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE},
                start_new_session=True,
            )

    @property
    def has_exited(self) -> bool:
        """Whether the server process has terminated."""
        return self._process.poll() is not None

    def read_log_tail(self) -> str:
        """Return the last error lines of the server's log, or else its last lines, followed by the log's path."""
        with self._log_path.open("rb") as log_file:
            log_file.seek(max(0, self._log_path.stat().st_size - 200_000))
            lines = log_file.read().decode(errors="replace").splitlines()
        errors = [line for line in lines if "Error:" in line or "error:" in line]
        return "\n".join([*(errors[-4:] or lines[-10:]), f"The full log is in {self._log_path}."])

    def stop(self) -> None:
        """Kill the server's process group. Closing the pipe is not enough, since a forked child may hold it open."""
        if self._process.stdin and not self._process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
            self._process.wait()
            shutil.rmtree(Path(self.socket).parent, ignore_errors=True)
