"""Snapshots of the source of a user's modules, and an import hook that loads modules from a snapshot."""

import ast
import io
import linecache
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from typing import Any

from qfleet.core.errors import ConfigError, CorruptDataError

MAX_SNAPSHOT_BYTES = 16 * 2**20
"""The maximum total size of the sources in a snapshot."""
_INIT_FILE = "__init__.py"

ModuleSources = dict[str, tuple[str, str]]
"""The original path and the source text of each module, by module name."""


@dataclass(frozen=True)
class CodeSnapshot(MetaPathFinder, InspectLoader):
    """The sources of a set of modules, and their finder and loader.

    A module keeps its original `__file__`, so on the original machine it can find adjacent data files.
    """

    modules: ModuleSources = field(default_factory=dict)
    location: str | None = field(default=None, compare=False)
    """The file or directory that this snapshot was loaded from. None if it was created from source files."""

    def get_package(self, top_level_name: str) -> ModuleSources:
        """Return the top-level module or package `top_level_name`, with all its submodules."""
        return {
            name: entry for name, entry in self.modules.items() if name.partition(".")[0] == top_level_name
        }

    def select_packages(self, module_names: Iterable[str]) -> "CodeSnapshot":
        """Return the packages of `module_names` and those that they import, within this snapshot."""
        return CodeSnapshot(_collect_packages(module_names, self.get_package), self.location)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Import this snapshot's modules from it within the context, even if they were already imported."""
        previous_modules = {name: sys.modules.pop(name) for name in self.modules if name in sys.modules}
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in self.modules:
                sys.modules.pop(name, None)
            sys.modules.update(previous_modules)

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of `fullname` if it is in the snapshot, and register its source for tracebacks."""
        if fullname not in self.modules:
            return None
        origin, source = self.modules[fullname]
        linecache.cache[origin] = len(source), None, source.splitlines(keepends=True), origin
        return spec_from_file_location(fullname, origin, loader=self)

    def is_package(self, fullname: str) -> bool:
        """Return whether the module `fullname` is a package."""
        return self.modules[fullname][0].endswith(_INIT_FILE)

    def get_source(self, fullname: str) -> str:
        """Return the source text of the module `fullname`."""
        return self.modules[fullname][1]

    def get_code(self, fullname: str) -> Any:
        """Compile the module `fullname`, with its original path as the file name."""
        return compile(self.get_source(fullname), self.modules[fullname][0], "exec", dont_inherit=True)

    def list_modified_files(self) -> list[str]:
        """Return the original paths that are readable on this machine and differ from the snapshot."""
        paths = []
        for origin, source in self.modules.values():
            with suppress(OSError, SyntaxError, ValueError):
                if decode_source(Path(origin).read_bytes()) != source:
                    paths.append(origin)
        return paths

    def to_zip(self) -> bytes:
        """Return the snapshot as a ZIP archive. Each entry's comment is the module's original path."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, (origin, source) in self.modules.items():
                entry = zipfile.ZipInfo(
                    name.replace(".", "/") + (f"/{_INIT_FILE}" if self.is_package(name) else ".py")
                )
                entry.comment = origin.encode()
                archive.writestr(entry, source)
        return buffer.getvalue()

    @classmethod
    def from_zip(cls, data: bytes, location: str) -> "CodeSnapshot":
        """Decode the archive `data`, which was read from `location`. Raises CorruptDataError if invalid."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_SNAPSHOT_BYTES:
                    raise ValueError(f"its uncompressed size exceeds {MAX_SNAPSHOT_BYTES:,} bytes")
                modules = {
                    _get_module_name(Path(entry.filename)): (
                        entry.comment.decode(),
                        archive.read(entry).decode(),
                    )
                    for entry in archive.infolist()
                }
        except (zipfile.BadZipFile, ValueError) as error:
            raise CorruptDataError(f"{location} cannot be read: {error}") from None
        return cls(modules, location)


def get_active_snapshot() -> CodeSnapshot:
    """Return the most recently activated snapshot, or an empty one if none is active."""
    return next((finder for finder in sys.meta_path if isinstance(finder, CodeSnapshot)), CodeSnapshot())


def _get_module_name(relative_path: Path) -> str:
    return ".".join(relative_path.with_suffix("").parts).removesuffix(".__init__")


def _iter_absolute_imports(source: str) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # The error is reported when the module is imported.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _find_source_files(spec: ModuleSpec) -> dict[str, Path]:
    """Return the path of each module under `spec`. A namespace package gets a nonexistent `__init__.py`."""
    files = {spec.name: Path(spec.origin)} if spec.origin and spec.origin.endswith(".py") else {}
    for directory in map(Path, spec.submodule_search_locations or ()):
        for path in sorted(directory.rglob("*.py")):
            relative_path = path.relative_to(directory.parent)
            if all(part.isidentifier() for part in relative_path.with_suffix("").parts):
                files |= {
                    _get_module_name(package / _INIT_FILE): directory.parent / package / _INIT_FILE
                    for package in relative_path.parents[:-1]
                }
                files[_get_module_name(relative_path)] = path
    return files


def _is_installation_directory(directory: Path) -> bool:
    """Return whether `directory` contains the standard library or installed distributions."""
    return directory.is_relative_to(sysconfig.get_path("stdlib")) or (
        not {"site-packages", "dist-packages"}.isdisjoint(directory.parts)
        or any(directory.glob("*.dist-info"))
    )


def _collect_packages(
    module_names: Iterable[str], load_package: Callable[[str], ModuleSources]
) -> ModuleSources:
    """Return the top-level packages of `module_names`, and the transitive closure of their imports."""
    pending_names, visited_names = list(module_names), {"qfleet", *sys.stdlib_module_names}
    modules: ModuleSources = {}
    while pending_names:
        if (top_level_name := pending_names.pop().partition(".")[0]) not in visited_names:
            visited_names.add(top_level_name)
            modules |= (package := load_package(top_level_name))
            for _, source in package.values():
                pending_names += _iter_absolute_imports(source)
    return modules


def _read_source(path: Path) -> str:
    try:
        return decode_source(path.read_bytes()) if path.exists() else ""
    except (OSError, SyntaxError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as Python: {error}") from None


def create_snapshot(module_names: Iterable[str], base: CodeSnapshot | None = None) -> CodeSnapshot:
    """Snapshot the packages of `module_names` and their transitive imports, except installed packages.

    A module that `base` contains is copied from `base`, and not from its file.
    """
    paths = [Path(entry).absolute() for entry in sys.path]
    installed_paths = [str(path) for path in paths if _is_installation_directory(path)]
    user_paths = [str(path) for path in (Path.cwd(), *paths) if str(path) not in installed_paths]
    requested_names = [name.partition(".")[0] for name in module_names]
    base, total_bytes = base or CodeSnapshot(), 0

    def load_package(top_level_name: str) -> ModuleSources:
        nonlocal total_bytes
        package, spec = base.get_package(top_level_name), PathFinder.find_spec(top_level_name, user_paths)
        # A user's module takes precedence over an installed one only if the config names it.
        if spec is None or (
            PathFinder.find_spec(top_level_name, installed_paths)
            and not (top_level_name in requested_names and spec.origin)
        ):
            return package
        for name, path in _find_source_files(spec).items():
            total_bytes += path.stat().st_size if path.exists() else 0
            if total_bytes > MAX_SNAPSHOT_BYTES:
                raise ConfigError(
                    f"With the package '{top_level_name}', the code snapshot exceeds "
                    f"{MAX_SNAPSHOT_BYTES:,} bytes. Install that package instead."
                )
            if name not in package:
                package[name] = str(path), _read_source(path)
        return package

    return CodeSnapshot(_collect_packages(requested_names, load_package), base.location)
