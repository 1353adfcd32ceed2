"""Construction of the agent network that `learner.agent` names."""

from functools import partial

import torch

from qfleet.core.specs import EnvSpec
from qfleet.learner.components import build_component
from qfleet.learner.config import LearnerConfig
from qfleet.learner.networks.agent import AgentNetwork, GruAgent
from qfleet.learner.networks.custom_agent import CustomAgentEnsemble
from qfleet.learner.networks.entity_agent import EntityAgent
from qfleet.learner.registry import AlgorithmSpec

_BUILT_IN_AGENTS = {"gru": GruAgent, "entity": EntityAgent}
_INITIAL_ACTION_BIAS = 1.0
"""Added to the output bias of `learner.start_action`. It is several times the range of initial utilities."""


def make_agent(
    spec: EnvSpec, algorithm_spec: AlgorithmSpec, config: LearnerConfig, ensemble_size: int | None = None
) -> AgentNetwork:
    """Build `learner.agent` with `ensemble_size` members, by default as many as the algorithm's policy has.

    A module that is not an `AgentNetwork` represents one member, and is built once for each.
    """
    ensemble_size = ensemble_size or (config.ensemble if algorithm_spec.has_agent_ensemble else 1)
    build_agent = partial(
        build_component, "agent", config.agent, _BUILT_IN_AGENTS, spec, config, ensemble_size
    )
    if not isinstance(agent := build_agent(), AgentNetwork):
        return CustomAgentEnsemble(spec, [agent, *(build_agent() for _ in range(ensemble_size - 1))])
    if config.start_action is not None:
        with torch.no_grad():
            agent.get_parameter("output.bias")[..., config.start_action] += _INITIAL_ACTION_BIAS
    return agent
