"""Tests of the adapters' handling of time limits, flags, seeds and missing data."""

import re
from contextlib import closing

import numpy as np
import pytest

from qfleet.core.errors import ConfigError
from qfleet.envs.pools import protocol
from qfleet.envs.pools.base import SimulatorError, Timeouts
from qfleet.envs.pools.probe import probe_spec
from qfleet.envs.pools.step_encoder import StepEncoder
from qfleet.envs.pools.subprocess_pool import SubprocessEnvPool
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.envs.registry import get_family, make_worker_env, resolve_env
from tests.envs.adapters.example_envs import EPISODE_LENGTH, EXAMPLE_MODULE
from tests.support.requirements import require_module


def resolve_example_env(name, **args):
    family_name, _, class_name = name.partition("/")
    if family_name == "pettingzoo":
        require_module("pettingzoo", "make pettingzoo")
    return resolve_env(f"{family_name}/{EXAMPLE_MODULE}:{class_name}", args)


def make_environment(name, **args):
    return make_worker_env(resolve_example_env(name, **args))


def make_format_1_environment(name, **args):
    """Return the environment for `args` as a run in storage format 1 recorded them, after their upgrade."""
    stored_args = {"team_reward": "sum", "episode_limit": None} | args
    upgraded_args = (env_family := get_family(name.partition("/")[0])).upgrade_args("", stored_args)
    assert env_family.resolve_args("", upgraded_args) == upgraded_args
    assert env_family.upgrade_args("", upgraded_args) == upgraded_args
    return make_environment(name, **upgraded_args)


def run_episode(env, seed=0):
    """Return the records that a worker sends for one episode."""
    encoder, step, records = StepEncoder(env.spec), env.reset(seed), []
    while True:
        response = bytes(encoder.encode(step, len(records)))
        records.append(
            record := np.frombuffer(response, protocol.make_record_dtype(env.spec), 1, protocol.HEADER.size)[
                0
            ]
        )
        if record["terminated"] or record["truncated"]:
            return np.array(records)
        step = env.step(record["available"].argmax(axis=1))


def get_final_flags(env):
    return run_episode(env)[["terminated", "truncated"]][-1].tolist()


TRUNCATION_SOURCES = [
    ("pettingzoo/ParallelEnv", {}),
    ("pettingzoo/ParallelEnv", {"episode_limit": 2}),
    ("rllib/RllibEnv", {}),
    ("rllib/RllibEnv", {"episode_limit": 2}),
    ("python/NativeEnv", {"last_step": {"truncated": True}}),
    ("python/NativeEnv", {}),
    ("python/PymarlEnv", {"flags": [False, True]}),
    ("python/PymarlEnv", {"flags": [False]}),
]


@pytest.mark.parametrize(("name", "args"), TRUNCATION_SOURCES)
def test_truncation_is_terminal_unless_bootstrapping_is_set(name, args):
    assert get_final_flags(make_environment(name, **args)) == (True, True)
    assert get_final_flags(make_environment(name, **args, bootstrap_on_truncation=True)) == (False, True)
    assert get_final_flags(make_format_1_environment(name, **args)) == (False, True)


@pytest.mark.parametrize("flags", [[True], [False, True]])
def test_pymarl_episode_limit_info_requests_bootstrapping(flags):
    env = make_environment("python/PymarlEnv", flags=flags, info={"episode_limit": True})
    assert get_final_flags(env) == (False, True)


def test_state_is_not_read_after_terminal_step():
    assert len(run_episode(make_environment("pettingzoo/ParallelEnvWithState"))) == EPISODE_LENGTH + 1


@pytest.mark.parametrize(
    ("name", "args", "field_name"),
    [
        ("python/NativeEnv", {"last_step": {"terminated": True, "won": [False, False]}}, "Step.won"),
        ("python/NativeEnv", {"last_step": {"terminated": True, "won": "False"}}, "Step.won"),
        ("python/NativeEnv", {"last_step": {"terminated": [False, False]}}, "Step.terminated"),
        ("python/NativeEnv", {"last_step": {"truncated": {"a": False}}}, "Step.truncated"),
        ("python/PymarlEnv", {"info": {"battle_won": [False, False]}}, "info['battle_won']"),
        ("python/PymarlEnv", {"info": {"episode_limit": [False, False]}}, "info['episode_limit']"),
        ("python/PymarlEnv", {"flags": [{"a": False}]}, "terminated flag"),
        ("pettingzoo/ParallelEnv", {"truncation": [False, False]}, "truncated['a']"),
        ("pettingzoo/ParallelEnv", {"info": {"is_success": [False]}}, "info['is_success']"),
    ],
)
def test_non_scalar_flag_is_an_error(name, args, field_name):
    with pytest.raises(ConfigError, match=re.escape(field_name) + ".*expected one bool"):
        run_episode(make_environment(name, **args))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("python/PymarlEnv", {}),
        ("python/PymarlEnv", {"seed": None}),
        ("python/PymarlEnvWithKeywords", {}),
        ("python/PymarlEnvWithRequiredSeed", {}),
        ("pettingzoo/ParallelEnvWithSeed", {}),
        ("rllib/RllibEnv", {"is_random": True}),
    ],
)
def test_constructor_seeded_episode_depends_only_on_its_seed(name, args):
    env = make_environment(name, **args)
    first, second, repeated = (run_episode(env, seed).tobytes() for seed in (1, 2, 1))
    assert first == repeated != second
    assert run_episode(make_environment(name, **args), 2).tobytes() == second


