"""Validation of custom components on a few random episodes, before a run starts."""

from dataclasses import replace

import numpy as np

from qfleet.core.specs import EnvSpec
from qfleet.formats.synthetic import make_random_episode
from qfleet.formats.weights import deserialize_arrays, serialize_arrays
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.components import wrap_user_errors
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.learner import Learner
from qfleet.learner.registry import AlgorithmSpec

_EPISODE_LENGTHS = 7, 13, 3
_UPDATE_COUNT = 2
"""An autograd graph that a component keeps by mistake raises an error only in the second update."""


def validate_components(spec: EnvSpec, algorithm: AlgorithmSpec, config: LearnerConfig) -> Learner:
    """Run updates and a checkpoint round trip on the CPU. Return the learner, or raise ConfigError."""
    rng, cpu_config = np.random.default_rng(0), config.model_copy(update={"device": "cpu"})
    episodes = [
        make_random_episode(spec, min(length, spec.episode_limit), rng) for length in _EPISODE_LENGTHS
    ]
    # Features in (0, 1) are valid for a component that takes their logarithm, or uses one as an index.
    episodes = [
        replace(episode, obs=episode.obs % 0.9 + 0.05, state=episode.state % 0.9 + 0.05)
        for episode in episodes
    ]
    with wrap_user_errors(config):
        kernels = get_reference_kernels(bfloat16=False)
        learner = Learner(spec, algorithm, cpu_config, seed=0, notify=lambda message: None, kernels=kernels)
        for _ in range(_UPDATE_COUNT):
            device_episodes = [DeviceEpisode.from_episode(episode, learner.device) for episode in episodes]
            learner.update(Batch.from_episodes(device_episodes), td_lambda=0.5)
            learner.sync_targets()
        learner.set_state(deserialize_arrays(serialize_arrays(learner.get_state())), _UPDATE_COUNT)
    return learner


def find_trainable_target_parameters(learner: Learner) -> list[str]:
    """Return the parameters of `learner.target` that require a gradient. They never receive one."""
    return [name for name, parameter in learner.online.returns.named_parameters() if parameter.requires_grad]
