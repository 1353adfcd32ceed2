"""The command line: errors, exit codes and output."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from typer.testing import CliRunner

import qfleet
from qfleet.bench.report import format_recommendations
from qfleet.cli import app
from qfleet.config.run_config import RunConfig
from qfleet.system.storage import Storage
from tests.support import faulty_env
from tests.support.cli import CLI_COMMAND, SMALL_RUN_OVERRIDES, run_cli

SERIAL_OVERRIDES = [*SMALL_RUN_OVERRIDES, "runtime=serial", "steps=600", "eval.interval=300"]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("learner.batchsize=3", "Did you mean 'learner.batch_size'"),
        ("ensemble=3", "Did you mean 'learner.ensemble'"),
        ("algo=aeqmx", "Did you mean 'aeqmix'"),
        ("env=skirmish/protos_5_vs_5", "Did you mean 'protoss_5_vs_5'"),
        ("env=smax/2s3y", "Did you mean '2s3z'"),
        ("env=skirmsh/quickstart", "Did you mean 'skirmish'"),
        ("env=academy_corner", "Did you mean 'grf/academy_corner'"),
        ("env_args.step_dely=1", "Did you mean 'env_args.step_delay'"),
        ("t_max=100", "'t_max' is 'steps' here"),
        ("--config=qmix", "'config' is 'algo' here"),
        ("env_args.map_name=3m", "part of 'env' here"),
        ("missing.yaml", "Cannot read the config file 'missing.yaml'"),
        ("steps 100", "A setting is written key=value"),
        ("steps=", "has no value"),
        ("steps=0", "'steps': 0 should be greater than 0"),
        ("steps=1.5", "'steps'"),
        ("steps=1e999", "'steps'"),
        ("steps=true", "should be a number"),
        ("seed=-1", "'seed'"),
        ("learner.gamma=1.5", "less than or equal to 1"),
        ("learner.lr=nan", "finite"),
        ("learner.lr=inf", "finite"),
        ("learner.lr=0,001", "comma"),
        ("learner=3", "is a section"),
        ("runtime=mpi", "'ray' or 'serial'"),
        ("replay.capacity=8", "smaller than learner.batch_size"),
        ("actors.count=9 actors.max_lead=8", "could never start an episode"),
        ("replay.capacity=1G", "less than or equal to 1000000"),
        (
            "env=skirmish/zerg_20_vs_23 replay.capacity=1M",
            r"will not fit.* GB for the buffer.*Lower replay.capacity to \d+",
        ),
        ("redis=localhost", "redis://HOST:PORT"),
        ("redis=unix:///no/such/socket", "cannot be used"),
        ("out=gs://bucket/run", "local directory or s3://"),
        ("out=s3://bucket", "s3://BUCKET/PREFIX"),
        ("--resume", "needs out="),
        ("start_from=nowhere", "neither a run with a checkpoint nor"),
        ("out=/dev/null/run", "Cannot write"),
        ("env=python/nowhere:Game", "nowhere"),
    ],
)
def test_invalid_config_exits_with_2_before_any_write(tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    result = invoke_cli("train", *overrides.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)
    assert list(tmp_path.iterdir()) == []


def test_train_prints_progress_lines_and_never_overwrites_a_run(tmp_path):
    out = tmp_path / "[bold]run"
    output = invoke_cli("train", *SERIAL_OVERRIDES, f"out={out}").stdout
    assert "proxy benchmark" in output
    assert str(out) in output
    assert re.search(r"/600 steps  wins \d+%  [\d,]+ steps/s  \d:\d\d:\d\d left\n", output)
    assert not re.search("[\x1b\r]", output)
    assert json.loads(invoke_cli("status", out, "--json").stdout) == qfleet.status(out)
    assert "finished" in invoke_cli("status", out).stdout

    expected_files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    second_result = invoke_cli("train", *SERIAL_OVERRIDES, f"out={out}")
    assert second_result.exit_code == 2
    assert "already contains a run" in second_result.stderr
    assert expected_files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert invoke_cli("status", tmp_path).output.endswith("1 finished\n")
    assert invoke_cli("status", tmp_path / "no run").exit_code == 2


def test_status_of_starting_run_is_not_reported_as_sweep(tmp_path, monkeypatch):
    def find_after_the_first_summary(storage, names):
        (tmp_path / "summary.json").write_text('{"status": "running", "updates": 0}')
        return find(storage, names)

    find = Storage.find_files
    monkeypatch.setattr(Storage, "find_files", find_after_the_first_summary)
    assert qfleet.status(tmp_path) == {"status": "running", "updates": 0, "processes": []}


def test_version_option_prints_package_version():
    assert re.fullmatch(r"qfleet \d+\.\d+\.\d+\n", invoke_cli("--version").stdout)


def test_train_shows_progress_bar_on_terminal(tmp_path):
    primary_fd, secondary_fd = pty.openpty()
    argv, output = [*CLI_COMMAND, "train", *SERIAL_OVERRIDES, f"out={tmp_path}"], b""
    with subprocess.Popen(
        argv, stdout=secondary_fd, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    ) as process:
        os.close(secondary_fd)
        with suppress(OSError):
            while chunk := os.read(primary_fd, 4096):
                output += chunk
    os.close(primary_fd)
    assert process.returncode == 0
    assert re.search(r"━.*wins \d+%.*steps/s.*left", output.decode())


def test_list_prints_only_valid_names():
    choices = json.loads(invoke_cli("list", "--json").stdout)
    names = [f"{name}/{s}" for name, family in choices["environments"].items() for s in family["scenarios"]]
    output = invoke_cli("list").stdout.split()
    assert {"aeqmix", "proxy", *names} <= set(output)
    required_args = {"matrix/custom": {"payoff": [[1, 0], [0, 2]]}}
    assert [qfleet.load_config(env=name, env_args=required_args.get(name)).env for name in names] == names


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["list"],
        ["list", "--keys"],
        ["train", "t_max=1"],
        ["train", "env=skirmish/zerg_20_vs_23", "replay.capacity=1M"],
    ],
)
def test_fast_commands_import_no_heavy_library(arguments):
    result = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "ray", "numba", "jax"} & imported


def test_list_keys_describes_every_key():
    entries = json.loads(invoke_cli("list", "--keys", "--json").stdout)
    descriptions = {entry["key"]: entry["description"] for entry in entries}
    assert descriptions.keys() > {*RunConfig.list_dotted_keys(), "sweep.retries"}
    assert all(descriptions.values())
    assert "\nlearner.lr = 0.001 *\n    Learning rate" in invoke_cli("list", "--keys").stdout


def test_doctor_checks_installation():
    result = invoke_cli("doctor")
    assert result.exit_code == 0
    assert all(name in result.stdout for name in ("GPU", "Redis", "gfootball", "smacv2"))


def test_doctor_checks_environment():
    result = invoke_cli("doctor", "skirmish/protoss_5_vs_5")
    assert result.exit_code == 0
    assert re.search(r"obs_size=92, state_size=130.*repeats.*steps/s.*GB", result.stdout, re.DOTALL)


@pytest.mark.parametrize(("fault", "cause"), [("nan", "finite"), ("shape", "shape"), ("mask", "agent 1")])
def test_doctor_reports_invalid_output(fault, cause):
    result = invoke_cli("doctor", faulty_env.FAULTY_ENV, f"env_args.fault={fault}", "env_args.when=reset")
    assert result.exit_code == 1
    assert cause in result.stdout.partition("failed")[2]


def test_doctor_detects_ignored_seed(tmp_path, monkeypatch):
    (tmp_path / "unseeded.py").write_text(
        "from tests.support.faulty_env import FaultyEnv\n"
        "class Game(FaultyEnv):\n"
        "    def reset(self, seed):\n"
        "        self.resets = vars(self).get('resets', 0) + 0.001\n"
        "        return super().reset(self.resets)\n"
    )
    monkeypatch.chdir(tmp_path)
    assert {check.name: check.status for check in qfleet.doctor("python/unseeded:Game")}[
        "seeding"
    ] == "failed"


def test_bench_measures_each_part_and_prints_recommendations():
    result = run_cli(
        "bench", *SMALL_RUN_OVERRIDES, "env=skirmish/quickstart", "runtime=serial", "--seconds", "0.2"
    )
    assert result.returncode == 0, result.stderr
    for part in "learner", "actor", "replay", "run":
        assert re.search(rf"^{part} .*[1-9][\d,]* steps/s", result.stdout, re.MULTILINE)
    assert re.search(r"actors.count=\d+.*10M steps will take", result.stdout, re.DOTALL)
    assert invoke_cli("bench", "--only", "lerner").exit_code == 2


def test_recommendations_follow_from_throughput():
    assert list(format_recommendations({"learner": 10_000, "actor": 300, "replay": 8000, "run": 1000})) == [
        "actors.count=34 saturates this learner, given enough CPU cores. Additional actors would be idle.",
        "replay.shards=3 is sufficient for this learner.",
        "10M steps will take about 2:46:40 as configured.",
        "With enough actors, 10M steps will take about 0:16:40.",
    ]


def test_constructor_error_prints_its_traceback(tmp_path):
    result = invoke_cli(
        "train",
        f"env={faulty_env.FAULTY_ENV}",
        "env_args.fault=raise",
        "env_args.when=start",
        f"out={tmp_path}",
    )
    assert result.exit_code == 1
    assert result.stderr.endswith("RuntimeError: the simulator broke\n")
    assert list(tmp_path.iterdir()) == []


def test_run_shorter_than_one_batch_prints_notice(tmp_path):
    assert "untrained" in invoke_cli("train", *SERIAL_OVERRIDES, "steps=20", f"out={tmp_path}").stderr
