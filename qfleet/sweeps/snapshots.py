"""A sweep's snapshots of user modules. Every run that imports a module gets the same version of it."""

from collections.abc import Iterable, Mapping

from qfleet.config.run_config import RunConfig
from qfleet.core.errors import raise_as_config_error
from qfleet.runs.user_code import read_snapshot, report_modified_files, require_trusted_snapshot
from qfleet.system.code_snapshot import CodeSnapshot, ModuleSources, create_snapshot
from qfleet.system.storage import Storage

_DIRECTORY = "code"


def _get_file_name(config: RunConfig) -> str:
    return f"{_DIRECTORY}/{'+'.join(config.user_modules)}.zip"


def load_snapshots(
    storage: Storage, runs: Mapping[str, RunConfig], trust_code: bool
) -> dict[str, CodeSnapshot]:
    """Return each run's snapshot by run name. Only modules in no stored snapshot are read from disk."""
    module_names = {_get_file_name(run): run.user_modules for run in runs.values() if run.user_modules}
    with raise_as_config_error():
        stored_names = sorted(storage.list_files(_DIRECTORY)) if module_names else []
    location = f"{storage.location}/{_DIRECTORY}"
    snapshots, modules = dict[str, CodeSnapshot](), ModuleSources()
    for file_name in stored_names:
        if file_name.endswith(".zip") and (stored := read_snapshot(storage, file_name)):
            snapshots[file_name] = CodeSnapshot(stored.modules, location)
            modules = stored.modules | modules
    all_module_names = [name for names in module_names.values() for name in names]
    for code in snapshots.values():
        require_trusted_snapshot(code, all_module_names, trust_code)
    report_modified_files(CodeSnapshot(modules, location))
    for file_name, names in module_names.items():
        if file_name not in snapshots:
            snapshots[file_name] = create_snapshot(names, CodeSnapshot(modules, location))
            modules = snapshots[file_name].modules | modules
    return {name: snapshots.get(_get_file_name(run), CodeSnapshot()) for name, run in runs.items()}


def store_snapshots(storage: Storage, runs: Iterable[tuple[RunConfig, CodeSnapshot]]) -> None:
    """Write each snapshot that is missing from the sweep's directory."""
    for file_name, code in {_get_file_name(config): code for config, code in runs}.items():
        if code.modules and not storage.exists(file_name):
            storage.write_concurrent(file_name, code.to_zip())
