"""Environment construction and rollouts, for the functions that tests call in a subprocess."""

import numpy as np

from qfleet.envs.registry import resolve_env


def make_env(name, **args):
    """Return the subprocess environment `name`, constructed in the calling process."""
    env_config = resolve_env(name, args)
    return env_config.family.make_env(env_config.scenario, env_config.args)


def select_last_available(available):
    """Return each agent's last available action: an attack if possible, and otherwise a move."""
    available = np.asarray(available)
    return available.shape[-1] - 1 - np.argmax(available[..., ::-1], axis=-1)


def run_episode(env, seed):
    """Return the steps of one episode, starting with the result of the reset."""
    steps = [env.reset(seed)]
    while not (steps[-1].terminated or steps[-1].truncated):
        steps.append(env.step(select_last_available(steps[-1].available)))
    return steps


def run_episodes(name, seeds, args=()):
    """Return the steps of one episode for each of `seeds`, all from one environment."""
    env = make_env(name, **dict(args))
    return [run_episode(env, seed) for seed in seeds]
