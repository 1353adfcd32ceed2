"""Parsing, defaults and validation of the config."""

import math
import subprocess
import sys

import pytest
import yaml

import qfleet
from qfleet.cluster import memory_budget
from qfleet.cluster.plan import load_env_spec
from qfleet.config import pymarl_keys
from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import encode_config
from qfleet.system import resources
from tests.support.cli import REPOSITORY_ROOT


def get_paper_hyperparameters(*overrides):
    config = qfleet.load_config(*overrides)
    learner = config.learner
    assert (learner.batch_size, learner.sync_episodes, config.actors.epsilon_steps) == (128, 200, 100_000)
    values = learner.lr, learner.td_lambda, learner.ensemble, learner.gamma, learner.hidden
    return learner.episodes_per_update, config.replay.capacity, *values


@pytest.mark.parametrize(
    ("env", "algo", "expected"),
    [
        ("smac/2s3z", "aeqmix", (8, 5000, 1e-3, 0.0, 8, 0.99, 64)),
        ("smac/corridor", "aqmix", (8, 5000, 1e-3, 0.4, 1, 0.99, 64)),
        ("smac/corridor", "eqmix", (8, 5000, 1e-3, 0.6, 8, 0.99, 64)),
        ("smacv2/zerg_10_vs_11", "aevdn", (4, 5000, 1e-3, 0.0, 8, 0.99, 64)),
        ("smacv2/zerg_20_vs_23", "aeqmix", (4, 5000, 1e-3, 0.2, 8, 0.99, 64)),
        ("skirmish/terran_5_vs_5", "qmix", (4, 5000, 1e-3, 0.4, 1, 0.99, 64)),
        ("smax/2s3z", "aeqmix", (8, 5000, 1e-3, 0.4, 8, 0.99, 64)),
        ("smax/smacv2_5_units", "aeqmix", (4, 5000, 1e-3, 0.2, 8, 0.99, 64)),
        ("grf/academy_corner", "aeqmix", (32, 2000, 5e-4, 0.8, 2, 0.999, 256)),
        ("grf/academy_corner", "vdn", (32, 2000, 5e-4, 0.8, 1, 0.999, 256)),
    ],
)
def test_env_and_algo_select_paper_defaults(env, algo, expected):
    assert get_paper_hyperparameters(f"env={env}", f"algo={algo}") == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algo=facmac", (2_000_000, 1, 32, 0.8, 1, 5e-4, "adam", 1e-7, 1.0, 0.5, 50_000, 200, False)),
        ("algo=aemaddpg", (2_000_000, 1, 32, 0.4, 8, 5e-4, "adam", 1e-7, 1.0, 0.5, 50_000, 200, False)),
        ("algo=ow_qmix", (10_050_000, 8, 128, 0.6, 1, 1e-3, "adam", 1e-8, 1.0, 1.0, 100_000, None, True)),
        ("algo=qtran", (10_050_000, 8, 128, 0.0, 1, 1e-3, "adam", 1e-8, 1.0, 1.0, 100_000, None, True)),
        ("algo=gvr", (10_050_000, 8, 128, 0.0, 1, 1e-3, "adam", 1e-8, 0.5, 1.0, 50_000, None, True)),
        (
            "algo=qplex preset=Classic",
            (10_050_000, 1, 32, 0.0, 1, 5e-4, "rmsprop", 1e-5, 1.0, 1.0, 50_000, None, True),
        ),
    ],
)
def test_algorithm_has_reference_defaults(overrides, expected):
    config = qfleet.load_config("env=smac/2s3z", *overrides.split())
    names = "episodes_per_update batch_size td_lambda ensemble lr optimiser optimiser_eps loss_scale"
    learner = [getattr(config.learner, name) for name in names.split()]
    others = config.actors.epsilon_start, config.actors.epsilon_steps, config.learner.sync_updates
    assert (config.steps, *learner, *others, config.env_args["state_last_action"]) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=vdn learner.mixers=2", "has no weights"),
        ("algo=qtran learner.mixer=vdn", "has no mixer"),
        ("algo=gvr learner.mixer=qplex", "qmix or vdn"),
        ("algo=facmac learner.bootstrap=min", "not of facmac"),
        ("algo=vdn learner.mixer_dropout=0.1", "needs QMIX's mixer"),
        ("algo=qmix learner.bootstrap=max", "larger than the ensemble"),
        ("algo=maddpg preset=classic", "for value-based methods"),
        ("preset=modern", "'paper' or 'classic'"),
        ("learner.gvr=true", "is a section"),
        ("gvr.alpha=0.1", "Did you mean 'learner.gvr.alpha'"),
        ("env=matrix/random seed=-1", "Bad value for 'seed'"),
        ("env=matrix/3x3 learner.start_action=3", "0 to 2"),
    ],
)
def test_setting_that_algorithm_cannot_use_is_rejected(overrides, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        load_env_spec(qfleet.load_config(*overrides.split()))


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("40k", 40_000),
        ("10M", 10**7),
        ("1e7", 10**7),
        ("10_000", 10_000),
        ("2.05m", 2_050_000),
        ("0100", 100),
    ],
)
def test_count_accepts_suffixes_and_exponents(text, steps):
    assert qfleet.load_config(f"steps={text}").steps == qfleet.load_config(steps=text).steps == steps


