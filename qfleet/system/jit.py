"""JIT compilation with numba. Compiled functions are cached on disk and release the GIL."""

import ast
import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba


@cache
def _list_imported_files(path: Path, package_root: Path) -> list[Path]:
    """Return the files of the package at `package_root` that the import statements of `path` name."""
    modules = list[Path]()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += (package_root.parent.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else package_root.parent
            module = base.joinpath(*(node.module or "").split("."))
            modules += (module, *(module / alias.name for alias in node.names))
    files = (file for module in modules for file in (module.with_suffix(".py"), module / "__init__.py"))
    return [file for file in files if file.is_relative_to(package_root) and file.is_file()]


@cache
def _compute_digest(path: Path, package_root: Path) -> str:
    """Return a digest of `path` and of every file of its package that it imports, directly or not."""
    files = [path]
    for file in files:
        files += sorted(set(_list_imported_files(file, package_root)).difference(files))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def jit_compile[**P, R](function: Callable[P, R], signatures: list[Any] | None = None) -> Callable[P, R]:
    """Compile `function` on its first call, or immediately for `signatures` if they are given.

    numba invalidates its cache only when the function's file changes, and names the cache after the function.
    Appending a digest of the imported files to that name also covers imported functions and constants.
    """
    path = Path(function.__code__.co_filename)
    package = sys.modules[function.__module__.partition(".")[0]]
    package_root = Path(next(iter(getattr(package, "__path__", [path.parent]))))
    function.__qualname__ += f"_{_compute_digest(path, package_root)}"
    return cast(Callable[P, R], numba.njit(signatures, cache=True, nogil=True, error_model="numpy")(function))
