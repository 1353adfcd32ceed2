"""Parsing of sweep files, run names, resource allocation and dry runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import qfleet
from qfleet.envs.starcraft import install, smac_maps
from qfleet.sweeps.allocation import allocate_resources
from qfleet.sweeps.grid import read_sweep
from qfleet.sweeps.launch import load_env_specs
from tests.cli.test_cli import invoke_cli
from tests.support.cli import REPOSITORY_ROOT

CANONICAL_SWEEP = """\
base:
  env: smac/MMM2
  steps: 10000000
  learner:
    batch_size: 64
grid:
  algo: [qmix, aeqmix]
  learner.lr: [0.001, 0.0005]
"""


@pytest.fixture
def read_sweep_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_read(text, *overrides):
        (tmp_path / "sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_sweep("sweep.yaml", overrides)

    return write_and_read


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("*/sweeps/*.yaml")), ids=lambda path: path.stem)
def test_sweep_file_passes_dry_run_without_simulator(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SC2PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = invoke_cli("sweep", path, "--dry-run")
    assert result.exit_code == 0, result.output
    assert all(
        fragment in result.output for fragment in ("runs into", "cores", "GPUs", "GB", "Estimated time")
    )
    assert list(tmp_path.iterdir()) == []


def test_table_1_sweeps_cover_35_maps():
    tables = [
        read_sweep(path, []).runs.values() for path in sorted(REPOSITORY_ROOT.glob("deploy/sweeps/table1-*"))
    ]
    assert [(len({run.env for run in runs}), len(runs)) for runs in tables] == [(5, 50), (15, 90), (15, 90)]


def test_smac_specs_are_available_without_the_client():
    specs = {name: smac_maps.get_map_spec(name) for name in install.SMAC_MAPS}
    assert [(specs[name].obs_size, specs[name].state_size) for name in ("2s3z", "MMM2")] == [
        (80, 120),
        (176, 322),
    ]


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_SWEEP.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_SWEEP.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        "\nBASE:\n  Env: SMAC/mmm2\n\n  steps: 10M\n  Learner.Batch_Size: 64\n"
        "Grid:\n  learner:\n    LR:\n      - 1e-3\n      - 5e-4\n  algo: [QMIX, AEQMIX]\nsweep:\n",
        "base.env: smac/MMM2\nbase.steps: 1e7\nbase.learner.batch_size: 64\n"
        "grid.algo: [qmix,aeqmix]\ngrid.learner: [{lr: 1e-3}, {lr: 5e-4}]\n",
    ],
)
def test_equivalent_spellings_give_the_same_runs_and_names(read_sweep_text, content):
    assert read_sweep_text(content) == read_sweep_text(CANONICAL_SWEEP)
    assert next(iter(read_sweep_text(content).runs)) == "algo=qmix,learner.lr=0.001"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid:\n\tseed: [0]\n", "line 2: indent with spaces"),
        ("grid:\n  seed: [0]\n  Seed: [1]\n", "line 3: 'grid.seed' is given twice"),
        ("base:\n  learner: {lr: 1}\n  learner.lr: 2\n", "line 3: 'base.learner.lr' is given twice"),
        ("grid:\n  x:\n    - {seed: 1, seed: 2}\n", "line 3: 'seed' is given twice"),
        ("base:\n  learner.lr: 0,001\n", "line 2: '0,001' has a comma"),
        ("base:\n  steps: 1,5M\n", "line 2: '1,5M' has a comma"),
        ("base: {learner.gamma: 0,9}\n", "line 1: '0,9' has a comma"),
        ("grid:\n  learner.td_lambda: [0,4, 0,8]\n", "line 2: '0,4' has a comma"),
        ("grid:\n  learner.lr: [0,001]\n", "line 2: '0,001' has a comma"),
        ("", "no settings. Write lines"),
        ("sweep: {retries: 1}\n", "contains no setting under"),
        ("grids: {seed: [0]}\n", "Did you mean 'grid'"),
        ("seed: 1\n", "belongs under 'base' or 'grid'"),
        ("grid: {seed: 3}\n", "'grid.seed' must be a non-empty list"),
        ("grid: {seed: []}\n", "'grid.seed' must be a non-empty list"),
        ("grid: {out: [a, b]}\n", "'out' cannot vary"),
        ("grid: {seed: [0], x: [{seed: 1}]}\n", "both 'grid.seed' and 'grid.x'"),
        ("grid: {algo: [qmix, qmx]}\n", "the run with algo=qmx: .*Did you mean 'qmix'"),
        ("base: {algo: }\n", "'algo' has no value"),
        (
            f"grid: {{seed: {[*range(101)]}, steps: {[*range(1, 101)]}}}",
            "10,100 runs, and the limit is 10,000",
        ),
    ],
)
def test_invalid_sweep_file_error_names_the_file(read_sweep_text, text, message):
    with pytest.raises(qfleet.ConfigError, match=rf"sweep\.yaml.*{message}"):
        read_sweep_text(text)


def test_grid_couples_settings_and_overrides_take_precedence(read_sweep_text, tmp_path, monkeypatch):
    text = "grid:\n  seed: [0,1,2]\n  method: [{algo: qmix}, {algo: eqmix, learner: {ensemble: 4}}]\n"
    sweep = read_sweep_text(text)
    assert [(run.algo, run.learner.ensemble) for run in sweep.runs.values()] == [
        ("qmix", 1),
        ("eqmix", 4),
    ] * 3
    assert sweep.location == str(tmp_path / "runs" / "sweep")
    assert list(read_sweep_text(text, "seed=1").runs) == list(sweep.runs)[2:4]
    assert list(read_sweep_text(text, "grid.seed=[2, 3]").runs)[:2] == list(sweep.runs)[4:]
    monkeypatch.setenv("QFLEET_RUNS", "/srv/all/")
    assert read_sweep_text(text).runs["algo=qmix,seed=0"].out == "/srv/all/sweep/algo=qmix,seed=0"


def test_run_names_are_unique_and_sanitized(read_sweep_text):
    values = ["../up", "..-up", "a b", "a;b", "x" * 300, "x" * 301]
    names = list(
        read_sweep_text(yaml.safe_dump({"base": {"env": "python/a:b"}, "grid": {"env_args.x": values}})).runs
    )
    assert len(names) == 6
    assert all(len(name) < 200 and not set(name) & set("/ ;") for name in names)


def test_aws_allocation_shares_a_gpu_and_puts_only_actors_on_spot_nodes(monkeypatch):
    cluster = yaml.safe_load((REPOSITORY_ROOT / "deploy" / "cluster.yaml").read_text())
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setenv("QFLEET_SWEEP", cluster["metadata"]["profile"].split("'")[1])
    sweep = read_sweep(REPOSITORY_ROOT / "deploy" / "sweeps" / "table1-smacv2.yaml", [])
    sweep_allocation, nodes = (
        allocate_resources(sweep, load_env_specs(sweep)),
        cluster["available_node_types"],
    )

    def find_node_types(bundle):
        requests = [(name, amount) for name, amount in bundle.items() if name != "memory"]
        return [
            node_type
            for node_type, node in nodes.items()
            if all(node["resources"].get(name, 0) >= amount for name, amount in requests)
        ]

    for allocation in sweep_allocation.runs.values():
        assert [*map(find_node_types, [allocation.learner, allocation.shard, allocation.actor])] == [
            ["learners"]
        ] * 2 + [["actors"]]
        assert sweep_allocation.max_concurrent * allocation.gpus == 1


def test_slurm_template_runs_one_index(read_sweep_text, tmp_path, monkeypatch):
    read_sweep_text("base: {runtime: serial, env: matrix/3x3, steps: 100}\ngrid: {seed: [4, 5, 6]}\n")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    subprocess.run(
        ["bash", REPOSITORY_ROOT / "deploy" / "slurm.sbatch", "sweep.yaml", "out=array"], check=True
    )
    states = [(run["name"], run["status"]) for run in qfleet.status("array")["runs"]]
    assert states == [("seed=4", "queued"), ("seed=5", "finished"), ("seed=6", "queued")]
    assert "from 0 to 2" in invoke_cli("sweep", "sweep.yaml", "--index", "3").output