def test_sync_episodes_overrides_default_sync_updates_and_classic_selects_qmix():
    assert qfleet.load_config("algo=facmac", "learner.sync_episodes=50").learner.sync_updates is None
    assert qfleet.load_config("preset=classic").algo == "qmix"


def test_later_sources_override_earlier_ones_and_presets(tmp_path):
    path = tmp_path / "base.yaml"
    path.write_text("algo: qmix\nseed: 1\nlearner: {ensemble: 3, lr: 0.1}\n")
    config = qfleet.load_config(
        "seed=9", path, "learner.lr=2e-3", {"actors": {"count": 2}}, actors={"envs": 5}
    )
    assert (config.seed, config.learner.ensemble, config.learner.lr) == (1, 3, 2e-3)
    assert (config.actors.count, config.actors.envs) == (2, 5)


CANONICAL_YAML = (
    "env: smac/MMM2\nalgo: qmix\nout: here\nsteps: 2000000\nlearner:\n  lr: 0.001\n  device: cpu\n"
)


@pytest.mark.parametrize(
    "contents",
    [
        CANONICAL_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        b"\n# note\nENV: SMAC/mmm2  \n\nAlgo: QMIX\nout: here\nsteps: 2M\n"
        b"learner.lr: 1e-3\nLearner.Device: CPU\neval:\n",
        b'{"env": "smac/MMM2", "algo": "qmix", "out": "here", "steps": 2e6, '
        b'"learner": {"lr": "1e-3", "device": "cpu"}}',
    ],
)
def test_file_encoding_and_style_do_not_change_config(tmp_path, contents):
    (tmp_path / "saved.yaml").write_bytes(contents)
    assert qfleet.load_config(tmp_path / "saved.yaml") == qfleet.load_config(yaml.safe_load(CANONICAL_YAML))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learner:\n\tlr: 1\n", "line 2: indent with spaces"),
        ("seed: 1\nsteps: 5\nseed: 2\n", "line 3: 'seed' is given twice"),
        ("learner: {lr: 1}\nlearner.lr: 2\n", "line 2: 'learner.lr' is given twice"),
        ("seed: 1\nlearner.lr: 0,001\n", "line 2: '0,001' has a comma"),
        ("- seed\n", "key: value"),
        ("seed: !!python/name:os.system\n", "line 1: could not determine a constructor"),
        ("env_args: &a {again: *a}\n", "more than 32 deep"),
        pytest.param("#" * 2**21, "too large", id="large"),
    ],
)
def test_invalid_file_error_names_file(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(qfleet.ConfigError, match=rf"bad\.yaml.*{message}"):
        qfleet.load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("out", ["007", "1e3", "no", "a: b #c", "[x]", "lr=0.1"])
def test_out_is_parsed_as_string(tmp_path, out):
    (tmp_path / "run.yaml").write_text(f"out: {out}" if out[0] in "01nl" else f"out: '{out}'")
    assert qfleet.load_config(tmp_path / "run.yaml").out == out
    assert qfleet.load_config(f"out={out}").out == out


def test_env_args_round_trip_through_config_yaml(tmp_path):
    overrides = (
        "env_args.N=3",
        "env_args.rate=1e-3",
        "env_args.grid=[[1, 2]]",
        "env_args.Name='1e3'",
        "env_args.x.y=no",
    )
    config = qfleet.load_config("env=python/mine:Game", *overrides)
    expected = {"N": 3, "rate": 0.001, "grid": [[1, 2]], "Name": "1e3", "x": {"y": False}}
    assert expected.items() <= config.env_args.items()
    (tmp_path / "config.yaml").write_bytes(encode_config(config))
    assert qfleet.load_config(tmp_path / "config.yaml") == config


def test_pymarl_keys_map_to_existing_keys():
    assert set(pymarl_keys.PYMARL_KEY_MAP.values()) <= set(RunConfig.list_dotted_keys())


def test_memory_is_allocated_to_buffer_first_and_hint_is_valid():
    config = qfleet.load_config("env=skirmish/protoss_20_vs_23")
    spec = load_env_spec(config)
    estimate = memory_budget.estimate_memory(config, spec)
    required_bytes = math.ceil((estimate.buffer_bytes + estimate.overhead_bytes) / 0.9)

    def allocate_memory(available, *overrides, on_gpu=False):
        return memory_budget.allocate_memory(
            qfleet.load_config(f"env={config.env}", *overrides), spec, available, on_gpu
        )

    assert allocate_memory(required_bytes).cache_bytes == 0
    assert allocate_memory(required_bytes + 10**9).cache_bytes == pytest.approx(0.45e9, abs=1)
    assert allocate_memory(10**12).cache_bytes == estimate.max_buffer_bytes
    on_gpu = allocate_memory(required_bytes + 10**9, "learner.cache_bytes=60G", on_gpu=True)
    assert on_gpu.shard_bytes - allocate_memory(required_bytes).shard_bytes == pytest.approx(0.9e9, abs=1)
    with pytest.raises(qfleet.ConfigError, match=r"replay\.capacity to 4999 or less"):
        allocate_memory(required_bytes - 10)
    assert allocate_memory(required_bytes - 10, "replay.capacity=4999").cache_bytes < estimate.episode_bytes


@pytest.mark.parametrize("group", [".", "slurm/job_1"])
def test_cgroup_limits_apply(tmp_path, monkeypatch, group):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text("0::/slurm/job_1/step_0\n")
    (tmp_path / "slurm" / "job_1" / "step_0").mkdir(parents=True)
    for name, text in (
        ("cpu.max", "50000 100000"),
        ("memory.max", "9000"),
        ("memory.stat", "anon 1000\nfile 7"),
    ):
        (tmp_path / group / name).write_text(text)
    assert (resources.get_cpu_count(), resources.get_available_memory()) == (1, 8000)


@pytest.mark.parametrize(
    ("url", "expected"),
    [("redis://me:p@s%2Fs@host:1/2", "redis://host:1/2"), ("unix:///s?db=3&password=x", "unix:///s?db=3&")],
)
def test_stored_values_omit_redis_password(url, expected):
    assert qfleet.load_config(redis=url).get_stored_values()["redis"] == expected


def test_override_can_exceed_file_name_length():
    assert len(qfleet.load_config("env=python/a:b", f"env_args.grid={[0] * 200}").env_args["grid"]) == 200


def test_keys_page_is_up_to_date():
    generated = subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "scripts" / "write_keys.py"], capture_output=True, text=True
    )
    assert generated.stdout == (REPOSITORY_ROOT / "docs" / "keys.md").read_text(), "Run: make docs"
    assert [key for key in RunConfig.list_dotted_keys() if f"`{key}`" not in generated.stdout] == []
