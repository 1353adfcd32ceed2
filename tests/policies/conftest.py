"""Trained runs that the policy tests share."""

import pytest

import qfleet
from tests.support.cli import REPOSITORY_ROOT, SMALL_RUN_OVERRIDES


def train_small_run(out, *overrides):
    """Train a minimal serial run in the directory `out`, and return `out`."""
    qfleet.train(
        *SMALL_RUN_OVERRIDES,
        "steps=1",
        "eval.episodes=1",
        *overrides,
        runtime="serial",
        out=out,
        progress=False,
    )
    return out


@pytest.fixture(autouse=True)
def use_repository_root(monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)


@pytest.fixture(scope="session")
def battle_run(tmp_path_factory):
    """A briefly trained run in an environment with healers, action masks and unit deaths."""
    overrides = "env=skirmish/terran_5_vs_5", "steps=900", "eval.interval=300", "eval.episodes=3"
    return train_small_run(tmp_path_factory.mktemp("battle"), *overrides)


@pytest.fixture(scope="session")
def custom_env_run(tmp_path_factory):
    """A run whose policy fits every environment in `rendering_envs`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(REPOSITORY_ROOT)
        directory = tmp_path_factory.mktemp("custom_env")
        overrides = (
            "env=python/tests.policies.rendering_envs:RandomRewardEnv",
            "steps=20",
            "eval.interval=10",
            "eval.episodes=8",
        )
        return train_small_run(
            directory / "run", *overrides, f"env_args.seed_log={directory}/seeds", "actors.envs=2"
        )
