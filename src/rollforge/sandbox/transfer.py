"""Copies files between the host and a sandbox.

Only processes inside the sandbox open its paths, so a symbolic link there cannot refer to a file of the host.
"""

import asyncio
import errno
import io
import os
import posixpath
import tarfile
from pathlib import Path

from rollforge.sandbox.session import SandboxSession
from rollforge.sandbox.supervisor import Response

MAX_TRANSFER_BYTES = 64 << 20
_ERRNO_BY_EXIT_CODE = {44: errno.ENOENT, 45: errno.EISDIR}  # as `require_regular_file` in the supervisor returns them


async def read_file(session: SandboxSession, path: str, max_bytes: int) -> bytes:
    """Return the content of the sandbox's regular file `path`."""
    return await _read_data(session, "read_file", path, max_bytes)


async def write_file(session: SandboxSession, path: str, content: str | bytes, mode: str = "") -> None:
    """Write `content` to the sandbox's file `path`. `mode` is in octal digits, or empty for the default."""
    data = content.encode() if isinstance(content, str) else bytes(memoryview(content))
    _check_response(await session.call_function("write_file", _resolve_path(session, path), mode, stdin=data), path)


async def upload(session: SandboxSession, source: Path, destination: str) -> None:
    """Copy the host's file or directory `source` to `destination`, with its permissions."""
    if not source.is_dir():
        mode = f"{source.stat().st_mode & 0o777:o}"
        await write_file(session, destination, await asyncio.to_thread(source.read_bytes), mode)
        return
    archive = await asyncio.to_thread(_pack_directory, source)
    response = await session.call_function("write_directory", _resolve_path(session, destination), stdin=archive)
    _check_response(response, destination)


async def download(session: SandboxSession, source: str, destination: Path, max_bytes: int) -> None:
    """Copy the sandbox's file or directory `source` to `destination`."""
    try:
        content = await read_file(session, source, max_bytes)
    except IsADirectoryError:
        archive = await _read_data(session, "read_directory", source, max_bytes)
        await asyncio.to_thread(_unpack_directory, archive, destination, max_bytes)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    await asyncio.to_thread(destination.write_bytes, content)


async def _read_data(session: SandboxSession, function_name: str, path: str, max_bytes: int) -> bytes:
    limit = max_bytes + 1
    response = await session.call_function(function_name, _resolve_path(session, path), limit, max_bytes=limit)
    if len(response.data) > max_bytes:
        raise OSError(errno.EFBIG, f"Larger than max_bytes={max_bytes}", path)
    _check_response(response, path)
    return response.data


def _resolve_path(session: SandboxSession, path: str) -> str:
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise ValueError(f"The path {path!r} is empty or has a NUL character.")
    return posixpath.join(session.provider.working_directory, path)


def _check_response(response: Response, path: str) -> None:
    if error_number := _ERRNO_BY_EXIT_CODE.get(response.exit_code):
        raise OSError(error_number, os.strerror(error_number), path)
    if response.exit_code != 0:
        raise OSError(f"Cannot transfer {path}: {response.error_message.rpartition(': ')[2]}")


def _pack_directory(directory: Path) -> bytes:
    """Return a tar archive of the entries of `directory`. Symbolic links are stored, not followed."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for entry in sorted(directory.iterdir()):
            archive.add(entry, arcname=entry.name)
    return buffer.getvalue()


def _unpack_directory(data: bytes, destination: Path, max_bytes: int) -> None:
    """Extract the regular files, hard links and directories of the untrusted tar archive `data`."""
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            members = [member for member in archive if member.isreg() or member.isdir() or member.islnk()]
            file_names = {member.name for member in members if member.isreg()}
            members = [member for member in members if not member.islnk() or member.linkname in file_names]
            if sum(member.size for member in members) > max_bytes:  # sparse files are larger than their archive
                raise OSError(errno.EFBIG, f"Larger than max_bytes={max_bytes}", str(destination))
            archive.extractall(destination, members, filter="data")
    except tarfile.TarError as error:
        raise OSError(f"The sandbox sent an invalid archive: {error}") from None