def test_instance_mode_seeds_the_constructor_once():
    env = make_environment("python/PymarlEnv", constructor_seed="instance")
    rewards = np.concatenate([run_episode(env, seed)["reward"][1:] for seed in (4, 5)])
    assert rewards == pytest.approx(np.random.default_rng(4).random(2 * EPISODE_LENGTH))


def test_seed_that_selects_the_task_is_kept():
    assert make_environment("pettingzoo/ParallelEnvWithMap").reset(1).obs[0, 0] == 7
    assert make_environment("pettingzoo/ParallelEnvWithMap", seed=3).reset(1).obs[0, 0] == 3
    assert make_format_1_environment("pettingzoo/ParallelEnvWithSeed").reset(1).obs[0, 0] == pytest.approx(
        np.random.default_rng(0).random()
    )
    with pytest.raises(ConfigError, match=r"env_args\.seed conflicts"):
        make_environment("python/PymarlEnv", seed=3, constructor_seed="episode")


def test_state_that_spans_episodes_is_kept():
    env = make_environment("python/PymarlEnvWithCurriculum")
    assert [env.reset(seed).state[0] for seed in range(3)] == [1, 2, 3]


def test_rllib_state_key_is_only_the_mixer_state():
    env = make_environment("rllib/RllibEnv")
    assert (env.spec.obs_size, env.spec.state_size) == (2, 5)
    record = run_episode(env)[2]
    assert (record["obs"].any(), record["state"].tolist()) == (False, [2] * 5)
    spec = make_format_1_environment("rllib/RllibEnv").spec
    assert (spec.obs_size, spec.state_size) == (7, 14)


def test_state_key_that_differs_between_agents_is_an_error():
    with pytest.raises(ConfigError, match=r"env_args\.global_state_key=null"):
        run_episode(make_environment("rllib/RllibEnv", has_local_state=True))
    run_episode(make_environment("rllib/RllibEnv", has_local_state=True, global_state_key=None))


@pytest.mark.parametrize("name", ["pettingzoo/ParallelEnv", "rllib/RllibEnv"])
def test_missing_final_observation_is_never_bootstrapped_from(name):
    assert get_final_flags(make_environment(name, missing_at=EPISODE_LENGTH)) == (True, True)
    with pytest.raises(ConfigError, match=r"no observation for \['a', 'b'\]"):
        run_episode(make_environment(name, missing_at=EPISODE_LENGTH, bootstrap_on_truncation=True))
    assert get_final_flags(make_format_1_environment(name, missing_at=EPISODE_LENGTH)) == (False, True)


def test_missing_observation_of_acting_agent_is_an_error():
    with pytest.raises(ConfigError, match="'a' acts after step 1, but has no observation"):
        run_episode(make_environment("pettingzoo/ParallelEnv", missing_at=1))


def test_episode_that_exceeds_the_assumed_limit_fails_the_pool():
    env_config = resolve_example_env("pettingzoo/ParallelEnv", length=1200)
    spec = make_worker_env(env_config).spec
    with (
        closing(SyncEnvPool(SubprocessEnvPool(env_config, spec, 1, Timeouts()))) as pool,
        pytest.raises(SimulatorError, match=r"ParallelEnv: .*1000 steps.*env_args\.episode_limit"),
    ):
        env_indices = np.array([0])
        pool.reset(env_indices, np.array([0]))
        for _ in range(spec.episode_limit + 1):
            pool.poll(0)
            pool.step(env_indices, np.zeros((1, spec.n_agents), np.int64))
    assert len(run_episode(make_environment("pettingzoo/ParallelEnv", length=1000))) == 1001
    assert len(run_episode(make_format_1_environment("pettingzoo/ParallelEnv", length=1200))) == 1001


def test_ambiguous_action_mask_requires_a_layout():
    def list_available_actions(make_env=make_environment, **args):
        env = make_env("pettingzoo/ParallelEnv", info={"action_mask": [1, 0, 0, 1]}, **args)
        return np.flatnonzero(env.reset(0).available[0]).tolist()

    with pytest.raises(ConfigError, match=r"env_args\.action_mask_layout=joint"):
        list_available_actions()
    assert list_available_actions(action_mask_layout="joint") == [0, 3]
    assert (
        list_available_actions(action_mask_layout="parts")
        == list_available_actions(make_format_1_environment)
        == [1]
    )


def test_format_1_argument_with_a_reserved_name_reaches_the_constructor():
    env = make_format_1_environment("pettingzoo/ParallelEnvWithNameCollision", strict_episodes=9)
    assert env.reset(0).obs[0, 0] == 9


def test_errors_do_not_print_credentials():
    with pytest.raises(ConfigError, match=r"'api_key': '\*\*\*'"):
        make_environment("python/connect_to_server", api_key="hunter2")
    with pytest.raises(SimulatorError, match=r"Key \*\*\* was rejected by simulator"):
        probe_spec(
            resolve_example_env("python/connect_to_server", api_key="hunter2", host="simulator"), Timeouts()
        )
