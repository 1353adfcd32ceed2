"""Tests of the adapters, with third-party and custom environments."""

import random
import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces

from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.envs.adapters.spaces import ActionSpaceEncoder, make_flattener
from qfleet.envs.pools.base import SimulatorError, Timeouts
from qfleet.envs.pools.probe import probe_spec
from qfleet.envs.pools.step_encoder import StepEncoder
from qfleet.envs.registry import make_worker_env, resolve_env
from tests.support.requirements import require_module

THIS_MODULE = "tests.envs.adapters.test_adapters"
SIMPLE_SPREAD = "pettingzoo/mpe2.simple_spread_v4"
RLLIB_EXAMPLES = "rllib/ray.rllib.examples.envs.classes.multi_agent"
EXAMPLE_ENV = "python/examples.own_environment:Rendezvous"


def make_env(name, /, **args):
    if name.startswith("pettingzoo/"):
        require_module("mpe2", "make pettingzoo")
    return make_worker_env(resolve_env(name, args))


def run_random_episode(env, seed):
    """Return the steps of an episode with random actions, each validated as in a worker."""
    rng, encoder, steps = np.random.default_rng(seed), StepEncoder(env.spec), [env.reset(seed)]
    while True:
        last_step = steps[-1]
        encoder.encode(last_step, len(steps) - 1)
        if last_step.terminated or last_step.truncated or len(steps) > env.spec.episode_limit:
            return steps
        steps.append(env.step(np.array([rng.choice(np.flatnonzero(row)) for row in last_step.available])))


def test_pettingzoo_adapter_matches_simple_spread():
    env = make_env(SIMPLE_SPREAD)
    from mpe2 import simple_spread_v4

    assert env.spec == EnvSpec(n_agents=3, n_actions=5, obs_size=18, state_size=55, episode_limit=25)
    reference_env = simple_spread_v4.parallel_env()
    reference_env.reset(seed=3)
    env.reset(3)
    for step_count in range(1, 26):
        actions = np.array([step_count % 5, 1, 4])
        obs, rewards, *_ = reference_env.step(dict(zip(reference_env.agents, actions, strict=True)))
        step = env.step(actions)
        assert np.array_equal(step.obs, list(obs.values()))
        assert step_count == 25 or np.array_equal(step.state[:-1], reference_env.state())
        assert step.state[-1] == pytest.approx(step_count / 25)
        assert step.reward == pytest.approx(sum(rewards.values()))
        assert (step.terminated, step.truncated, step.won) == (step_count == 25, step_count == 25, None)
    assert step.available.all()


def test_env_args_reach_constructor_except_adapter_options():
    sum_env, mean_env = (
        make_env(SIMPLE_SPREAD, N=2, max_cycles=7),
        make_env(SIMPLE_SPREAD, N=2, team_reward="mean", episode_limit=4),
    )
    assert (sum_env.spec.n_agents, sum_env.spec.episode_limit, mean_env.spec.episode_limit) == (2, 7, 4)
    assert run_random_episode(sum_env, 0)[1].reward == pytest.approx(
        2 * run_random_episode(mean_env, 0)[1].reward
    )


def test_unequal_spaces_are_padded_and_masked():
    step = run_random_episode(make_env("pettingzoo/mpe2.simple_speaker_listener_v4"), 0)[1]
    assert step.available.sum(axis=1).tolist() == [3, 5]
    assert step.obs.shape == (2, 11)
    assert not step.obs[0, 3:].any()


class ChangingAgentsEnv:
    """`a` acts in steps 1 and 2, and `b` from step 2. The mask is in `a`'s observation and in `b`'s info."""

    possible_agents = ("a", "b")
    received_actions: ClassVar[list] = []

    def __init__(self, final_flag="terminated"):
        self.final_flag = final_flag

    def observation_space(self, agent):
        box = spaces.Box(0, 9, (1,))
        return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3)) if agent == "a" else box

    def action_space(self, agent):
        return spaces.Discrete(3, start=-1 if agent == "a" else 0)

    def reset(self, seed=None, options=None):
        self.step_count, self.agents = 0, ["a"]
        self.received_actions.clear()
        return {"a": {"observation": [random.random() + np.random.rand()], "action_mask": [0, 1, 1]}}, {}

    def step(self, actions):
        self.received_actions.append(actions)
        self.step_count += 1
        obs = {"a": {"observation": [5], "action_mask": [1, 1, 0]}, "b": [self.step_count]}
        self.agents = [["a", "b"], ["b"], []][self.step_count - 1]
        flags = {"terminated": {"a": self.step_count > 1}, "truncated": {}}
        flags[self.final_flag]["b"] = self.step_count == 3
        infos = {"b": {"action_mask": np.array([0, 0, 1]), "is_success": self.final_flag == "terminated"}}
        return obs, dict.fromkeys(actions, 1.5), flags["terminated"], flags["truncated"], infos


