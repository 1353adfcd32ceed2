"""Compares a run on the Ray runtime with the padded learner in lockstep with its actor, as in pymarl2.

python -m benchmarks.lockstep env=smax/2s3z algo=qmix steps=200k

The baseline is the serial runtime with the padded learner in float32 on all cores, and
`learner.episodes_per_update` environments. It keeps qfleet's inference and vectorized simulator, which can
only favor the baseline.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

import qfleet
from benchmarks.runs import measure_run
from qfleet.cluster import trainer_builder
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.learner import Learner
from qfleet.system.resources import get_cpu_count
from tests.reference import padded_reference


class PaddedLearnerAdapter:
    """Gives the padded reference learner the interface that the trainer expects of `Learner`."""

    device, kernel_name, needs_new_episodes, update_count = torch.device("cpu"), "torch", False, 0

    def __init__(self, spec, algorithm, config, seed, on_notice):
        torch.manual_seed(seed)
        self._padded = padded_reference.PaddedLearner(spec, algorithm.mixer, config)
        self._online = Learner(spec, algorithm, config, seed).online
        self.sync_targets = self._padded.sync_targets
        self.kernels = get_reference_kernels(False)

    @property
    def online(self):
        self._online.load_state_dict(padded_reference.to_packed_weights(self._padded.online))
        return self._online

    @property
    def policy_network(self):
        return self.online.agent

    def get_state(self):
        return {}

    def update(self, batch, td_lambda, context):
        self.update_count += 1
        row_counts, step_counts = (batch.lengths + 1).tolist(), batch.lengths.tolist()
        fields = {name: getattr(batch, name).split(row_counts) for name in ("obs", "state", "available")}
        fields |= {name: getattr(batch, name).split(step_counts) for name in ("actions", "rewards")}
        episodes = [
            SimpleNamespace(terminated=terminated, **{name: values[index] for name, values in fields.items()})
            for index, terminated in enumerate(batch.terminal[batch.last].tolist())
        ]
        with trainer_builder.set_torch_threads(get_cpu_count()):
            return self._padded.update(padded_reference.pad_episodes(episodes), td_lambda)


def measure_variant(name, *overrides):
    """Train with `overrides`, print the results, and return the steps per second and the wall time."""
    result = measure_run(*sys.argv[1:], *overrides)
    print(
        f"{name:<9}{result['steps_per_s']:,.0f} steps/s after the first update, "
        f"{result['update_s'] * 1e3:,.1f} ms per update, "
        f"{result['wall_s']:.0f} s for {result['updates']} updates",
        flush=True,
    )
    return result["steps_per_s"], result["wall_s"]


if __name__ == "__main__":
    rate, wall_s = measure_variant("qfleet")
    envs = qfleet.load_config(*sys.argv[1:]).learner.episodes_per_update
    with patch.object(trainer_builder, "Learner", PaddedLearnerAdapter):
        base_rate, base_wall_s = measure_variant("lockstep", "runtime=serial", f"actors.envs={envs}")
    print(f"{rate / base_rate:.1f}× after the first update, {base_wall_s / wall_s:.1f}× including startup")
