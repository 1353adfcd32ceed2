"""Tests of `qfleet watch`: scenes match the episode, and the GIF shows them."""

from itertools import pairwise

import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

import qfleet
from qfleet.cli import app
from qfleet.envs.pools.scene_file import read_scene
from qfleet.envs.recording import SceneRecordingWrapper
from qfleet.envs.registry import resolve_env
from qfleet.envs.scenes import ImageScene, TextScene
from qfleet.policies.api import evaluate, watch
from qfleet.policies.evaluation_env import apply_overrides, resolve_evaluation_env
from qfleet.policies.loading import open_run
from qfleet.policies.video import canvas, gif
from qfleet.policies.video.recording import EpisodeRecording, record_episode
from tests.envs.starcraft.rollouts import select_last_available
from tests.policies.rendering_envs import BLUE, RED
from tests.support.faulty_env import FAULTY_ENV, read_leftover_resources
from tests.support.processes import has_exited
from tests.support.requirements import require_module

RENDERING_ENV = "python/tests.policies.rendering_envs:RenderingEnv"


def record_greedy_episode(run, *overrides, seed=0):
    with open_run(run, "last") as trained_run:
        return record_episode(
            trained_run, resolve_evaluation_env(trained_run, apply_overrides(trained_run, overrides)), seed
        )


