"""The learner: an algorithm on a device, with its diagnostics, seeding and checkpoint state."""

import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from qfleet.core.seeding import RandomStream, make_rng
from qfleet.core.specs import EnvSpec
from qfleet.formats.weights import Arrays
from qfleet.learner.algorithms.base import (
    Algorithm,
    AlgorithmContext,
    AlgorithmNetworks,
    Metrics,
    UpdateContext,
)
from qfleet.learner.algorithms.td import TdAlgorithm
from qfleet.learner.batch import Batch
from qfleet.learner.config import LearnerConfig
from qfleet.learner.cuda_graphs import CudaGraphCache
from qfleet.learner.custom_metrics import CustomMetricsCollector
from qfleet.learner.device import resolve_device
from qfleet.learner.diagnostics import build_diagnostics
from qfleet.learner.kernels.dispatch import Kernels, select_kernels
from qfleet.learner.key_set import KeySet
from qfleet.learner.networks.agent import AgentNetwork, GruAgent
from qfleet.learner.optimizer import ClippedOptimizer
from qfleet.learner.registry import AlgorithmSpec
from qfleet.learner.state_dict import Stateful, check_keys, collect_state, restore_state, to_tensors

_EVALUATION_PREFIXES = "best/", "snapshot/"
"""Key prefixes of the checkpoint arrays that `EvaluationTracker` restores."""


class Learner:
    """Applies updates to batches. The caller selects the batches, and decides when to sync the targets."""

    def __init__(
        self,
        spec: EnvSpec,
        algorithm_spec: AlgorithmSpec,
        config: LearnerConfig,
        seed: int,
        notify: Callable[[str], None] = warnings.warn,
        kernels: Kernels | None = None,
    ) -> None:
        self.config, self._seed, self.update_count = config, seed, 0
        self.device = torch.device(resolve_device(config.device))
        self.kernels = kernels or select_kernels(config, self.device, notify)
        algorithm_class = pkgutil.resolve_name(algorithm_spec.class_path)
        context = AlgorithmContext(spec, algorithm_spec, config, self.kernels, self.device)
        with self._seed_torch(RandomStream.WEIGHTS):
            self.algorithm: Algorithm[Any] = algorithm_class(context)
            self.diagnostics = build_diagnostics(self.algorithm, notify)
        self.online: AlgorithmNetworks = self.algorithm.online
        self.needs_new_episodes = self.algorithm.needs_new_episodes or any(
            diagnostic.needs_new_episodes for diagnostic in self.diagnostics
        )
        hooked_modules = self.online.modules() if config.custom_components else []
        self._custom_metrics = CustomMetricsCollector(hooked_modules, self.device)
        self._graph_cache = self._make_graph_cache()

    @property
    def policy_network(self) -> AgentNetwork:
        """The network whose weights the actors receive."""
        return self.algorithm.policy_network

    @property
    def target(self) -> AlgorithmNetworks:
        """The target networks. Only a `TdAlgorithm` has them."""
        assert isinstance(self.algorithm, TdAlgorithm)
        networks: AlgorithmNetworks = self.algorithm.target
        return networks

    @property
    def kernel_name(self) -> str:
        """The implementation of the agent's recurrence. Only a GruAgent has kernels."""
        has_gru = any(isinstance(module, GruAgent) for module in self.policy_network.modules())
        return self.kernels.name if has_gru else "torch"

    def update(self, batch: Batch, td_lambda: float, update_context: UpdateContext | None = None) -> Metrics:
        """Train on `batch`, and return the metrics of the algorithm, diagnostics and custom components."""
        with self._seed_torch(RandomStream.UPDATES, self.update_count):
            if self._graph_cache and self.kernels.is_capturable:
                metrics = self._graph_cache(batch, td_lambda)
            else:
                update_context = replace(update_context or UpdateContext(), td_lambda=td_lambda)
                metrics = self._update_with_diagnostics(batch, update_context)
                metrics |= self._custom_metrics.pop_means(used_names=metrics)
        self.update_count += 1
        return metrics

    def sync_targets(self) -> None:
        """Copy the online networks of the algorithm and of the diagnostics into their target networks."""
        self.algorithm.sync_targets()
        for diagnostic in self.diagnostics:
            diagnostic.sync_targets()

    def get_state(self) -> Arrays:
        """Return a copy of all state. The random generators have none: each update reseeds them."""
        return collect_state(self._get_checkpoint_items())

    def set_state(self, state: Arrays, update_count: int) -> None:
        """Restore `state`, saved after `update_count` updates. Raise CorruptDataError if its keys differ."""
        arrays = {name: array for name, array in state.items() if not name.startswith(_EVALUATION_PREFIXES)}
        restore_state(self._get_checkpoint_items(), arrays)
        if update_count:
            check_keys("The checkpoint", missing=self._find_missing_keys())
        self.update_count = update_count
        self._graph_cache = self._make_graph_cache()  # Captured graphs refer to the old optimizer state.

    def load_weights(self, weights: Arrays) -> None:
        """Load the online networks that `weights` has keys for, each completely, and sync the targets."""
        prefixes = tuple({f"{name.partition('.')[0]}." for name in weights})
        expected = {name for name in self.online.state_dict() if name.startswith(prefixes)}
        check_keys("start_from", missing=expected - weights.keys(), unexpected=weights.keys() - expected)
        self.online.load_state_dict(to_tensors(weights), strict=False)
        self.sync_targets()

    def _update_with_diagnostics(self, batch: Batch, update_context: UpdateContext) -> Metrics:
        if not self.diagnostics:
            return self.algorithm.update(batch, update_context)
        assert isinstance(self.algorithm, TdAlgorithm)
        metrics, target_values = self.algorithm.apply_td_update(batch, update_context)
        for diagnostic in self.diagnostics:
            metrics |= diagnostic.compute_metrics(batch, target_values, update_context)
        return metrics

    def _get_checkpoint_items(self) -> dict[str, Stateful]:
        items = self.algorithm.checkpoint_items()
        for diagnostic in self.diagnostics:
            items |= diagnostic.checkpoint_items()
        return items

    def _find_missing_keys(self) -> list[str]:
        """Return the missing state keys of the optimizers and key sets, which the first update populates.

        With custom components any non-empty state is accepted, since a parameter may never get a gradient.
        """
        unused_optimizers = self.algorithm.get_unused_optimizers()
        return [
            f"{name}/{key}"
            for name, item in self._get_checkpoint_items().items()
            if isinstance(item, ClippedOptimizer | KeySet) and item not in unused_optimizers
            if not (self.config.custom_components and item.state_dict())
            for key in item.get_missing_keys()
        ]

    def _make_graph_cache(self) -> CudaGraphCache | None:
        """Return an empty cache of CUDA graphs, or None if an update cannot be captured."""
        algorithm = self.algorithm
        is_capturable = algorithm.is_capturable and self.kernels.is_capturable
        if self.diagnostics or self.config.custom_components or not is_capturable:
            return None
        return CudaGraphCache(
            lambda batch, td_lambda: algorithm.update(batch, UpdateContext(td_lambda=td_lambda)), self.device
        )

    @contextmanager
    def _seed_torch(self, stream: RandomStream, *indices: int) -> Iterator[None]:
        """Seed torch's generators from the run's seed, `stream` and `indices`, and restore them on exit."""
        seed = int(make_rng(self._seed, stream, *indices).integers(2**63))
        is_on_gpu = self.device.type == "cuda"
        with torch.random.fork_rng(devices=[self.device] * is_on_gpu):
            torch.default_generator.manual_seed(seed)
            if is_on_gpu:
                torch.cuda.manual_seed(seed)
            yield
