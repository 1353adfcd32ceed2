"""Loads a run's config and weights, for `eval`, `watch`, `export` and `load_policy`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qfleet.actors.policy import Policy
from qfleet.cluster.plan import load_env_spec
from qfleet.cluster.warm_start import find_shape_mismatch, load_latest_weights
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError, CorruptDataError, raise_as_config_error
from qfleet.core.settings import resolve_choice
from qfleet.core.specs import EnvSpec
from qfleet.formats import weights
from qfleet.formats.weights import Arrays
from qfleet.learner.networks.agent import AgentNetwork
from qfleet.learner.networks.factory import make_agent
from qfleet.protos.control_pb2 import Weights
from qfleet.runs.directory import BEST_WEIGHTS_FILE, CONFIG_FILE, FINAL_WEIGHTS_FILE, RunDirectory
from qfleet.runs.stored_config import load_stored_config
from qfleet.runs.user_code import load_run_code, resolve_user_code
from qfleet.system.console import print_notice

_WEIGHTS_FILES = {"last": FINAL_WEIGHTS_FILE, "best": BEST_WEIGHTS_FILE}


@dataclass(frozen=True)
class TrainedRun:
    """A run's config with one set of its agent weights."""

    directory: RunDirectory
    config: RunConfig
    spec: EnvSpec
    agent: AgentNetwork
    """The agent network, with `weights` loaded."""
    weights: Weights
    weights_name: str
    """`last` or `best`."""
    env_steps: int | None
    """Training steps that produced the weights. None for `final.safetensors`, which does not record them."""

    def get_provenance(self) -> dict[str, Any]:
        """Return the fields that identify these weights in an evaluation or an export."""
        return {
            "env": self.config.env,
            "algo": self.config.algo,
            "weights": self.weights_name,
            "env_steps": self.env_steps,
            "updates": self.weights.version,
        }

    def make_policy(self, env_count: int) -> Policy:
        """Return a greedy policy for `env_count` environments, with `weights` loaded."""
        policy = Policy(self.spec, self.config.algorithm, self.config.learner, env_count)
        policy.load_weights(self.weights)
        return policy


@contextmanager
def open_run(location: str | Path, weights_name: str, trust_code: bool = False) -> Iterator[TrainedRun]:
    """Yield the run at `location`, with its user code importable inside the context.

    It writes nothing and acquires no lease. The simulator is needed only if no checkpoint has the `EnvSpec`.
    """
    weights_name = resolve_choice("weights", str(weights_name), _WEIGHTS_FILES)
    directory = RunDirectory(location)
    stored_config = load_stored_config(directory)
    config, code = resolve_user_code(stored_config, load_run_code(directory, stored_config, trust_code))
    with code.activate():
        yield _load_run(directory, config, weights_name)


def _load_run(directory: RunDirectory, config: RunConfig, weights_name: str) -> TrainedRun:
    with raise_as_config_error():
        try:
            latest = load_latest_weights(directory.storage, print_notice)
        except CorruptDataError as error:
            if not directory.storage.exists(_WEIGHTS_FILES[weights_name]):
                raise
            print_notice(f"{error} Using {_WEIGHTS_FILES[weights_name]} instead.")
            latest = None
        if latest and weights_name == "last":
            manifest, arrays = latest
            counters = manifest.state.counters
            metadata = {"updates": counters.updates, "env_steps": counters.env_steps}
        else:
            arrays, metadata = _read_weights_file(directory, weights_name)
    spec = latest[0].spec if latest else load_env_spec(config)
    with torch.random.fork_rng(devices=[]):
        agent = make_agent(spec, config.algorithm, config.learner)
    if mismatch := find_shape_mismatch("agent", agent, arrays):
        raise ConfigError(
            f"The {weights_name} weights do not match {directory.location}/{CONFIG_FILE}: {mismatch}."
        )
    agent_arrays = weights.select_prefix("agent.", arrays)
    agent.load_state_dict({name: torch.from_numpy(array) for name, array in agent_arrays.items()})
    encoded = weights.encode_weights(agent_arrays, metadata.get("updates", 0))
    return TrainedRun(directory, config, spec, agent.eval(), encoded, weights_name, metadata.get("env_steps"))


def _read_weights_file(directory: RunDirectory, weights_name: str) -> tuple[Arrays, dict[str, int]]:
    """Return the arrays and the metadata of `final.safetensors` or `best.safetensors`."""
    file_name = _WEIGHTS_FILES[weights_name]
    if not directory.storage.exists(file_name):
        source = "checkpoint" if weights_name == "last" else "finished evaluation"
        raise ConfigError(
            f"{directory.location} has no {weights_name} weights yet: no {source}, and no {file_name}."
        )
    data = directory.storage.read(file_name, weights.MAX_WEIGHTS_BYTES)
    try:
        arrays = weights.deserialize_arrays(data)
    except CorruptDataError as error:
        raise ConfigError(f"{directory.location}/{file_name} cannot be loaded: {error}.") from None
    return arrays, weights.read_metadata(data)