@pytest.mark.parametrize("final_flag", ["terminated", "truncated"])
def test_adapter_handles_added_and_removed_agents(final_flag):
    env = make_env(
        f"pettingzoo/{THIS_MODULE}:ChangingAgentsEnv", final_flag=final_flag, bootstrap_on_truncation=True
    )
    assert env.spec == EnvSpec(n_agents=2, n_actions=3, obs_size=1, state_size=2, episode_limit=1000)
    steps = [env.reset(0), *(env.step(np.array(actions)) for actions in ([2, 0], [0, 2], [0, 2]))]
    assert ChangingAgentsEnv.received_actions == [{"a": 1}, {"a": -1, "b": 2}, {"b": 2}]
    assert [step.available.tolist() for step in steps[:3]] == [
        [[0, 1, 1], [1, 0, 0]],
        [[1, 1, 0], [0, 0, 1]],
        [[1, 0, 0], [0, 0, 1]],
    ]
    is_truncated = final_flag == "truncated"
    assert [step.state.tolist() for step in steps[1:]] == [[5, 1], [0, 2], [0, 3 if is_truncated else 0]]
    assert [step.reward for step in steps] == [0, 1.5, 3, 1.5]
    assert [(step.terminated, step.truncated) for step in steps[2:]] == [
        (0, 0),
        (not is_truncated, is_truncated),
    ]
    assert steps[-1].won is not is_truncated


class ChangingAgentsEnvWithState(ChangingAgentsEnv):
    """Has a global state, but declares no `state_space`."""

    def state(self):
        return np.full((2, 2), self.step_count)


def test_state_without_declared_space_is_used():
    assert (
        run_random_episode(make_env(f"pettingzoo/{THIS_MODULE}:ChangingAgentsEnvWithState"), 0)[
            2
        ].state.tolist()
        == [2] * 4
    )


def test_reset_seeds_global_generators():
    env = make_env(f"pettingzoo/{THIS_MODULE}:ChangingAgentsEnv")
    first, other, repeated = (env.reset(seed).obs[0, 0] for seed in (1, 2, 1))
    assert first == repeated != other


def test_flattener_supports_nested_spaces():
    space = spaces.Dict(
        grid=spaces.Box(0, 2, (1, 2), np.uint8),
        image=spaces.Box(0, 255, (1, 2, 1), np.uint8),
        other=spaces.Tuple(
            [spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 2]), spaces.MultiBinary((1, 2))]
        ),
    )
    size, flatten = make_flattener(space, "Agent 0")
    flat = flatten({"grid": [[2, 1]], "image": [[[255], [51]]], "other": (6, [1, 0], [[0, 1]])})
    assert size == len(flat)
    assert flat == pytest.approx([2, 1, 1, 0.2, 0, 1, 0, 0, 1, 1, 0, 0, 1])


def test_flattener_rejects_invalid_value_and_unsupported_space():
    with pytest.raises(ValueError, match=r"Agent 0: expected shape \(3,\).*found \(1,\)"):
        make_flattener(spaces.Box(0, 1, (3,)), "Agent 0")[1]([0])
    with pytest.raises(ValueError, match=r"Agent 0: expected a value of Discrete\(3\), found -1"):
        make_flattener(spaces.Discrete(3), "Agent 0")[1](-1)
    with pytest.raises(ConfigError, match="cannot be flattened"):
        make_flattener(spaces.Text(5), "Agent 0")


def test_action_encoder_enumerates_combinations():
    encoder = ActionSpaceEncoder(spaces.MultiDiscrete([2, 3], start=[0, 1]), "Agent 0")
    assert [encoder.decode_action(index).tolist() for index in range(encoder.size)] == [
        [first, second] for first in (0, 1) for second in (1, 2, 3)
    ]
    for mask in [([0, 1], [1, 0, 1]), [0, 1, 1, 0, 1], [0, 0, 0, 1, 0, 1]]:
        assert np.flatnonzero(encoder.encode_mask(mask)).tolist() == [3, 5]
    with pytest.raises(ValueError, match="6 flags, found 2"):
        encoder.encode_mask([1, 1])
    nested = spaces.Dict(fire=spaces.MultiBinary(1), move=spaces.Tuple([spaces.Discrete(3)]))
    assert all(
        nested.contains(ActionSpaceEncoder(nested, "Agent 0").decode_action(index)) for index in range(6)
    )
    assert ActionSpaceEncoder(spaces.MultiDiscrete([64, 64]), "Agent 0").size == 4096
    with pytest.raises(ConfigError, match="4,160 combinations"):
        ActionSpaceEncoder(spaces.MultiDiscrete([64, 65]), "Agent 0")


