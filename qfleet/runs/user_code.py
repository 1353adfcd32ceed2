"""Selection of a run's code snapshot, and resolution of the arguments of its custom components."""

from collections.abc import Iterable

from qfleet.config.run_config import RunConfig
from qfleet.core.errors import raise_as_config_error
from qfleet.runs.code_trust import is_trusted, require_trust
from qfleet.runs.directory import CODE_FILE, RunDirectory
from qfleet.system.code_snapshot import MAX_SNAPSHOT_BYTES, CodeSnapshot, create_snapshot
from qfleet.system.console import print_notice
from qfleet.system.storage import Storage


def read_snapshot(storage: Storage, name: str = CODE_FILE) -> CodeSnapshot | None:
    """Return the snapshot in the file `name`, if it exists. The caller must check that it is trusted."""
    with raise_as_config_error():
        if not storage.exists(name):
            return None
        return CodeSnapshot.from_zip(storage.read(name, 2 * MAX_SNAPSHOT_BYTES), f"{storage.location}/{name}")


def report_modified_files(stored: CodeSnapshot) -> None:
    """Print a notice if the files that `stored` was created from have been edited since."""
    if modified_files := stored.list_modified_files():
        print_notice(
            f"{modified_files[0]} has changed, but {stored.location} is used. Delete it to apply the change."
        )


def require_trusted_snapshot(stored: CodeSnapshot, module_names: Iterable[str], trust_code: bool) -> None:
    """Raise ConfigError if `stored` has an untrusted module that differs from the local `module_names`."""
    if not is_trusted(stored):
        local_modules = create_snapshot(module_names).modules
        unmatched_modules = {
            name: entry for name, entry in stored.modules.items() if local_modules.get(name) != entry
        }
        require_trust(str(stored.location), CodeSnapshot(unmatched_modules), consent=trust_code)


def resolve_user_code(
    config: RunConfig, stored: CodeSnapshot | None = None
) -> tuple[RunConfig, CodeSnapshot]:
    """Return `config` with its custom components' arguments validated and completed, and its code snapshot.

    The snapshot is `stored`, or else a new one. The components are imported from it.
    """
    code = stored or create_snapshot(config.user_modules)
    if not config.learner.custom_components:
        return config, code
    from qfleet.learner.components import resolve_component_args

    with code.activate():
        return config.model_copy(update={"learner": resolve_component_args(config.learner)}), code


def load_run_code(
    run_directory: RunDirectory, stored_config: RunConfig, trust_code: bool
) -> CodeSnapshot | None:
    """Return the run's snapshot, if any. Raises ConfigError unless it and `stored_config` are trusted."""
    stored = read_snapshot(run_directory.storage)
    require_trust(run_directory.location, stored or CodeSnapshot(), stored_config, consent=trust_code)
    if stored:
        report_modified_files(stored)
    return stored
