"""Optional measurements of a `TdAlgorithm`. They never change an update, and cost nothing if disabled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfleet.learner.algorithms.base import Algorithm, AlgorithmContext, Metrics, UpdateContext
from qfleet.learner.algorithms.td import TargetValues, TdAlgorithm
from qfleet.learner.batch import Batch
from qfleet.learner.episode_buffer import EpisodeBuffer
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.key_set import KeySet
from qfleet.learner.networks.layers import Mlp
from qfleet.learner.networks.mixers import QplexMixer
from qfleet.learner.state_dict import Stateful

_MIN_MEASURED_EPISODES = 16
"""The minimum number of new greedy episodes for a target error, which is divided by their mean return."""


class Diagnostic(ABC):
    """A measurement that runs after each update."""

    needs_new_episodes = False
    """Whether `compute_metrics` reads `UpdateContext.new_episodes`."""

    @abstractmethod
    def compute_metrics(
        self, batch: Batch, target_values: TargetValues, update_context: UpdateContext
    ) -> Metrics:
        """Return the metrics of the update that has just trained on `batch` with `target_values`."""

    def checkpoint_items(self) -> dict[str, Stateful]:
        """Return all state that a resumed run needs. The keys are part of the checkpoint format."""
        return {}

    def sync_targets(self) -> None:
        """Copy the diagnostic's online network into its target network, if it has one."""
        return


