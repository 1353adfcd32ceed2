"""The adapters for environments that implement qfleet's interface, PyMARL's or EPyMARL's."""

import contextlib
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.envs.adapters.common import close_env, get_win_flag, seed_globals
from qfleet.envs.adapters.loading import get_parameters
from qfleet.envs.adapters.options import AdapterOptions
from qfleet.envs.adapters.pymarl import read_spec, read_step
from qfleet.envs.adapters.rendering import render_scene
from qfleet.envs.adapters.seeding import Adapter
from qfleet.envs.interface import Step, parse_flag
from qfleet.envs.scenes import Scene


def adapt_env(env: Any, options: AdapterOptions) -> Adapter:
    """Detect the interface of `env`, and return its adapter. Raises ConfigError if there is none."""
    if hasattr(env, "get_env_info"):
        return _PymarlAdapter(env, read_spec(env), options)
    # The class is checked first, so that an AttributeError inside a property propagates with its traceback.
    if (hasattr(type(env), "spec") or hasattr(env, "spec")) and isinstance(spec := env.spec, EnvSpec):
        return _NativeAdapter(env, spec, options)
    raise ConfigError(
        f"{type(env).__name__} has neither a `spec` that is a qfleet.EnvSpec nor PyMARL's `get_env_info`. "
        "For a PettingZoo or RLlib environment, use env=pettingzoo/MODULE or env=rllib/MODULE:CLASS."
    )


class _NativeAdapter:
    """Adds global seeding, the time limit and rendering to an environment with qfleet's interface."""

    reset_takes_seed = is_seeded_by_reset = True

    def __init__(self, env: Any, spec: EnvSpec, options: AdapterOptions) -> None:
        self._env = env
        self._options = options
        self.spec = replace(spec, episode_limit=options.episode_limit or spec.episode_limit)
        self._step_count = 0

    def reset(self, seed: int) -> Step:
        seed_globals(seed)
        self._step_count = 0
        step: Step = self._env.reset(seed)
        return step

    def step(self, actions: NDArray[np.int64]) -> Step:
        step: Step = self._env.step(actions)
        if not isinstance(step, Step):  # `StepEncoder` reports the invalid type.
            return step
        return self._apply_time_limit(step, self._options.bootstrap_on_truncation)

    def _apply_time_limit(self, step: Step, should_bootstrap: bool) -> Step:
        """Count `step`, and truncate at the limit. A truncation is terminal unless `should_bootstrap`."""
        self._step_count += 1
        terminated = parse_flag(step.terminated, "Step.terminated")
        truncated = parse_flag(step.truncated, "Step.truncated")
        if not terminated and (truncated or self._step_count >= self.spec.episode_limit):
            return replace(step, terminated=not should_bootstrap, truncated=True)
        return step

    def get_scene(self) -> Scene:
        return render_scene(self._env)

    def close(self) -> None:
        close_env(self._env)


class _PymarlAdapter(_NativeAdapter):
    """Adapts a `MultiAgentEnv` whose `step` returns PyMARL's three values or EPyMARL's five."""

    def __init__(self, env: Any, spec: EnvSpec, options: AdapterOptions) -> None:
        super().__init__(env, spec, options)
        self._has_seed_parameter = "seed" in inspect.signature(env.reset).parameters
        # In PyMARL itself, `seed` is a getter without parameters, or an integer attribute.
        seed_method = getattr(env, "seed", None)
        self._has_seed_method = callable(seed_method) and bool(get_parameters(seed_method))
        self.reset_takes_seed = self._has_seed_parameter or self._has_seed_method
        self.is_seeded_by_reset = False

    def reset(self, seed: int) -> Step:
        seed_globals(seed)
        self._step_count = 0
        if self._has_seed_parameter:
            self._env.reset(seed=seed)
        else:
            if self._has_seed_method:
                with contextlib.suppress(NotImplementedError):
                    self._env.seed(seed)
            self._env.reset()
        return read_step(self._env)

    def step(self, actions: NDArray[np.int64]) -> Step:
        match self._env.step(actions):
            case (reward, done, info):
                truncated = False
            case (_, reward, done, truncated, info):
                pass
            case result:
                raise TypeError(
                    "Expected step to return (reward, done, info) or "
                    f"(obs, reward, terminated, truncated, info), found {result!r}."
                )
        done = _parse_team_flag(done, "The terminated flag of step()")
        requests_bootstrap = parse_flag(info.get("episode_limit"), "info['episode_limit']")
        is_at_limit = done and requests_bootstrap
        step = read_step(
            self._env,
            self._options.aggregate_rewards(reward),
            terminated=done and not is_at_limit,
            truncated=_parse_team_flag(truncated, "The truncated flag of step()") or is_at_limit,
            won=get_win_flag([info]),
        )
        return self._apply_time_limit(step, requests_bootstrap or self._options.bootstrap_on_truncation)


def _parse_team_flag(value: Any, field_name: str) -> bool:
    """Return whether `value`, which is one flag or a sequence with one for each agent, is set for all."""
    if isinstance(value, list | tuple) or np.ndim(value):
        return all(_parse_team_flag(item, field_name) for item in value)
    return parse_flag(value, field_name)
