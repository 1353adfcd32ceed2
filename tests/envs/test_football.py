"""The Google Research Football adapter, compared with gfootball's wrappers."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from qfleet.core.errors import ConfigError
from qfleet.envs.registry import get_family, resolve_env
from tests.support.requirements import require_module

IDLE, RIGHT, SHOT = 0, 5, 12
THREE_VS_ONE = "academy_3_vs_1_with_keeper"


@pytest.fixture
def football_engine():
    require_module("gfootball", "make grf")


def make_env(scenario, **args):
    env_config = resolve_env(f"grf/{scenario}", args)
    return closing(env_config.family.make_env(env_config.scenario, env_config.args))


def run_episode(env, seed, policy):
    """Return the steps of one episode. `policy` maps the step number to the actions."""
    steps = [env.reset(seed)]
    while not steps[-1].terminated:
        steps.append(env.step(np.broadcast_to(policy(len(steps)), env.spec.n_agents)))
    return steps


def make_random_policy(n_agents):
    return lambda step_number: np.random.default_rng(step_number).integers(19, size=n_agents)


def run_and_shoot(step_number):
    return RIGHT if step_number < 8 else SHOT


def test_missing_engine_resolves_names_and_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gfootball", None)
    assert resolve_env("grf/Academy_Corner", {}).args == {
        "agents": 10,
        "episode_limit": 150,
        "checkpoints": True,
    }
    assert resolve_env("grf/5_vs_5", {}).scenario == "5_vs_5"
    [check] = get_family("grf").check_installation("5_vs_5")
    assert check.status == "failed" and "make grf" in check.detail


def test_check_reports_engine_import_error(monkeypatch, tmp_path):
    (tmp_path / "gfootball").mkdir()
    (tmp_path / "gfootball/__init__.py").write_text("raise ImportError('libboost_python is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    check = get_family("grf").check_installation(None)[-1]
    assert check.status == "failed" and "libboost_python" in check.detail and "make grf" in check.detail


def test_family_rejects_unknown_scenario_and_agent_count(football_engine):
    assert {check.status for check in get_family("grf").check_installation(THREE_VS_ONE)} == {"ok"}
    with pytest.raises(ConfigError, match="Did you mean 'academy_empty_goal'"):
        resolve_env("grf/academy_emty_goal", {})
    with pytest.raises(ConfigError, match="supports 1 to 4, got 5"):
        make_env(THREE_VS_ONE, agents=5)


@pytest.mark.parametrize(
    ("scenario", "n_agents"),
    [*zip(get_family("grf").scenarios, (3, 2, 4, 4, 10), strict=True), ("5_vs_5", 4), ("1_vs_1_easy", 1)],
)
def test_scenario_runs_to_terminal_time_limit(football_engine, scenario, n_agents):
    with make_env(scenario, episode_limit=3) as env:
        steps = run_episode(env, 0, lambda step_number: IDLE)
    assert [(step.terminated, step.truncated) for step in steps] == [(False, False)] * 3 + [(True, True)]
    assert steps[-1].obs.shape == (n_agents, env.spec.obs_size) == (env.spec.n_agents, 115)
    assert steps[-1].state.shape == (env.spec.state_size,)
    assert steps[-1].available.shape == (n_agents, 19) and steps[-1].won is False


@pytest.mark.parametrize("scenario", [THREE_VS_ONE, "academy_corner", "5_vs_5"])
def test_episode_depends_only_on_seed(football_engine, scenario):
    with make_env(scenario, episode_limit=40) as env:
        policy = make_random_policy(env.spec.n_agents)
        first, other, repeated = (
            [step.obs.tolist() for step in run_episode(env, seed, policy)] for seed in (1, 2, 1)
        )
    assert first == repeated != other


@pytest.mark.parametrize(("checkpoints", "goal_return"), [(True, 2), (False, 1)])
def test_goal_wins_and_earns_remaining_checkpoint_rewards(football_engine, checkpoints, goal_return):
    with make_env("academy_empty_goal_close", checkpoints=checkpoints) as env:
        for seed in range(2):
            steps = run_episode(env, seed, run_and_shoot)
            assert steps[-1].won and not steps[-1].truncated
            assert sum(step.reward for step in steps) == pytest.approx(goal_return)


def test_observations_and_rewards_match_gfootball_wrappers(football_engine, monkeypatch):
    policy = make_random_policy(3)
    with make_env(THREE_VS_ONE) as env:
        steps = run_episode(env, 5, policy)

    import gym
    from gfootball.env import create_environment

    # The wrappers need the API of gym before 0.26, so restore it.
    def step_observation_wrapper(self, action):
        obs, *rest = self.env.step(action)
        return self.observation(obs), *rest

    def step_reward_wrapper(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.reward(reward), *rest

    monkeypatch.setattr(gym.ObservationWrapper, "reset", lambda self: self.observation(self.env.reset()))
    monkeypatch.setattr(gym.ObservationWrapper, "step", step_observation_wrapper)
    monkeypatch.setattr(gym.RewardWrapper, "step", step_reward_wrapper)
    reference_env = create_environment(
        THREE_VS_ONE,
        representation="simple115",
        rewards="scoring,checkpoints",
        number_of_left_players_agent_controls=3,
        other_config_options={"game_engine_random_seed": 5},
    )
    with closing(reference_env):
        np.testing.assert_array_equal(steps[0].obs, reference_env.reset())
        for step_number, step in enumerate(steps[1:], 1):
            obs, rewards, done, _ = reference_env.step(policy(step_number))
            np.testing.assert_array_equal(step.state, obs.ravel())
            assert (step.reward, step.terminated) == (pytest.approx(sum(rewards)), done or step_number == 150)
    assert sum(step.reward for step in steps) > 0


def test_episode_prints_nothing_and_leaves_no_files(football_engine, tmp_path):
    code = "from tests.envs.test_football import *\n"
    code += "with make_env('academy_empty_goal_close') as env:\n"
    code += "    assert run_episode(env, 0, run_and_shoot)[-1].won"
    variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr, list(tmp_path.iterdir())) == (0, b"", b"", [])
