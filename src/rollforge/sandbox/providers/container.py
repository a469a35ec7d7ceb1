"""The providers for Podman and Docker. A sandbox is one container, which is stopped to kill its processes."""

import csv
import io
import secrets
from collections.abc import Sequence

from rollforge.errors import EpisodeError, InputError
from rollforge.sandbox.config import SandboxConfig
from rollforge.sandbox.piped_process import PipedProcess
from rollforge.sandbox.providers.base import SandboxProvider, find_program
from rollforge.sandbox.providers.images import build_image, inspect_image, run_engine
from rollforge.sandbox.scripts import read_shell_script

_SUPERVISOR_PROCESS_COUNT = 8  # reserved for the runtime's threads at the start, and for file transfer


class DockerProvider(SandboxProvider):
    """Runs an image with Docker's command-line client."""

    engine_name = "docker"
    engine_options: tuple[str, ...] = ()

    def __init__(self, config: SandboxConfig) -> None:
        super().__init__(config)
        if not config.has_image:
            raise InputError(f"Sandbox: the provider {self.engine_name!r} needs image or dockerfile.")
        self._engine = find_program(self.engine_name)
        self._name = f"rollforge-{secrets.token_hex(8)}"
        self._image_id = ""
        self._owner: PipedProcess | None = None

    async def create(self) -> None:
        """Find or build the image."""
        if self.config.dockerfile:
            image = await build_image(self._engine, self.config.dockerfile)
        else:
            image = await inspect_image(self._engine, str(self.config.image))
        self._image_id = image.id
        self.working_directory = self.config.working_directory or image.working_directory or self.working_directory

    async def start_process(self, command: Sequence[str]) -> PipedProcess:
        """Start the container and attach to it. The first call creates it, since that fixes its command."""
        if self._owner is None:
            await self._create_container(command)
        return PipedProcess([self._engine, "start", "--attach", "--interactive", self._name], env=None)

    async def kill_processes(self) -> None:
        """Stop the container."""
        exit_code, output = await run_engine(self._engine, "stop", "-t", "0", self._name)
        if exit_code != 0:
            raise EpisodeError(f"{self.engine_name} could not stop the sandbox: {output}")

    async def destroy(self) -> None:
        """Have the owner process remove the container."""
        if owner := self._owner:
            self._owner = None
            await owner.request_exit()

    async def _create_container(self, command: Sequence[str]) -> None:
        arguments = [self._engine, self._name, str(self.config.max_disk_bytes), *self._build_options()]
        arguments += ["--entrypoint", command[0], self._image_id, *command[1:]]
        script = read_shell_script("container_owner")
        self._owner = PipedProcess([find_program("bash"), "--norc", "-c", script, "owner", *arguments], env=None)
        try:
            await self._owner.read_stdout()
        except EOFError:
            error_message = self._owner.read_error_message()
            await self.destroy()
            raise EpisodeError(f"{self.engine_name} could not create the sandbox: {error_message}") from None

    def _build_options(self) -> list[str]:
        memory = str(self.config.max_memory_bytes)
        options = ["--interactive", "--pull=never", "--init=false", "--no-healthcheck", "--log-driver=none"]
        options += ["--stop-timeout=0", "--hostname=sandbox", "--user=0:0", "--security-opt=no-new-privileges"]
        options += ["--memory", memory, "--memory-swap", memory, *self.engine_options]
        options += ["--pids-limit", str(self.config.max_processes + _SUPERVISOR_PROCESS_COUNT)]
        if not self.config.network:
            options.append("--network=none")
        for target, source in self.config.mounts.items():
            specification = io.StringIO()
            fields = ["type=bind", f"source={source}", f"target={target}", "readonly"]
            csv.writer(specification, lineterminator="").writerow(fields)
            options += ["--mount", specification.getvalue()]
        return options


class PodmanProvider(DockerProvider):
    """Runs an image with Podman."""

    engine_name = "podman"
    # By default, Podman passes the caller's proxy variables, and an image's volumes escape the disk limit.
    engine_options = ("--http-proxy=false", "--image-volume=ignore")
