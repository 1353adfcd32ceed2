"""`qfleet doctor`: checks the installation and, with random episodes, one environment."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from qfleet.actors.action_selectors import Exploration
from qfleet.actors.random_policy import RandomPolicy
from qfleet.actors.rollout import EpisodeRequest, RolloutWorker
from qfleet.cluster.actor_builder import make_env_pool
from qfleet.cluster.memory_budget import allocate_memory, estimate_memory
from qfleet.cluster.plan import load_env_spec, uses_gpu
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError, RunError
from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.base import SimulatorError
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.envs.registry import CUSTOM_FAMILIES, FAMILIES, get_family
from qfleet.formats.episode import Episode, validate_episode
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.learner.device import resolve_device
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.system.dependencies import CheckResult
from qfleet.system.resources import get_available_memory

_ROLLOUT_DURATION_S = 2.0
_SLOW_RESET_S = 0.05


def run_checks(config: RunConfig | None) -> Iterator[CheckResult]:
    """Yield the checks of the GPU, Redis and the environment of `config`.

    If `config` is None, every simulator's installation is checked. A missing simulator is then only a
    warning, because no user needs all of them.
    """
    yield _check_gpu(config.learner.device if config else "auto")
    yield _check_redis()
    if config is None:
        results = (result for name in FAMILIES for result in get_family(name).check_installation(None))
        for result in dict.fromkeys(results):
            yield result if result.status == "ok" else replace(result, status="warning")
        return
    installation_results = config.env_config.check_installation()
    yield from installation_results
    if all(result.status != "failed" for result in installation_results):
        try:
            yield from _check_environment(config)
        except (ConfigError, RunError) as error:
            yield CheckResult(config.env, "failed", str(error))


def run_random_episode(pool: SyncEnvPool, spec: EnvSpec, seed: int) -> Episode:
    """Run one episode of random actions in the first environment of `pool`.

    `seed` determines both the reset and the actions. Any environment failure raises SimulatorError.
    """
    worker: RolloutWorker[None] = RolloutWorker(EpisodeSchema(spec), pool)
    request = EpisodeRequest(RandomPolicy(), seed, Exploration(np.random.default_rng(seed)), tag=None)
    worker.start_episodes(iter([request]))
    while True:
        finished_episodes, failures = worker.step(timeout_s=0)
        if failures:
            raise SimulatorError(failures[0].cause)
        for finished in finished_episodes:
            return worker.get_episode(finished, EpisodeMetadata(stats=finished.stats))


def _check_gpu(requested_device: str) -> CheckResult:
    notices: list[str] = []
    try:
        if resolve_device(requested_device, notices.append) == "cuda":
            return CheckResult("GPU", "ok", torch.cuda.get_device_name())
    except ConfigError as error:
        return CheckResult("GPU", "failed", str(error))
    if notices:
        return CheckResult("GPU", "warning", notices[0])
    return CheckResult("GPU", "ok", "none, so the learner uses the CPU")


def _check_redis() -> CheckResult:
    if path := shutil.which("redis-server"):
        return CheckResult("Redis", "ok", path)
    return CheckResult(
        "Redis",
        "warning",
        "Without redis-server, runs use a slower embedded store. Run: sudo apt-get install redis-server",
    )


def _check_environment(config: RunConfig) -> Iterator[CheckResult]:
    spec = load_env_spec(config)
    yield CheckResult(
        "sizes",
        "ok",
        f"n_agents={spec.n_agents}, n_actions={spec.n_actions}, obs_size={spec.obs_size}, "
        f"state_size={spec.state_size}, episode_limit={spec.episode_limit}",
    )
    with closing(SyncEnvPool(make_env_pool(config, spec, size=1))) as pool:
        first_episode = run_random_episode(pool, spec, seed=0)
        lengths, returns, start_s = list[int](), list[float](), time.monotonic()
        while not lengths or time.monotonic() - start_s < _ROLLOUT_DURATION_S:
            validate_episode(episode := run_random_episode(pool, spec, seed=len(lengths) + 1))
            lengths.append(len(episode.rewards))
            returns.append(episode.metadata.stats.total_reward)
        steps_per_s = sum(lengths) / (time.monotonic() - start_s)
        repeated_episode = run_random_episode(pool, spec, seed=0)
        reset_s = _measure_reset_s(pool)
    yield CheckResult(
        "rollout",
        "ok",
        f"shapes, masks and values are valid in {len(lengths)} random episodes "
        f"(mean length {np.mean(lengths):.1f}, mean return {np.mean(returns):.4g})",
    )
    yield _check_seeding(first_episode, repeated_episode)
    yield CheckResult("speed", "ok", f"{steps_per_s:,.0f} steps/s in one environment")
    if _may_construct_env_per_episode(config) and reset_s > max(
        _SLOW_RESET_S, np.mean(lengths) / steps_per_s / 2
    ):
        yield CheckResult(
            "reset",
            "warning",
            f"A reset takes {reset_s:.2g} s, most of an episode. An environment that is seeded only by its "
            "constructor is constructed for each episode, unless env_args.constructor_seed=instance.",
        )
    yield _check_memory(config, spec)


def _may_construct_env_per_episode(config: RunConfig) -> bool:
    env_config = config.env_config
    is_custom = env_config.family_name in CUSTOM_FAMILIES
    return is_custom and env_config.args["constructor_seed"] in ("auto", "episode")


def _measure_reset_s(pool: SyncEnvPool) -> float:
    """Return the duration of one reset in seconds."""
    start_s = time.monotonic()
    pool.reset(np.array([0]), np.array([1]))
    pool.poll(timeout_s=0)
    return time.monotonic() - start_s


def _check_seeding(first: Episode, second: Episode) -> CheckResult:
    """Check that `first` and `second`, two episodes with the same seed, are identical."""
    hint = "Sample every random value from a generator that `reset` seeds."
    if not (np.array_equal(first.obs[0], second.obs[0]) and np.array_equal(first.state[0], second.state[0])):
        return CheckResult("seeding", "failed", f"The same seed gave two different initial states. {hint}")
    if not all(
        np.array_equal(getattr(first, name), getattr(second, name)) for name in ("obs", "state", "rewards")
    ):
        return CheckResult(
            "seeding", "warning", f"The seed determines the initial state, but not the transitions. {hint}"
        )
    return CheckResult("seeding", "ok", "the same seed repeats an episode")


def _check_memory(config: RunConfig, spec: EnvSpec) -> CheckResult:
    try:
        allocate_memory(config, spec, get_available_memory(), uses_gpu(config))
    except ConfigError as error:
        return CheckResult("memory", "failed", str(error))
    return CheckResult("memory", "ok", f"a run needs about {estimate_memory(config, spec)}")
