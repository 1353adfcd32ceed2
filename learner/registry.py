"""The algorithms that `algo` selects, with the defaults, validation and resource estimates of each.

This module imports no torch, so that configs, plans and reports can use it without torch's import time.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from qfleet.core.specs import EnvSpec
    from qfleet.learner.config import LearnerConfig

MixerName = Literal["qmix", "vdn", "qplex", "qplex_star"]
ActionSelectorName = Literal["epsilon_greedy", "softmax"]

_MIN_LARGE_TASK_STEPS = 1_000_000
"""Tasks with fewer default `steps` keep their preset's `episodes_per_update`, so that they train quickly."""


def get_classic_overrides(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the original PyMARL code, which replace `defaults` under `preset=classic`."""
    return {
        "learner.episodes_per_update": 1,
        "learner.batch_size": 32,
        "learner.sync_episodes": 200,
        "learner.td_lambda": 0.0,
        "learner.gamma": 0.99,
        "learner.optimiser": "rmsprop",
        "learner.optimiser_eps": 1e-5,
        "learner.lr": 5e-4,
        "learner.loss_scale": 1.0,
        "replay.capacity": 5000,
        "actors.epsilon_steps": min(defaults["actors.epsilon_steps"], 50_000),
    }


@dataclass(frozen=True)
class AlgorithmSpec:
    """The description of an algorithm. A subclass overrides what differs for its family of algorithms."""

    summary: str
    """The line that `qfleet list` shows."""
    class_path: str
    """`MODULE:CLASS` of the `Algorithm` subclass. Only the learner imports it."""
    mixer: MixerName | None = "qmix"
    """The default of `learner.mixer`, or None if the algorithm has no mixer."""
    is_annealed: bool = False
    """Whether λ decays from 1 toward `learner.td_lambda`."""
    is_ensembled: bool = False
    """Whether `learner.ensemble` defaults to more than one member."""

    action_selector: ClassVar[ActionSelectorName] = "epsilon_greedy"
    """How actors select actions in training episodes. "softmax" samples from the agent's logits."""
    has_agent_ensemble: ClassVar[bool] = True
    """Whether `learner.ensemble` counts agent networks. Otherwise it counts critics, with one agent."""
    presets: ClassVar[tuple[str, ...]] = ("paper", "classic")
    """The supported values of `preset`."""

    def validate_config(self, algo: str, config: LearnerConfig) -> None:
        """Raise ValueError for a setting of `config` that the algorithm named `algo` would ignore."""
        if config.mixer and self.mixer is None:
            raise ValueError(f"algo={algo} has no mixer, so learner.mixer={config.mixer} cannot be set.")
        if config.mixer in ("qplex", "qplex_star"):
            raise ValueError(f"For algo={algo}, learner.mixer must be qmix or vdn, not {config.mixer}.")
        for key in "mixers", "bootstrap", "mixer_dropout":
            if (value := getattr(config, key)) != type(config).model_fields[key].default:
                raise ValueError(
                    f"learner.{key}={value} is an ablation of QMIX, VDN and QPLEX, not of {algo}."
                )

    def get_preset_overrides(self, env_name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keys in which the algorithm's paper or reference code differs from `defaults`.

        `defaults` are the flat default settings of the environment `env_name`.
        """
        return {}

    def get_default_env_args(self, env_family_name: str) -> dict[str, Any]:
        """Return the `env_args` that the algorithm's reference code uses on this environment family."""
        return {}

    def trains_on_greedy_episodes(self, config: LearnerConfig) -> bool:
        """Return whether updates need episodes that were run without exploration."""
        return False

    def count_activations(self, env_spec: EnvSpec, config: LearnerConfig) -> int:
        """Return the number of floats that an update keeps for each agent and row of its batch."""
        return config.ensemble * _count_member_activations(env_spec, config)

    def count_extra_batch_episodes(self, config: LearnerConfig) -> int:
        """Return the number of episodes that an update trains on in addition to `learner.batch_size`."""
        return 0

    def count_retained_episodes(self, config: LearnerConfig) -> int:
        """Return the maximum number of episodes that the algorithm stores between updates."""
        return 0

    def count_forward_flops(self, env_spec: EnvSpec, config: LearnerConfig) -> int:
        """Return the FLOPs of one forward pass of all members over one environment step."""
        input_size = env_spec.obs_size + 2 * env_spec.n_actions + env_spec.n_agents
        return 2 * config.ensemble * env_spec.n_agents * config.hidden * (input_size + 6 * config.hidden)


def _count_member_activations(env_spec: EnvSpec, config: LearnerConfig) -> int:
    """Return the number of floats that one agent network keeps for each agent and row."""
    count = 7 * config.hidden + 4 * env_spec.n_actions
    if config.agent == "entity" and env_spec.entities:
        enemies = env_spec.entities.enemies
        product_count = (enemies.size + 3) ** 2 // 2
        # The feature products of each enemy are kept once for all members.
        count += 3 * product_count + 3 * product_count * enemies.count // config.ensemble
    return count


class _ValueDecompositionSpec(AlgorithmSpec):
    def validate_config(self, algo: str, config: LearnerConfig) -> None:
        """Accept every mixer and every ablation."""


class _WeightedQmixSpec(AlgorithmSpec):
    def get_preset_overrides(self, env_name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {"learner.loss_scale": 1.0}

    def count_activations(self, env_spec: EnvSpec, config: LearnerConfig) -> int:
        return (config.ensemble + 1) * _count_member_activations(env_spec, config)


class _QtranSpec(AlgorithmSpec):
    def get_preset_overrides(self, env_name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        overrides = {"learner.loss_scale": 1.0, "learner.td_lambda": 0.0}
        if env_name == "skirmish/quickstart":  # It does not converge with fewer updates.
            overrides["learner.episodes_per_update"] = 2
        return overrides

    def count_activations(self, env_spec: EnvSpec, config: LearnerConfig) -> int:
        encoder_count = config.ensemble * 10 * (config.hidden + env_spec.n_actions)
        return super().count_activations(env_spec, config) + encoder_count


class _GvrSpec(AlgorithmSpec):
    def get_preset_overrides(self, env_name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        epsilon_steps = min(defaults["actors.epsilon_steps"], 50_000)
        return {
            "learner.td_lambda": 0.0,
            "actors.epsilon_steps": 1_000_000 if env_name == "smac/6h_vs_8z" else epsilon_steps,
        }

    def trains_on_greedy_episodes(self, config: LearnerConfig) -> bool:
        return config.gvr.shaping or config.gvr.replay

    def count_extra_batch_episodes(self, config: LearnerConfig) -> int:
        return config.gvr.replay_batch

    def count_retained_episodes(self, config: LearnerConfig) -> int:
        return config.gvr.greedy_capacity + config.gvr.replay_capacity


class _IqlSpec(AlgorithmSpec):
    def get_preset_overrides(self, env_name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return get_classic_overrides(defaults) if defaults["steps"] >= _MIN_LARGE_TASK_STEPS else {}


class _ActorCriticSpec(AlgorithmSpec):
    action_selector = "softmax"
    has_agent_ensemble = False
    presets = ("paper",)

    def get_preset_overrides(self, env_name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        is_large_task = defaults["steps"] >= _MIN_LARGE_TASK_STEPS
        episodes_per_update = 1 if is_large_task else defaults["learner.episodes_per_update"]
        return {
            "steps": min(defaults["steps"], 2_000_000),
            "learner.episodes_per_update": episodes_per_update,
            "learner.sync_updates": 200 // episodes_per_update,
            "learner.td_lambda": 0.4 if self.is_annealed else 0.8,
            "learner.ensemble": 8 if self.is_ensembled else 1,
            "learner.batch_size": 32,
            "learner.lr": 5e-4,
            "learner.optimiser_eps": 1e-7,
            "learner.loss_scale": 1.0,
            "replay.capacity": 5000,
            "actors.epsilon_start": 0.5,
            "actors.epsilon_steps": min(defaults["actors.epsilon_steps"], 50_000),
        }

    def get_default_env_args(self, env_family_name: str) -> dict[str, Any]:
        return {"state_last_action": False} if env_family_name in ("smac", "smacv2") else {}


class _FacmacSpec(_ActorCriticSpec):
    def count_activations(self, env_spec: EnvSpec, config: LearnerConfig) -> int:
        return _count_member_activations(env_spec, config) + 4 * (env_spec.obs_size + env_spec.n_actions)


class _MaddpgSpec(_ActorCriticSpec):
    def count_activations(self, env_spec: EnvSpec, config: LearnerConfig) -> int:
        critic_count = env_spec.state_size + 3 * env_spec.n_agents * env_spec.n_actions
        return _count_member_activations(env_spec, config) + critic_count


def _make_ae_variant(name: str, algorithm: AlgorithmSpec) -> AlgorithmSpec:
    """Return `algorithm` with annealed λ and an ensemble. Its summary starts with `name`."""
    summary = f"{name} with annealed λ and an ensemble"
    return replace(algorithm, summary=summary, is_annealed=True, is_ensembled=True)


_PACKAGE = "qfleet.learner.algorithms"
_QMIX = _ValueDecompositionSpec(
    "QMIX with Q(λ) targets, as in pymarl2", f"{_PACKAGE}.value_decomposition:ValueDecomposition"
)
_VDN = replace(_QMIX, summary="VDN with Q(λ) targets", mixer="vdn")
_QPLEX_STAR = replace(
    _QMIX, summary="QPLEX with its advantage weights bounded by a sigmoid", mixer="qplex_star"
)
_FACMAC = _FacmacSpec("Policy gradient through a factored critic", f"{_PACKAGE}.actor_critic:Facmac")
_MADDPG = _MaddpgSpec(
    "Policy gradient through one critic of the joint action", f"{_PACKAGE}.actor_critic:Maddpg", mixer=None
)

ALGORITHMS: dict[str, AlgorithmSpec] = {
    "aeqmix": _make_ae_variant("QMIX", _QMIX),
    "aqmix": replace(_QMIX, summary="QMIX with annealed λ", is_annealed=True),
    "eqmix": replace(_QMIX, summary="QMIX with an ensemble", is_ensembled=True),
    "qmix": _QMIX,
    "aevdn": _make_ae_variant("VDN", _VDN),
    "vdn": _VDN,
    "qplex": replace(_QMIX, summary="A dueling mixer that can represent any joint value", mixer="qplex"),
    "qplex_star": _QPLEX_STAR,
    "aeqplex_star": _make_ae_variant("QPLEX*", _QPLEX_STAR),
    "ow_qmix": _WeightedQmixSpec(
        "Weighted QMIX, with full weight on underestimated actions",
        f"{_PACKAGE}.weighted_qmix:OptimisticallyWeightedQmix",
    ),
    "cw_qmix": _WeightedQmixSpec(
        "Weighted QMIX, with full weight on the best actions of a central critic",
        f"{_PACKAGE}.weighted_qmix:CentrallyWeightedQmix",
    ),
    "qtran": _QtranSpec(
        "A sum of utilities, constrained by an unrestricted joint value",
        f"{_PACKAGE}.qtran:Qtran",
        mixer=None,
    ),
    "iql": _IqlSpec("Independent Q-learning on the team reward", f"{_PACKAGE}.iql:Iql", mixer=None),
    "facmac": _FACMAC,
    "aefacmac": _make_ae_variant("FACMAC", _FACMAC),
    "maddpg": _MADDPG,
    "aemaddpg": _make_ae_variant("MADDPG", _MADDPG),
    "gvr": _GvrSpec(
        "QMIX with inferior target shaping and superior experience replay", f"{_PACKAGE}.gvr:Gvr"
    ),
}