def read_frames(path):
    with Image.open(path) as image:
        return [np.asarray(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(image)]


def count_pixels(frame, color):
    return (np.abs(frame - color).max(axis=-1) < 12).sum()


def render_frames(scenes, tmp_path):
    (path := tmp_path / "rendered.gif").write_bytes(
        gif.encode_gif(EpisodeRecording(scenes, [0.0] * len(scenes), None), "title")
    )
    return read_frames(path)


def collect_scenes(name, select_actions=select_last_available, **args):
    """Return the scenes and the joint actions of an episode in the second of two environments."""
    env_config, env_indices = resolve_env(name, args), np.array([1])
    env = env_config.family.make_env(env_config.scenario, env_config.args, 2)
    env.reset(env_indices, env_indices)
    scenes, joint_actions = [env.get_scene(1)], []
    while not (env.step_batch.terminated[1] or env.step_batch.truncated[1]):
        joint_actions.append(select_actions(env.step_batch.available[env_indices]))
        env.step(env_indices, joint_actions[-1])
        scenes.append(env.get_scene(1))
    return scenes, np.concatenate(joint_actions)


def make_recording_env(tmp_path, name, **args):
    """Return a worker's recording environment, in this process, and a function that reads its scene."""
    scene_file = tmp_path / "scene"
    return SceneRecordingWrapper(vars(resolve_env(name, args)), scene_file), lambda: read_scene(scene_file)


def test_watch_command_renders_first_eval_episode(battle_run, tmp_path, monkeypatch):
    recording, result = record_greedy_episode(battle_run, seed=5), evaluate(battle_run, episodes=1, seed=5)
    assert len(recording.scenes) - 1 == result["test_ep_length_mean"]
    assert (sum(recording.rewards), recording.won) == (pytest.approx(result["returns"][0]), result["wins"][0])
    monkeypatch.chdir(tmp_path)
    completed = CliRunner().invoke(app, ["watch", str(battle_run), "--seed", "5"])
    assert (completed.exit_code, completed.stdout) == (0, f"{tmp_path}/episode.gif\n")
    frames = read_frames(tmp_path / "episode.gif")
    assert len(frames) >= len(recording.scenes)
    loser_color = canvas.ENEMY if recording.won else canvas.ALLY
    assert count_pixels(frames[-1], loser_color) < count_pixels(frames[0], loser_color) / 2


@pytest.mark.parametrize(("name", "first_attack"), [("skirmish/quickstart", 6), ("smax/3m", 5)])
def test_battle_scene_targets_match_actions_and_damage(name, first_attack, tmp_path):
    if name.startswith("smax"):
        require_module("jaxmarl", "make smax")
    scenes, joint_actions = collect_scenes(name)
    damage_events = []
    for (before, after), actions in zip(pairwise(scenes), joint_actions, strict=True):
        for unit, action in zip(after.units[:3], actions, strict=True):
            assert unit.target_index in (None, 3 + action - first_attack)
        targets = {new.target_index for old, new in zip(before.units, after.units, strict=True) if old.health}
        pairs = enumerate(zip(before.units, after.units, strict=True))
        damage_events += [
            (new.is_ally, index in targets) for index, (old, new) in pairs if 0 < new.health < old.health
        ]
    assert set(damage_events) == {(True, True), (False, True)}
    assert len(gif.encode_gif(EpisodeRecording(scenes, [0.0] * len(scenes), False), name)) < 500_000


def test_grid_renderer_highlights_captures(tmp_path):
    rng = np.random.default_rng(0)

    def catch_or_move_randomly(available):
        return ((rng.random(available.shape) + (np.arange(6) == 5)) * available).argmax(axis=-1)

    scenes, _ = collect_scenes("predator_prey/small", catch_or_move_randomly, size=3, predators=4, prey=2)
    assert None not in scenes[0].prey
    assert None in scenes[-1].prey
    gold_pixel_counts = [count_pixels(frame, canvas.GOLD) for frame in render_frames(scenes, tmp_path)]
    assert max(gold_pixel_counts) > 10 * gold_pixel_counts[0]


@pytest.mark.parametrize(
    ("payoff", "expected_matrix"),
    [
        ([1, 2], [[1], [2]]),
        ([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], [[2, 4], [6, 8]]),
        ([[*range(40)]], [[*range(40)]]),
    ],
)
def test_matrix_renderer_highlights_joint_action(payoff, expected_matrix, tmp_path):
    scenes, joint_actions = collect_scenes("matrix/custom", payoff=payoff)
    assert [(scenes[0].joint_action, scenes[1].joint_action), scenes[1].payoff_matrix] == [
        (None, joint_actions[0].tolist()),
        expected_matrix,
    ]
    assert [count_pixels(frame, canvas.GOLD) > 100 for frame in render_frames(scenes, tmp_path)] == [
        False,
        True,
    ]


def test_football_scene_matches_observations(tmp_path):
    require_module("gfootball", "make grf")
    from tests.envs.starcraft.fakes import call_in_subprocess

    scenes, obs = call_in_subprocess({}, run_football_steps, tmp_path)
    np.testing.assert_allclose(np.ravel([*scenes[-1].left_team]), obs[0, :8], atol=1e-6)
    np.testing.assert_allclose(scenes[-1].ball, obs[0, 88:90], atol=1e-6)
    assert scenes[-1].agent_indices == obs[:, 97:108].argmax(axis=1).tolist()
    assert len(render_frames(scenes, tmp_path)) == len(scenes)


def run_football_steps(tmp_path):
    env, get_scene = make_recording_env(tmp_path, "grf/academy_3_vs_1_with_keeper")
    env.reset(0)
    steps = [(env.step(np.full(3, 5)), get_scene()) for _ in range(6)]
    return [scene for _, scene in steps], steps[-1][0].obs


def test_watch_renders_complete_episode_and_leaks_no_resources(custom_env_run, tmp_path):
    args = {"fault": "raise", "every": 2, "leak_directory": str(tmp_path)}
    for seed in range(3):
        frames = read_frames(
            watch(custom_env_run, env=RENDERING_ENV, env_args=args, seed=seed, out=tmp_path / "episode.gif")
        )
        assert [(count_pixels(frame, RED) > 1e5, count_pixels(frame, BLUE) > 1e5) for frame in frames] == [
            (True, False)
        ] * 3 + [(False, True)]
    pids, directories = read_leftover_resources(tmp_path)
    assert len(directories) > 6, "some episodes crashed"
    assert all(map(has_exited, pids))
    assert not any(directory.exists() for directory in directories)


@pytest.mark.parametrize("output", ["text", "prints"])
def test_text_render_output_is_recorded_and_drawn(output, tmp_path):
    env, get_scene = make_recording_env(tmp_path, RENDERING_ENV, output=output)
    env.reset(1)
    first = get_scene()
    env.step(np.zeros(2))
    assert (first.text.strip(), get_scene().text.strip()) == ("step 0", "step 1")
    assert count_pixels(render_frames([first, TextScene("")], tmp_path)[0][40:], canvas.TEXT) > 100


@pytest.mark.parametrize(
    ("name", "args", "scene_type"),
    [
        (RENDERING_ENV, {"output": "floats"}, ImageScene),
        ("python/examples.own_environment:Rendezvous", {}, TextScene),
        ("pettingzoo/mpe2.simple_spread_v4", {}, ImageScene),
    ],
)
def test_render_mode_is_passed_only_if_accepted(name, args, scene_type, tmp_path):
    if name.startswith("pettingzoo"):
        require_module("mpe2", "make pettingzoo")
    env, get_scene = make_recording_env(tmp_path, name, **args)
    env.reset(1)
    assert isinstance(get_scene(), scene_type)
    assert render_frames([get_scene()] * 2, tmp_path)[0][40:].max() > 200


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("nothing", "returned nothing"),
        ("raises", "OSError: no display"),
        ("numbers", r"an array of shape \(3,\)"),
    ],
)
def test_invalid_render_output_raises_config_error(output, message, tmp_path):
    env, get_scene = make_recording_env(tmp_path, RENDERING_ENV, output=output)
    env.reset(1)
    with pytest.raises(qfleet.ConfigError, match=message):
        get_scene()


def test_watch_without_render_writes_nothing(custom_env_run, tmp_path):
    with pytest.raises(qfleet.ConfigError, match="FaultyEnv cannot be rendered: it has no `render`"):
        watch(custom_env_run, env=FAULTY_ENV, out=tmp_path / "none.gif")
    assert not any(tmp_path.iterdir())


def test_watch_does_not_overwrite_foreign_file(battle_run, tmp_path):
    Image.new("P", (1, 1)).save(foreign_file := tmp_path / "foreign.gif")
    (tmp_path / "directory.gif").mkdir()
    before = foreign_file.read_bytes()
    for name, message in (
        ("foreign.gif", "not written by qfleet"),
        ("a.mp4", r"end in \.gif"),
        ("directory.gif", "a directory"),
    ):
        with pytest.raises(qfleet.ConfigError, match=message):
            watch(battle_run, out=tmp_path / name)
    assert foreign_file.read_bytes() == before
