"""Loading of another run's weights for `start_from`, and validation of their shapes."""

from collections.abc import Callable

from torch import nn

from qfleet.cluster.plan import RunPlan
from qfleet.core.errors import ConfigError, CorruptDataError, RunError
from qfleet.formats import weights
from qfleet.formats.checkpoint_files import CHECKPOINT_DIRECTORY, read_checksummed
from qfleet.formats.manifest import Manifest
from qfleet.formats.weights import Arrays
from qfleet.learner.learner import Learner
from qfleet.learner.state_dict import format_keys
from qfleet.runs.checkpoints import CheckpointManager
from qfleet.runs.directory import RunDirectory
from qfleet.system.storage import Storage, open_storage


def load_latest_weights(storage: Storage, notify: Callable[[str], None]) -> tuple[Manifest, Arrays] | None:
    """Return the manifest and the online networks of the latest valid checkpoint, or None without one.

    A run in progress may delete a checkpoint during the read, so the read is retried if the files change.
    """
    while True:
        file_names = storage.list_files(CHECKPOINT_DIRECTORY)
        try:
            if (manifest := CheckpointManager(storage).load_latest(notify, verify_episodes=False)) is None:
                return None
            arrays = weights.deserialize_arrays(read_checksummed(storage, manifest.state.tensors))
            return manifest, weights.select_prefix("online/", arrays)
        except CorruptDataError:
            if storage.list_files(CHECKPOINT_DIRECTORY) == file_names:
                raise


def find_shape_mismatch(network_name: str, network: nn.Module, arrays: Arrays) -> str | None:
    """Describe the first shape in which `network` and the `arrays` under `network_name` differ, if any."""
    prefix = f"{network_name}."
    expected = {prefix + key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
    actual = {key: array.shape for key, array in arrays.items() if key.startswith(prefix)}
    for key in expected | actual:
        if expected.get(key) != actual.get(key):
            return f"its {key} has the shape {actual.get(key)}, but this run expects {expected.get(key)}"
    return None


def _read_weights(location: str, notify: Callable[[str], None]) -> Arrays:
    """Return the arrays of a .safetensors file, or of the latest checkpoint of a run directory."""
    if location.endswith(".safetensors"):
        directory, separator, file_name = location.rpartition("/")
        storage = open_storage(directory + separator, is_known_to_exist=False)
        return weights.deserialize_arrays(storage.read(file_name, weights.MAX_WEIGHTS_BYTES))
    if (latest := load_latest_weights(RunDirectory(location).storage, notify)) is None:
        raise ConfigError(
            f"start_from={location} is neither a run with a checkpoint nor a .safetensors file."
        )
    return latest[1]


def load_initial_weights(plan: RunPlan, location: str, notify: Callable[[str], None]) -> Arrays:
    """Return the arrays at `location` of each network whose shapes match those of `plan`.

    Raise ConfigError if the agent network does not match. Any other mismatch is reported to `notify`.
    """
    try:
        arrays = _read_weights(location, notify)
    except RunError as error:
        raise ConfigError(f"start_from={location} cannot be used: {str(error).rstrip('.')}.") from None
    config = plan.config
    cpu_config = config.learner.model_copy(update={"device": "cpu"})
    networks = dict(Learner(plan.spec, config.algorithm, cpu_config, config.seed).online.named_children())
    matching_arrays: Arrays = {}
    for name, network in networks.items():
        if (mismatch := find_shape_mismatch(name, network, arrays)) is None:
            matching_arrays |= {key: array for key, array in arrays.items() if key.startswith(f"{name}.")}
        elif name == "agent":
            raise ConfigError(
                f"start_from={location} does not fit: {mismatch}. "
                "The environment's sizes, learner.ensemble and learner.hidden must be the same in both runs."
            )
        elif network.state_dict():
            notify(
                f"start_from={location} has no {name} that fits, so it is randomly initialized: {mismatch}."
            )
    stateful_names = {name for name, network in networks.items() if network.state_dict()}
    if unused_keys := [key for key in arrays if key.partition(".")[0] not in stateful_names]:
        notify(
            f"start_from={location} has arrays that no network of this run loads: {format_keys(unused_keys)}."
        )
    return matching_arrays
