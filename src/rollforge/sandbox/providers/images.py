"""Finds and builds the images of Podman and Docker. Nothing here pulls an image, except a Dockerfile's own FROM."""

import asyncio
import fcntl
import hashlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rollforge.errors import EpisodeError, InputError

_REPOSITORY = "localhost/rollforge-sandbox"
_LOCK_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Image:
    """A local image: its id, and its WORKDIR, which may be empty."""

    id: str
    working_directory: str


_built_images: dict[tuple[str, str], asyncio.Task[Image]] = {}  # by engine and tag


async def run_engine(engine: str, *arguments: str) -> tuple[int, str]:
    """Run podman or docker, and return its exit code with its stdout, or with the end of its stderr if it failed."""
    process = await asyncio.create_subprocess_exec(
        engine, *arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    stdout, stderr = await process.communicate()
    exit_code = await process.wait()
    return exit_code, (stderr[-1000:] if exit_code else stdout).decode(errors="replace").strip()


async def inspect_image(engine: str, name: str) -> Image:
    """Return the local image `name`. Raise InputError if it is missing, and EpisodeError if the engine is down."""
    exit_code, output = await run_engine(engine, "image", "inspect", "--format", "{{.Id}} {{.Config.WorkingDir}}", name)
    if exit_code != 0:
        await _require_working_engine(engine)
        raise InputError(
            f"Sandbox: {Path(engine).name} cannot use the image {name!r} ({output}). Images are not pulled "
            f"automatically: run `{Path(engine).name} pull {name}` first."
        )
    image_id, _, working_directory = output.partition(" ")
    return Image(image_id, working_directory)


async def _require_working_engine(engine: str) -> None:
    """Raise EpisodeError if `engine` cannot list its images, as when Docker's daemon is stopped or denies access."""
    exit_code, output = await run_engine(engine, "images", "--quiet")
    if exit_code != 0:
        name = Path(engine).name
        advice = "Start its daemon and check this user's access, or install Podman" if name == "docker" else "Repair it"
        raise EpisodeError(f"Sandbox: `{name} images` fails, so no container can run. {advice}. It reports: {output}")


async def build_image(engine: str, dockerfile: Path) -> Image:
    """Return the image of `dockerfile`, and build it unless the engine has one for the same context."""
    tag = f"{_REPOSITORY}:{await asyncio.to_thread(_compute_context_digest, dockerfile)}"
    task = _built_images.get((engine, tag))
    if task is None or (task.done() and task.exception()):
        task = _built_images[engine, tag] = asyncio.create_task(_build_missing_image(engine, dockerfile, tag))
    return await asyncio.shield(task)  # other sandboxes may wait for it too


async def _build_missing_image(engine: str, dockerfile: Path, tag: str) -> Image:
    with dockerfile.open("rb") as lock_file:
        while not _try_to_lock(lock_file.fileno()):  # another worker is building it
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        try:
            return await inspect_image(engine, tag)
        except InputError:
            arguments = ["--quiet", "--force-rm", "--tag", tag, "--file", str(dockerfile), str(dockerfile.parent)]
            exit_code, output = await run_engine(engine, "build", *arguments)
    if exit_code != 0:
        raise EpisodeError(f"{Path(engine).name} could not build {dockerfile}: {output}", retry=False)
    return await inspect_image(engine, tag)


def _try_to_lock(descriptor: int) -> bool:
    """Return False if another process has locked the file. On a file system without locks, return True."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _compute_context_digest(dockerfile: Path) -> str:
    """Return a digest of the name of `dockerfile`, and of the paths, modes and content in its directory."""
    entries = [dockerfile.name, _hash_file(dockerfile, dockerfile.stat().st_ctime_ns)]
    for path in sorted(_walk_entries(dockerfile.parent)):
        status = path.lstat()
        entries += [str(path.relative_to(dockerfile.parent)), str(status.st_mode)]
        if path.is_symlink():
            entries.append(str(path.readlink()))
        elif path.is_file():
            entries.append(_hash_file(path, status.st_ctime_ns))
    return hashlib.sha256(os.fsencode("\0".join(entries))).hexdigest()[:32]


def _walk_entries(directory: Path) -> Iterator[Path]:
    for parent, directory_names, file_names in directory.walk():
        yield from (parent / name for name in directory_names + file_names)


@cache
def _hash_file(path: Path, change_time: int) -> str:
    """Return the digest of the file's content. `change_time` only invalidates the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