def test_rllib_two_step_game_returns_optimal_reward():
    env = make_env(f"{RLLIB_EXAMPLES}.two_step_game:TwoStepGame")
    assert env.reset(0).obs.argmax(axis=1).tolist() == [0, 3]
    steps = [env.step(np.array([1, 1])) for _ in range(2)]
    assert [(step.reward, step.terminated, step.truncated) for step in steps] == [(0, 0, 0), (8, 1, 0)]


def test_turn_based_env_has_one_acting_agent_per_step():
    env = make_env(f"{RLLIB_EXAMPLES}.tic_tac_toe:TicTacToe", bootstrap_on_truncation=True)
    episodes = [run_random_episode(env, seed) for seed in range(30)]
    for steps in episodes:
        action_counts = [step.available.sum(axis=1).tolist() for step in steps[:-1]]
        assert action_counts[0] in ([9, 1], [1, 9])
        assert action_counts[1:] == [previous[::-1] for previous in action_counts[:-1]]
        assert steps[-1].terminated != steps[-1].truncated
        assert steps[-1].terminated or len(steps) == 31
    assert {steps[-1].truncated for steps in episodes} == {False, True}


@pytest.mark.parametrize(
    ("name", "args", "n_actions"),
    [
        (".rock_paper_scissors:RockPaperScissors", {}, 3),
        (".guess_the_number_game:GuessTheNumberGame", {"max_number": 40, "max_steps": 3}, 120),
        (".double_row_corridor_env:DoubleRowCorridorEnv", {}, 4),
        (".two_step_game:TwoStepGameWithGroupedAgents", {}, 4),
        (":MultiAgentCartPole", {"num_agents": 3}, 2),
    ],
)
def test_rllib_examples_run_to_completion(name, args, n_actions):
    env = make_env(RLLIB_EXAMPLES + name, **args)
    assert env.spec.n_actions == n_actions
    for seed in range(3):
        last_step = run_random_episode(env, seed)[-1]
        assert last_step.terminated or last_step.truncated


class PymarlEnv:
    """Implements PyMARL's interface. The team wins when agent 0 selects action 1."""

    def __init__(self, episode_limit=5):
        self.limit = episode_limit

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 2, "obs_shape": 1, "state_shape": 1, "episode_limit": self.limit}

    def get_obs(self):
        return [np.array([self.step_count])] * 2

    def get_state(self):
        return [self.last_seed]

    def get_avail_actions(self):
        return [[1, 1], [1, 0]]

    def seed(self, seed):
        self.last_seed = seed

    def reset(self):
        self.step_count = 0

    def step(self, actions):
        self.step_count += 1
        won, is_at_limit = actions[0] == 1, self.step_count == self.limit
        return 2.0, won or is_at_limit, {"battle_won": won, "episode_limit": is_at_limit and not won}

    def close(self):
        raise NotImplementedError


class EpymarlEnv(PymarlEnv):
    """Implements EPyMARL's interface: `reset` takes a seed, and `step` returns five values."""

    def reset(self, seed=None, options=None):
        self.step_count, self.last_seed = 0, seed

    def step(self, actions):
        _, done, info = super().step(actions)
        is_at_limit = info.pop("episode_limit")
        return self.get_obs(), [0.5, 1.5], done and not is_at_limit, is_at_limit, info


@pytest.mark.parametrize("name", ["PymarlEnv", "EpymarlEnv"])
def test_pymarl_adapter_reports_flags_reward_and_seed(name):
    env = make_env(f"python/{THIS_MODULE}:{name}", episode_limit=2)
    assert env.spec == EnvSpec(n_agents=2, n_actions=2, obs_size=1, state_size=1, episode_limit=2)
    for last_action, flags in [(0, (name == "EpymarlEnv", True, False)), (1, (True, False, True))]:
        assert env.reset(7).state == [7]
        assert not env.step(np.array([0, 0])).terminated
        last_step = env.step(np.array([last_action, 0]))
        assert (last_step.terminated, last_step.truncated, last_step.won) == flags
        assert (last_step.reward, last_step.obs.tolist()) == (2, [[2], [2]])
    env.close()
    assert make_env(f"python/{THIS_MODULE}:{name}").spec.episode_limit == 5


