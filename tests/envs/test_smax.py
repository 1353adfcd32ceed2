"""The SMAX adapter, compared with JaxMARL's unwrapped environment."""

import os
import subprocess
import sys

import numpy as np
import pytest

from qfleet.core.errors import ConfigError
from qfleet.envs.registry import get_family, resolve_env
from tests.support.requirements import require_module
from tests.support.scripted_policies import assert_envs_are_independent, make_priority_policy, run_episodes

require_module("jaxmarl", "make smax")

from qfleet.envs.smax.jax_setup import HeuristicEnemySMAX, jax, map_name_to_scenario  # noqa: E402

NORTH, WEST, STOP = 0, 3, 4
ATTACK_POLICY = make_priority_policy([0, 1, 0, 0, 0, 4, 3, 2])


@pytest.fixture(scope="module")
def env():
    return get_family("smax").make_env("3m", {}, 16)


def test_specs_match_jaxmarl():
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

    assert set(get_family("smax").scenarios) == set(MAP_NAME_TO_SCENARIO)
    for name, scenario in MAP_NAME_TO_SCENARIO.items():
        reference_env, spec = HeuristicEnemySMAX(scenario=scenario), get_family("smax").get_spec(name, {})
        assert (spec.n_agents, spec.n_actions) == (
            reference_env.num_agents,
            reference_env.action_spaces["ally_0"].n,
        )
        assert (spec.obs_size, spec.state_size) == (reference_env.obs_size, reference_env.state_size)


def test_family_resolves_args_and_versions():
    assert resolve_env("smax/2S3Z", {}).args == {"reward_scale": 10}
    with pytest.raises(ConfigError, match=r"env_args\.reward_scale"):
        resolve_env("smax/2s3z", {"reward_scale": 0})
    assert set(get_family("smax").get_versions()) == {"jaxmarl", "jax"}


def test_episode_matches_jaxmarl(env):
    reference_env, env_indices = HeuristicEnemySMAX(scenario=map_name_to_scenario("3m")), np.array([5])
    key, reset_key = jax.random.split(jax.random.PRNGKey(11))
    obs, state = reference_env.reset(reset_key)
    env.reset(env_indices, np.array([11]))
    while not env.step_batch.terminated[5]:
        actions = ATTACK_POLICY(env)[env_indices]
        env.step(env_indices, actions)
        key, step_key = jax.random.split(key)
        actions_by_agent = dict(zip(reference_env.agents, actions[0], strict=True))
        obs, state, rewards, dones, _ = reference_env.step_env(step_key, state, actions_by_agent)
        masks = reference_env.get_avail_actions(state)
        np.testing.assert_allclose(
            env.step_batch.obs[5], [obs[agent] for agent in reference_env.agents], atol=1e-4
        )
        np.testing.assert_allclose(env.step_batch.state[5], obs["world_state"], atol=1e-4)
        np.testing.assert_array_equal(
            env.step_batch.available[5], [masks[agent] for agent in reference_env.agents]
        )
        assert env.step_batch.reward[5] == pytest.approx(10 * float(rewards["ally_0"]))
        assert env.step_batch.terminated[5] == dones["__all__"]


def test_episode_depends_only_on_seed(env):
    assert_envs_are_independent(env)


def test_win_flag_matches_win_bonus(env):
    results = run_episodes(env, ATTACK_POLICY)
    assert set(results.won) == {0, 1}
    assert (results.won == (results.returns > 15)).all()
    assert not env.step_batch.truncated.any()


def test_time_limit_sets_terminated_and_truncated(env):
    """The allies wait in a corner, out of sight of the enemies' path."""

    def move_to_corner(env):
        x, y = env.step_batch.state[:, 1:30:10], env.step_batch.state[:, 2:30:10]
        is_alive = env.step_batch.available[..., 0]
        return np.where(is_alive & (y < 28), NORTH, np.where(is_alive & (x > 4), WEST, STOP))

    results = run_episodes(env, move_to_corner)
    is_truncated = env.step_batch.truncated
    assert is_truncated.any() and env.step_batch.terminated.all() and not results.won[is_truncated].any()
    assert (results.lengths[is_truncated] == get_family("smax").get_spec("3m", {}).episode_limit).all()


def test_jax_import_is_silent_and_preserves_streams_and_platform():
    code = """
import io, os, sys
sys.stdout, sys.stderr = streams = io.StringIO(), io.StringIO()
import qfleet.envs.smax.jax_setup
assert (sys.stdout, sys.stderr) == streams and not sys.stdout.getvalue()
assert os.environ["JAX_PLATFORMS"] == ""
"""
    variables = os.environ | {"JAX_PLATFORMS": ""}
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
