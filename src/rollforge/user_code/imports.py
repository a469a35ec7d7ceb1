"""Finds the user's modules that a file imports, directly or transitively. They are parsed, never executed."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_STDLIB_DIRECTORY = Path(ast.__file__).parent


def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to the standard library or to an installed package."""
    return any(part in ("site-packages", "dist-packages") for part in path.parts) or path.is_relative_to(
        _STDLIB_DIRECTORY
    )


def find_local_imports(path: Path, root: Path) -> list[Path]:
    """Return the user's files that `path` imports transitively, including imports inside functions.

    Absolute imports are resolved against the directory `root`.
    """
    paths = [path]
    for importer in paths:  # a breadth-first search, which extends `paths` as it iterates
        paths += [imported for imported in dict.fromkeys(_iter_imported_files(importer, root)) if imported not in paths]
    return paths[1:]


def _iter_imported_files(path: Path, root: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError, OSError):  # importing the file reports these
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _iter_module_files(root, alias.name)
            elif isinstance(node, ast.ImportFrom):
                base = path.parents[min(node.level, len(path.parents)) - 1] if node.level else root
                for alias in node.names:
                    yield from _iter_module_files(base, f"{node.module or ''}.{alias.name}")


def _iter_module_files(directory: Path, module_name: str) -> Iterator[Path]:
    """Yield the files under `directory` of the module `module_name` and of its parent packages."""
    for part in filter(None, module_name.split(".")):
        yield from filter(Path.is_file, [directory / f"{part}.py", directory / part / "__init__.py"])
        directory /= part