def test_example_env_is_short_and_solvable_but_not_by_random_policy():
    assert len((Path(__file__).parents[3] / "examples/own_environment.py").read_text().splitlines()) <= 30
    env = make_env(EXAMPLE_ENV)
    assert 0 < np.mean([run_random_episode(env, seed)[-1].won for seed in range(300)]) < 0.3
    for seed in range(50):
        step = env.reset(seed)
        for _ in range(env.spec.episode_limit):
            position, goal = np.reshape(step.obs, (2, 2, -1)).argmax(axis=2).T
            step = env.step(np.sign(goal - position) + 1)
        assert step.won
    assert make_env(EXAMPLE_ENV, episode_limit=9).spec.episode_limit == 9


def test_resolve_env_imports_nothing_preserves_case_and_is_idempotent():
    env_config = resolve_env("Python/Not.There:MyEnv", {"size": [1], "episode_limit": "1k"})
    assert env_config.name == "python/Not.There:MyEnv"
    assert env_config.args.items() >= {"size": [1], "episode_limit": 1000, "team_reward": "sum"}.items()
    assert resolve_env(env_config.name, env_config.args) == env_config


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("python/custom", {}, "Expected MODULE:FACTORY"),
        ("python/custom.py:Env", {}, "without '.py'"),
        ("rllib/envs/custom:Env", {}, "Expected MODULE:CLASS"),
        ("pettingzoo/", {}, "Expected MODULE"),
        (EXAMPLE_ENV, {"team_reward": "max"}, "env_args.team_reward"),
        (EXAMPLE_ENV, {"episode_limit": 0}, "env_args.episode_limit"),
        (EXAMPLE_ENV, {"cels": 3}, "Did you mean 'cells'?"),
        (SIMPLE_SPREAD, {"agents": 3}, "Unknown key 'env_args.agents'"),
        (SIMPLE_SPREAD, {"continuous_actions": True}, "Agent 'agent_0' has continuous actions"),
        (f"{SIMPLE_SPREAD}:env", {}, "parallel API"),
        ("pettingzoo/mpe2.simple_spread_v0", {}, "Did you mean 'simple_spread_v4'?"),
        ("python/not_there.custom:Env", {}, "No module 'not_there'"),
        (f"python/{THIS_MODULE}:PymalEnv", {}, "Did you mean 'PymarlEnv'?"),
        (f"python/{THIS_MODULE}:THIS_MODULE", {}, "should be a class or a function"),
        (f"python/{THIS_MODULE}:run_random_episode", {}, "required positional argument: 'env'"),
        (f"python/{THIS_MODULE}:ChangingAgentsEnv", {}, "pettingzoo/MODULE"),
        (f"rllib/{THIS_MODULE}:ChangingAgentsEnv", {}, "not an RLlib MultiAgentEnv"),
    ],
)
def test_invalid_config_error_names_cause(name, args, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        make_env(name, **args)


def test_module_in_working_directory_is_imported_without_shadowing(tmp_path, monkeypatch):
    for name in ("random", "json", "numpy", "psutil", "tempfile", "secrets", "qfleet", "gymnasium"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "sizes.py").write_text("import secrets, gymnasium\nLIMIT = 17")
    # The standard library also has a module named `test`.
    (tmp_path / "test.py").write_text(
        "import sizes\nfrom tests.support.faulty_env import FaultyEnv\n"
        "def create_env(): return FaultyEnv(limit=sizes.LIMIT)"
    )
    monkeypatch.chdir(tmp_path)
    assert probe_spec(resolve_env("python/test:create_env", {}), Timeouts()).episode_limit == 17


def test_import_error_has_traceback_only_if_raised_by_user_module(tmp_path, monkeypatch):
    (tmp_path / "custom.py").write_text("import not_installed")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SimulatorError, match=r"(?s)custom\.py\", line 1.*No module named 'not_installed'"):
        probe_spec(resolve_env("python/custom:Env", {}), Timeouts())
    with pytest.raises(ConfigError, match=r"^No module 'cutsom' is installed.*Did you mean 'custom'\?$"):
        probe_spec(resolve_env("python/cutsom:Env", {}), Timeouts())