class CentralQDiagnostic(Diagnostic):
    """A Q network of the state and the joint action, trained on the same batches and greedy actions."""

    def __init__(self, context: AlgorithmContext) -> None:
        self._context, spec = context, context.spec
        self.online, self.target = context.make_network_pair(
            Mlp(spec.state_size + spec.n_agents * spec.n_actions, 256, 256, 1)
        )
        self._optimizer = context.make_auxiliary_optimizer(self.online, context.config.lr)

    def compute_bootstraps(self, batch: Batch, greedy_actions: Tensor) -> Tensor:
        """Return the target network's values [R] of `greedy_actions` [R, n]."""
        return self._compute_values(self.target, JointActions(batch, greedy_actions))[0]

    def compute_metrics(
        self, batch: Batch, target_values: TargetValues, update_context: UpdateContext
    ) -> Metrics:
        bootstraps = self.compute_bootstraps(batch, target_values.greedy_actions)
        targets = self._context.compute_lambda_targets(batch, bootstraps, update_context.td_lambda)
        values = self._compute_values(self.online, JointActions.from_batch(batch))
        errors = batch.compute_squared_error(values, targets)
        return self._optimizer.step(self._context.config.loss_scale * errors, "central_")

    def checkpoint_items(self) -> dict[str, Stateful]:
        return {
            "CentralQ.online": self.online,
            "CentralQ.target": self.target,
            "CentralQ.descent": self._optimizer,
        }

    def sync_targets(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    @staticmethod
    def _compute_values(network: Mlp, joint_actions: JointActions) -> Tensor:
        values: Tensor = network(joint_actions.state, joint_actions.one_hot.flatten(1))
        return values[..., 0]


def compute_target_errors(targets: Tensor, returns: Tensor, name: str) -> Metrics:
    """Return the mean absolute value, mean and standard deviation of the relative target error.

    That error is (`targets` − `returns`) / |mean `returns`|. Each metric's name starts with `name`.
    """
    errors = (targets - returns) / returns.mean().abs().clamp(min=1e-6)
    return {name: errors.abs().mean(), f"{name}_bias": errors.mean(), f"{name}_std": errors.std(correction=0)}


class TargetErrorDiagnostic(Diagnostic):
    """The difference between targets and returns on new greedy episodes, at the run's λ and at λ = 0."""

    def __init__(self, algorithm: TdAlgorithm[Any], central_q: CentralQDiagnostic | None) -> None:
        self._algorithm, self._central_q = algorithm, central_q
        self._pending = EpisodeBuffer(algorithm.context.device)

    @torch.no_grad()
    def compute_metrics(
        self, batch: Batch, target_values: TargetValues, update_context: UpdateContext
    ) -> Metrics:
        self._pending.episodes += update_context.greedy_episodes
        if len(self._pending.episodes) < _MIN_MEASURED_EPISODES:
            return {}
        greedy_batch, self._pending.episodes = Batch.from_episodes(self._pending.episodes), []
        return self._compute_errors(greedy_batch, update_context.td_lambda)

    def checkpoint_items(self) -> dict[str, Stateful]:
        return {"TargetError.unmeasured": self._pending}

    def _compute_errors(self, batch: Batch, run_lambda: float | Tensor) -> Metrics:
        algorithm, context = self._algorithm, self._algorithm.context
        utilities = algorithm.unroll(algorithm.online.agent, batch).utilities
        target_values = algorithm.compute_target_values(batch, utilities)
        returns = context.compute_returns(batch)
        bootstraps_by_name = {"tee": target_values.bootstraps}
        if self._central_q:
            bootstraps_by_name["central_tee"] = self._central_q.compute_bootstraps(
                batch, target_values.greedy_actions
            )
        metrics: Metrics = {}
        for name, bootstraps in bootstraps_by_name.items():
            for suffix, td_lambda in ("", run_lambda), ("_one_step", 0.0):
                targets = context.compute_lambda_targets(
                    batch, bootstraps, td_lambda, truncation_is_terminal=True
                )
                metrics |= compute_target_errors(targets, returns, name + suffix)
        return metrics


class EnsembleVarianceDiagnostic(Diagnostic):
    """The variance that the mean of the members' bootstrap values would have if they were independent."""

    def compute_metrics(
        self, batch: Batch, target_values: TargetValues, update_context: UpdateContext
    ) -> Metrics:
        values = target_values.member_values[..., batch.now + 1]
        variances = (values - values.mean(dim=0)).square().sum(dim=0) / (len(values) - 1)
        is_bootstrapped = (~batch.terminal).expand_as(variances)
        mean_variance = (variances * is_bootstrapped).sum() / is_bootstrapped.sum().clamp(min=1)
        return {"ensemble_variance": mean_variance / len(values)}


class UnseenPairDiagnostic(Diagnostic):
    """The fraction of bootstraps at a state-action pair that has occurred in no training episode.

    A pair is stored as a 64-bit hash: the dot product of the binned state with random multipliers, plus a
    random number for each agent's action. A joint pair has all agents' actions, and a factored pair one
    agent's action.
    """

    needs_new_episodes = True

    def __init__(self, context: AlgorithmContext) -> None:
        spec, rng = context.spec, np.random.default_rng(0)
        self._bin_width = context.config.diagnostics.unseen_bin
        self._state_multipliers = rng.integers(2**63, size=spec.state_size) | 1
        self._action_hashes = rng.integers(2**63, size=(spec.n_agents, spec.n_actions))
        self._joint_pairs, self._factored_pairs = KeySet(), KeySet()

    def compute_metrics(
        self, batch: Batch, target_values: TargetValues, update_context: UpdateContext
    ) -> Metrics:
        if update_context.new_episodes:
            taken = JointActions.from_batch(Batch.from_episodes(update_context.new_episodes))
            joint_keys, factored_keys = self._hash_pairs(taken)
            self._joint_pairs.add(joint_keys)
            self._factored_pairs.add(factored_keys)
        if not len(rows := (batch.now + 1)[~batch.terminal]):
            return {}
        greedy = JointActions(batch, target_values.greedy_actions[rows], rows)
        joint_keys, factored_keys = self._hash_pairs(greedy)
        fractions = {
            "unseen_joint_share": 1 - self._joint_pairs.contains(joint_keys).mean(),
            "unseen_factored_share": 1 - self._factored_pairs.contains(factored_keys).mean(),
        }
        return {name: batch.rewards.new_full((), fraction) for name, fraction in fractions.items()}

    def checkpoint_items(self) -> dict[str, Stateful]:
        return {"Unseen.joint": self._joint_pairs, "Unseen.factored": self._factored_pairs}

    def _hash_pairs(self, joint_actions: JointActions) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the hashes of the joint pairs [K] and of the factored pairs [K·n]."""
        state_hashes = (joint_actions.state / self._bin_width).long().cpu().numpy() @ self._state_multipliers
        agent_indices = np.arange(len(self._action_hashes))
        action_hashes = self._action_hashes[agent_indices, joint_actions.actions.cpu().numpy()]
        return state_hashes + action_hashes.sum(axis=1), (state_hashes[:, None] + action_hashes).ravel()


class QplexWeightDiagnostic(Diagnostic):
    """Statistics of QPLEX's advantage weights at the joint actions taken."""

    def __init__(self, mixers: list[QplexMixer]) -> None:
        self._mixers = mixers

    @torch.no_grad()
    def compute_metrics(
        self, batch: Batch, target_values: TargetValues, update_context: UpdateContext
    ) -> Metrics:
        taken = JointActions.from_batch(batch)
        weights = torch.stack(
            [mixer.compute_weights(taken.state, taken.one_hot.flatten(1)) for mixer in self._mixers]
        )
        return {
            "qplex_weight_mean": weights.mean(),
            "qplex_weight_std": weights.std(correction=0),
            "qplex_weight_max": weights.max(),
        }


def build_diagnostics(algorithm: Algorithm[Any], notify: Callable[[str], None]) -> list[Diagnostic]:
    """Return the enabled diagnostics.

    One that does not apply to `algorithm` is skipped with a notice, so that a sweep can span algorithms.
    """
    context, config = algorithm.context, algorithm.config.diagnostics
    if not isinstance(algorithm, TdAlgorithm):
        if config != type(config)():
            notify("learner.diagnostics is skipped: this algorithm has no target networks.")
        return []
    central_q = CentralQDiagnostic(context) if config.central_q else None
    diagnostics: list[Diagnostic] = [central_q] if central_q else []
    if config.target_error:
        diagnostics.append(TargetErrorDiagnostic(algorithm, central_q))
    if config.unseen:
        diagnostics.append(UnseenPairDiagnostic(context))
    if config.variance:
        if algorithm.target_member_count > 1:
            diagnostics.append(EnsembleVarianceDiagnostic())
        else:
            notify("learner.diagnostics.variance is skipped: this run bootstraps from a single value.")
    if config.qplex_weights:
        if mixers := [module for module in algorithm.online.modules() if isinstance(module, QplexMixer)]:
            diagnostics.append(QplexWeightDiagnostic(mixers))
        else:
            notify("learner.diagnostics.qplex_weights is skipped: this run has no QPLEX mixer.")
    return diagnostics
