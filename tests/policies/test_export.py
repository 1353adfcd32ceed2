"""Tests that the exported policy and `load_policy` select the same actions as a rollout."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet.cluster.actor_builder import make_env_pool
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.policies.api import export, load_policy
from qfleet.policies.episodes import run_episodes
from qfleet.policies.loading import open_run
from tests.policies.conftest import train_small_run

REPLAY_SCRIPT = """
import importlib.util, json, sys
sys.path += sys.argv[1:]
assert not any(map(importlib.util.find_spec, ["qfleet", "torch", "onnx"]))
import numpy as np
from example import Policy

episodes = json.load(sys.stdin)
single, unbatched = Policy(), []
for episode in episodes:
    single.reset()
    unbatched.append([single.act([obs], [available])[0].tolist() for obs, available, _ in episode])
batch, batched = Policy(len(episodes)), [[] for _ in episodes]
for step in range(max(map(len, episodes))):
    obs, available, _ = zip(*(episode[step % len(episode)] for episode in episodes))
    for index, actions in enumerate(batch.act(obs, available).tolist()):
        batched[index].append(actions)
        if (step + 1) % len(episodes[index]) == 0:
            batch.reset(index)
json.dump([unbatched, batched], sys.stdout)
"""


class TracingPool(SyncEnvPool):
    """Records the observations, action masks and actions of each episode."""

    def __init__(self, pool):
        super().__init__(pool)
        self.episodes, self._active_episodes = [], {}

    def reset(self, env_indices, seeds):
        for env_index in env_indices:
            self.episodes.append([])
            self._active_episodes[env_index] = self.episodes[-1]
        super().reset(env_indices, seeds)

    def step(self, env_indices, actions):
        for env_index, row in zip(env_indices, actions, strict=True):
            self._active_episodes[env_index].append(
                [
                    array.tolist()
                    for array in (self.step_batch.obs[env_index], self.step_batch.available[env_index], row)
                ]
            )
        super().step(env_indices, actions)


AGENT_VARIANTS = {
    "facmac": "algo=facmac",
    "entity": "learner.agent=entity",
    "custom_agent": "learner.agent=examples.lstm_agent:LstmAgent",
}


@pytest.fixture(scope="module", params=["aeqmix", *AGENT_VARIANTS])
def exported_run(request, battle_run, tmp_path_factory):
    """A run, its export directory, and traces of its greedy episodes."""
    directory, run = tmp_path_factory.mktemp(request.param), battle_run
    if request.param in AGENT_VARIANTS:
        run = train_small_run(
            directory / "run", "env=skirmish/terran_5_vs_5", AGENT_VARIANTS[request.param], "steps=600"
        )
    with (
        open_run(run, "last") as trained_run,
        closing(TracingPool(make_env_pool(trained_run.config, trained_run.spec, size=16))) as pool,
    ):
        run_episodes(trained_run, trained_run.spec, pool, episode_count=7, seed=0)
    assert len({action for episode in pool.episodes for *_, actions in episode for action in actions}) > 2
    return run, Path(export(run, directory / "export")), pool.episodes


def test_onnx_actions_match_rollout_with_only_onnxruntime_and_numpy(exported_run, tmp_path):
    _, export_directory, episodes = exported_run
    for name in ("numpy", "onnxruntime"):
        package = Path(find_spec(name).origin).parent
        for path in package, package.with_suffix(".libs"):
            (tmp_path / path.name).symlink_to(path)
    argv = [sys.executable, "-I", "-S", "-B", "-c", REPLAY_SCRIPT, tmp_path, export_directory]
    completed = subprocess.run(argv, input=json.dumps(episodes), capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    unbatched, batched = json.loads(completed.stdout)
    expected = [[actions for *_, actions in episode] for episode in episodes]
    max_length = max(map(len, episodes))
    assert unbatched == expected
    assert batched == [(episode * max_length)[:max_length] for episode in expected]


def test_load_policy_actions_match_rollout(exported_run):
    run, _, episodes = exported_run
    policy = load_policy(run)
    for episode in episodes:
        policy.reset()
        for obs, available, actions in episode:
            with pytest.raises(qfleet.ConfigError):
                policy.act(obs[1:], available)
            selected = policy.act(obs, available)
            assert selected.tolist() == actions
            selected[:] = 0


def test_description_matches_model_and_example_runs(exported_run):
    import onnxruntime

    _, export_directory, _ = exported_run
    description = json.loads((export_directory / "policy.json").read_text())
    session = onnxruntime.InferenceSession(export_directory / "policy.onnx")
    for direction, tensors in ("inputs", session.get_inputs()), ("outputs", session.get_outputs()):
        assert {tensor.name: (tensor.shape, tensor.type) for tensor in tensors} == {
            name: (tensor["shape"], f"tensor({tensor['dtype'].removesuffix('32')})")
            for name, tensor in description[direction].items()
        }
    assert sorted(path.name for path in export_directory.iterdir()) == [
        "example.py",
        "policy.json",
        "policy.onnx",
    ]
    assert b"agent.py" not in (export_directory / "policy.onnx").read_bytes()
    assert (
        subprocess.check_output([sys.executable, export_directory / "example.py"], text=True).count("actions")
        == 5
    )


@pytest.mark.parametrize("exported_run", ["aeqmix"], indirect=True)
def test_export_replaces_only_unmodified_export(exported_run, custom_env_run, tmp_path):
    run, export_directory, _ = exported_run
    for name in ("example.py", "policy.json", "policy.onnx"):
        directory = shutil.copytree(export_directory, tmp_path / name)
        with (directory / name).open("a") as file:
            file.write("# edited")
        before = {path: path.read_bytes() for path in directory.iterdir()}
        with pytest.raises(qfleet.ConfigError, match=f"{name}, which was modified"):
            export(run, directory)
        assert {path: path.read_bytes() for path in directory.iterdir()} == before
    with pytest.raises(qfleet.ConfigError, match="is a file, not a directory"):
        export(run, export_directory / "example.py")
    directory = shutil.copytree(export_directory, tmp_path / "again")
    export(custom_env_run, directory, weights="best")
    assert json.loads((directory / "policy.json").read_text())["inputs"]["obs"]["shape"] == ["batch", 2, 4]


@pytest.mark.parametrize(
    ("obs", "available", "message"),
    [
        (np.zeros((1, 5, 82)), np.ones((5, 11)), r"\[agents, obs_size\] = \(5, 82\), not \(1, 5, 82\)"),
        (np.zeros((5, 82)), np.ones(11), r"\[agents, actions\] = \(5, 11\), not \(11,\)"),
        ({"agent_0": [0.0]}, np.ones((5, 11)), "obs must be a numeric array"),
        (np.full((5, 82), np.nan), np.ones((5, 11)), r"obs\[0, 0\] must be finite"),
        (np.zeros((5, 82)), np.eye(5, 11, -1), "agent 0 has none"),
    ],
)
def test_act_reports_invalid_arguments(battle_run, obs, available, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        load_policy(battle_run).act(obs, available)
