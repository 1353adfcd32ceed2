"""`env_args` reach the constructor as written, and their credentials are not printed."""

import json
import math
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qfleet
from qfleet.sweeps.grid import read_sweep

ENVIRONMENT_SOURCE = """
from qfleet import EnvSpec, Step

class Environment:
    spec = EnvSpec(n_agents=1, n_actions=2, obs_size=1, state_size=1, episode_limit=1)

    def __init__(self, log_path, **arguments):
        with open(log_path, "a") as log:
            print(ascii(arguments), file=log)

    def reset(self, seed):
        return Step([[0.0]], [0.0], [[True, True]])

    def step(self, actions):
        return Step([[0.0]], [0.0], [[True, True]], terminated=True)
"""
ARGUMENTS_YAML = """
env_args:
  weights: {0: 1.0, 0.5: -1, '1': 2, true: null}
  nested: {versions: {map.v1: 3}, limits: [.inf, -.inf, {7: 0x10}], ' padded': '.inf'}
"""
EXPECTED_ARGUMENTS = {
    "weights": {0: 1.0, 0.5: -1, "1": 2, True: None},
    "nested": {"versions": {"map.v1": 3}, "limits": [math.inf, -math.inf, {7: 16}], " padded": ".inf"},
}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda items: st.lists(items) | st.dictionaries(SCALARS, items), max_leaves=8)


@pytest.fixture
def train_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "game.py").write_text(ENVIRONMENT_SOURCE)
    settings = "env=python/game:Environment runtime=serial steps=4 actors.envs=1 eval.episodes=1"
    return [*settings.split(), "learner.hidden=4", f"env_args.log_path={tmp_path / 'arguments.log'}"]


def test_constructor_receives_nested_values_before_and_after_resume(tmp_path, train_arguments):
    (tmp_path / "arguments.yaml").write_text(ARGUMENTS_YAML)
    qfleet.train(*train_arguments, "arguments.yaml", out="run", progress=False)
    first_line_count = len((tmp_path / "arguments.log").read_text().splitlines())
    qfleet.resume("run", stop_at=16, progress=False)
    lines = (tmp_path / "arguments.log").read_text().splitlines()
    assert len(lines) > first_line_count > 0
    assert set(lines) == {ascii(EXPECTED_ARGUMENTS)}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(VALUES)
def test_argument_round_trips_through_config_file_and_manifest(value):
    from qfleet.config.compose import parse_stored_settings
    from qfleet.config.serialization import dump_config, encode_config, parse_stored_config

    config = qfleet.load_config(env="python/game:Environment", env_args={"value": value})
    stored_config = qfleet.load_config(parse_stored_settings(encode_config(config), "config.yaml"))
    manifest_config = parse_stored_config(json.loads(json.dumps(dump_config(config), allow_nan=False)))
    assert [ascii(variant.env_args["value"]) for variant in (config, stored_config, manifest_config)] == [
        ascii(value)
    ] * 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"env_args": {"map.v1": 3}}, "env_args has the key 'map.v1'"),
        ({"env_args": {0: 1.0}}, "env_args has the key 0"),
        ("env_args.weights.0=1", "'env_args.weights.0' has a part that is a number"),
        ("env_args.scale=.nan", "'env_args.scale'.*NaN"),
        ({"env_args": {"size": (2, 3)}}, "'env_args.size'.*tuple"),
        ("learner.lr=.inf", "'learner.lr'.*finite"),
    ],
)
def test_unserializable_value_is_rejected_with_its_key(source, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        qfleet.load_config("env=python/game:Environment", source)


@pytest.mark.parametrize("text", ["", "# comment\n", "---\n", "{}"])
def test_empty_config_file_is_rejected(tmp_path, text):
    (tmp_path / "empty.yaml").write_text(text)
    with pytest.raises(qfleet.ConfigError, match=r"empty\.yaml holds no setting"):
        qfleet.load_config(tmp_path / "empty.yaml")


@pytest.mark.parametrize(
    "setting",
    [
        "env_args.api_key=a: b: SECRET",
        "env_args.auth={token: SECRET, scale: .nan}",
        *(f"redis=redis://:SECRET{character}x@host:1" for character in "/#?["),
        "redis=redis://host:1?password=x&SECRET",
    ],
)
def test_config_error_omits_credential(setting):
    with pytest.raises(qfleet.ConfigError) as error:
        qfleet.load_config("env=python/game:Environment", setting)
    assert "SECRET" not in str(error.value)


def test_credential_is_stored_only_in_config_file_and_can_change(tmp_path, train_arguments):
    (tmp_path / "sweep.yaml").write_text("grid: {seed: [0]}")
    (run,) = qfleet.sweep("sweep.yaml", *train_arguments, "env_args.api_key=SECRET", index=0, progress=False)
    paths = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert [path.name for path in paths if b"SECRET" in path.read_bytes()] == ["config.yaml"]
    assert qfleet.resume(run["out"], "env_args.api_key=NEW", stop_at=16, progress=False)["env_steps"] == 16


def test_run_name_omits_credential(tmp_path, train_arguments):
    (tmp_path / "sweep.yaml").write_text("grid: {env_args.api_key: [SECRET1, SECRET2]}")
    run_names = list(read_sweep("sweep.yaml", train_arguments).runs)
    assert len(run_names) == 2
    assert "SECRET" not in "".join(run_names)
