"""The provider for clusters that have Apptainer: an image, with a size-limited overlay for the written files."""

import asyncio
import pwd
from collections.abc import Sequence
from pathlib import Path

from rollforge.errors import InputError
from rollforge.sandbox.bubblewrap import require_sandbox
from rollforge.sandbox.config import SandboxConfig
from rollforge.sandbox.mounts import Mounts, build_mount_arguments
from rollforge.sandbox.piped_process import PipedProcess
from rollforge.sandbox.providers.base import find_program
from rollforge.sandbox.providers.holder import STAGING_DIRECTORY, HolderProvider

_IMAGE_PATH = f"{STAGING_DIRECTORY}/image"
_HOME_DIRECTORY = "/home/sandbox"


class ApptainerProvider(HolderProvider):
    """Runs a `.sif` file or an unpacked image in a user namespace, without the site's bind paths."""

    def __init__(self, config: SandboxConfig) -> None:
        super().__init__(config)
        if config.image is None or not Path(config.image).exists():
            raise InputError(
                f"Sandbox: the provider 'apptainer' needs image to be a .sif file or a directory, but it is "
                f"{config.image!r}. Create one with `apptainer build`."
            )
        self._image = Path(config.image).resolve()
        self.temporary_paths.append(_HOME_DIRECTORY)
        self._options: list[str] = []
        self._variables: dict[str, str] = {}

    def choose_user_id(self) -> int:
        """Return the id of `nobody`, since Apptainer requires a user with an account."""
        return pwd.getpwnam("nobody").pw_uid

    async def create(self) -> None:
        """Start the holder, with the image and the mounts at paths that an unprivileged user can reach."""
        program = Path(find_program("apptainer"))
        await asyncio.to_thread(require_sandbox)
        sources = {_IMAGE_PATH: self._image}
        self._options = ["--userns", "--containall", "--no-init", "--no-eval", "--hostname", "sandbox", "--cwd", "/"]
        self._options += ["--no-mount", "home,tmp,cwd,hostfs,bind-paths,sys", "--home", _HOME_DIRECTORY]
        if not self.config.network:
            self._options += ["--net", "--network", "none"]
        for index, (target, source) in enumerate(self.config.mounts.items()):
            staged_path = f"{STAGING_DIRECTORY}/mount-{index}"
            sources[staged_path] = source
            self._options += ["--bind", f"{staged_path}:{target}:ro"]
        await self.start_holder(build_mount_arguments(Mounts(sources, masked=[])))
        self._options += ["--overlay", self.create_storage_directory("overlay")]
        state_directory = self.create_storage_directory("state")
        self._variables = {
            "PATH": f"{program.parent}:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": state_directory,
            "APPTAINER_CONFIGDIR": state_directory,
            "APPTAINER_TMPDIR": state_directory,
        }

    async def start_process(self, command: Sequence[str]) -> PipedProcess:
        """Run `apptainer exec` in the holder's namespaces."""
        apptainer_command = [find_program("apptainer"), "--silent", "exec", *self._options, _IMAGE_PATH]
        return PipedProcess([*self.build_enter_command(), *apptainer_command, *command], env=self._variables)
