"""Digests of the modules that one component of a run can execute. The source is parsed, never imported."""

import ast
import hashlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import resolve_name

from qfleet.system.code_snapshot import CodeSnapshot

_DYNAMIC_IMPORT_NAMES = {
    *("import_module", "__import__", "resolve_name", "locate", "spec_from_file_location"),
    *("SourceFileLoader", "load_source", "load_module", "run_module", "run_path", "exec"),
}
_MAIN_GUARDS = "__name__ == '__main__'", "'__main__' == __name__"


@dataclass(frozen=True)
class _Statement:
    """A top-level statement of a module."""

    digest: str
    imported_modules: frozenset[str] = frozenset()
    """Possible module names. Those not in the snapshot are attributes, installed modules or other strings."""
    defined_names: frozenset[str] = frozenset()
    referenced_names: frozenset[str] = frozenset()
    is_reexport: bool = False
    """Whether it is a `from ... import ...` without `as` in a package's `__init__.py`."""


def hash_text(text: str) -> str:
    """Return the hexadecimal SHA-256 digest of `text`."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _is_ignored_statement(node: ast.AST) -> bool:
    """Return whether `node` is a docstring, `__all__`, or a block that only runs in a script."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Assign(targets=[ast.Name(id="__all__")]):
            return True
        case ast.If(test=test, orelse=[]):
            return ast.unparse(test) in _MAIN_GUARDS
    return False


def _find_imports(node: ast.AST, package: str) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            with suppress(ImportError):
                yield (base := resolve_name("." * level + (module or ""), package))
                yield from (f"{base}.{alias.name}" for alias in aliases)
        case ast.Constant(value=str(text)) if ":" in text:  # An entry point, as in `gymnasium.register`.
            yield text.partition(":")[0]


def _find_references(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name) | ast.alias(name=name):
            yield name
        case ast.Constant(value=str(text)):
            yield text


def _find_definitions(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield node.name
    else:
        names = (child for child in ast.walk(node) if isinstance(child, ast.Name))
        yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


@lru_cache(maxsize=4096)
def _parse_module(source: str, package: str, is_package: bool) -> list[_Statement]:
    try:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [child for child in body if not _is_ignored_statement(child)]
        return [
            _Statement(
                hash_text(ast.dump(node)),
                frozenset(name for child in ast.walk(node) for name in _find_imports(child, package)),
                frozenset(_find_definitions(node)),
                frozenset(name for child in ast.walk(node) for name in _find_references(child)),
                is_package
                and isinstance(node, ast.ImportFrom)
                and not any(alias.asname for alias in node.names),
            )
            for node in tree.body
        ]
    except (SyntaxError, ValueError, RecursionError):
        # The imports of an unparsable module are unknown, so any module can be a dependency.
        return [_Statement(hash_text(source), referenced_names=frozenset(_DYNAMIC_IMPORT_NAMES))]


def _get_statements(code: CodeSnapshot, module: str) -> list[_Statement]:
    is_package = code.is_package(module)
    return _parse_module(
        code.get_source(module), module if is_package else module.rpartition(".")[0], is_package
    )


def _collect_statements(
    code: CodeSnapshot, entry_module: str, skipped_modules: set[str]
) -> dict[str, list[_Statement]]:
    """Return the statements of the transitive imports, without re-exports from `skipped_modules`."""
    pending = [entry_module]
    modules: dict[str, list[_Statement]] = {}
    while pending:
        if (module := pending.pop()) in modules or module not in code.modules:
            continue
        modules[module] = [
            statement
            for statement in _get_statements(code, module)
            if not (statement.is_reexport and _imports_only(statement, module, skipped_modules, code))
        ]
        pending.append(module.rpartition(".")[0])
        for statement in modules[module]:
            pending += statement.imported_modules
            if statement.referenced_names & _DYNAMIC_IMPORT_NAMES:
                pending += code.select_packages([module]).modules.keys() - skipped_modules
    return modules


def _imports_only(statement: _Statement, package: str, modules: set[str], code: CodeSnapshot) -> bool:
    """Return whether `statement` imports modules of `code` besides `package`, all of them in `modules`."""
    imported = statement.imported_modules & code.modules.keys() - {package}
    return bool(imported) and imported <= modules


def hash_modules(code: CodeSnapshot, import_path: str, other_modules: Collection[str]) -> dict[str, str]:
    """Return a digest for each module of `code` that `import_path`, MODULE[:ATTRIBUTE], depends on.

    Comments, docstrings, formatting and `if __name__ == "__main__"` blocks do not affect a digest. After a
    dynamic import, the whole package is a dependency. `other_modules` define other components: none of
    them is a dependency merely because a package re-exports it.
    """
    entry_module, _, attribute = import_path.partition(":")
    skipped_modules = {
        module for module in other_modules if module in code.modules and module != entry_module
    }
    while True:
        modules = _collect_statements(code, entry_module, skipped_modules)
        referenced_names = set(attribute.split(".")).union(
            *(statement.referenced_names for statements in modules.values() for statement in statements)
        )
        required_modules = {
            module
            for module in skipped_modules
            if module.rpartition(".")[2] in referenced_names
            or any(statement.defined_names & referenced_names for statement in _get_statements(code, module))
        }
        if not required_modules:
            return {
                module: hash_text("".join(statement.digest for statement in statements))
                for module, statements in modules.items()
            }
        skipped_modules -= required_modules
