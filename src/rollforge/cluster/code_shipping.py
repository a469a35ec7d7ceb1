"""Ships the user's code to workers on other nodes through the run directory, which every node mounts."""

import filecmp
import os
import shutil
import site
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollforge.envs import registry

_MAX_FILE_BYTES = 4 << 20


@dataclass(frozen=True)
class CodeBundle:
    """The working directory, import roots and code copies that a worker needs to import the user's code."""

    directory: str
    named_files: dict[str, Path]  # file name as written in a setting -> its resolved path
    roots: list[Path]  # the entries of sys.path that are not library directories
    copies: dict[Path, Path] = field(default_factory=dict)  # root -> the directory with the copy of its code

    def install_code(self) -> None:
        """Set this worker's working directory and `sys.path`.

        A root whose files are identical to the copy is used directly, because data files may be next to the code.
        """
        with suppress(OSError):
            os.chdir(self.directory)
        relocated_roots = {root: copy for root, copy in self.copies.items() if not _has_identical_files(root, copy)}
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in relocated_roots]
        sys.path += [str(relocated_roots.get(root, root)) for root in self.roots]
        for name, path in self.named_files.items():
            registry.RELOCATED_PATHS[name] = relocated_roots.get(path.parent, path.parent) / path.name


def pack_user_code(output_directory: Path | None) -> CodeBundle:
    """Return a bundle of the user's code, and copy its files into `output_directory` unless that is None.

    The code is the user's modules imported so far, and the Python files next to each file that a setting names.
    """
    library_paths = [
        Path(library).resolve() for library in (*sysconfig.get_paths().values(), site.getusersitepackages())
    ]
    library_paths = [
        library for library in library_paths if library.name != "bin" and library != Path(sys.prefix).resolve()
    ]
    entries = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
    roots = [entry for entry in entries if entry.is_dir() and not any(map(entry.is_relative_to, library_paths))]
    bundle = CodeBundle(str(Path.cwd()), dict(registry.LOADED_FILES), roots)
    if output_directory is None:
        return bundle
    files = {(path.parent, sibling) for path in registry.LOADED_FILES.values() for sibling in path.parent.glob("*.py")}
    for name, module in list(sys.modules.items()):
        source = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(source, str) and source.endswith(".py") and name.partition(".")[0] != "rollforge":
            path = Path(source)
            depth = name.count(".") + source.endswith("__init__.py")
            if depth < len(path.parents) and (root := path.parents[depth].resolve()) in roots:
                files.add((root, path.parents[depth].resolve() / path.relative_to(path.parents[depth])))
    for root, path in files:
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            copy = bundle.copies.setdefault(root, output_directory / str(len(bundle.copies))) / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    return bundle


def _has_identical_files(root: Path, copy: Path) -> bool:
    """Return whether every Python file in `copy` exists in `root` with the same content."""
    names = [str(path.relative_to(copy)) for path in copy.rglob("*.py")]
    return len(filecmp.cmpfiles(root, copy, names, shallow=False)[0]) == len(names)
