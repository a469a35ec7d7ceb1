"""A Ray cluster for an environment server. Its nodes share no directory, so each actor is sent the user's code."""

import atexit
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollforge.cluster.code_shipping import CodeBundle, pack_user_code
from rollforge.cluster.ray_cluster import ActorPool


@dataclass(frozen=True)
class _InlineCodeBundle(CodeBundle):
    """A `CodeBundle` that contains the files' contents, and unpacks them into a temporary directory on the worker."""

    files: dict[Path, bytes] = field(default_factory=dict)  # contents by relative path, as in `copies`

    def install_code(self) -> None:
        directory = Path(tempfile.mkdtemp(prefix="rollforge-code-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        for name, content in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        CodeBundle.install_code(replace(self, copies={root: directory / copy for root, copy in self.copies.items()}))


class ServingCluster(ActorPool):
    """The `ActorPool` of an environment server."""

    def __init__(self, has_other_machines: bool, forwarded_names: Sequence[str]) -> None:
        super().__init__(
            _pack_inline_bundle() if has_other_machines else pack_user_code(None),
            is_private=not has_other_machines,
            forwarded_names=forwarded_names,
        )


def _pack_inline_bundle() -> CodeBundle:
    with tempfile.TemporaryDirectory() as directory:
        bundle = pack_user_code(Path(directory))
        files = {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*.py")}
        copies = {root: copy.relative_to(directory) for root, copy in bundle.copies.items()}
    return _InlineCodeBundle(
        directory=bundle.directory, named_files=bundle.named_files, roots=bundle.roots, copies=copies, files=files
    )
