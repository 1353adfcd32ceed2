"""Runs with different code or simulator versions are not averaged."""

import json

import pytest

from qfleet.results.rendering import dataframes, notes
from qfleet.system.code_snapshot import CodeSnapshot
from tests.results.run_factories import get_run_counts, load_comparison, write_run

ENV, MIXER = "env=python/lab.game:Game", "learner.mixer=lab.mixer:Mixer"
TASK = "python/lab.game:Game"
SOURCES = {
    "lab": "from .game import Game\nfrom .mixer import Mixer\n",
    "lab.game": "from . import rewards\nimport shared\nclass Game:\n    reward = rewards.WIN\n",
    "lab.rewards": "WIN = 1\n",
    "lab.mixer": "from lab.layers import WIDTH\nclass Mixer:\n    width = WIDTH\n",
    "lab.layers": "WIDTH = 8\n",
    "lab.plots": "DPI = 100\n",
    "shared": "raise SystemExit('imported')\n",
}


def write_run_with_code(directory, *overrides, edits=None, **options):
    """Write a run whose code.zip has SOURCES, with the modules in `edits` replaced."""
    sources = SOURCES | (edits or {})
    modules = {
        name: (f"{directory}/{name}/__init__.py" if name == "lab" else f"{directory}/{name}.py", source)
        for name, source in sources.items()
    }
    write_run(directory, ENV, *overrides, **options)
    (directory / "code.zip").write_bytes(CodeSnapshot(modules).to_zip())
    return directory


def get_group_sizes(comparison):
    """Return, for each task, the sorted run counts of its methods."""
    return [sorted(methods.values()) for methods in get_run_counts(comparison).values()]


ONE_GROUP, TWO_TASKS, TWO_METHODS = [[2]], [[1], [1]], [[1, 1]]
EDITS = {
    "environment": ("lab.game", "\nGame.reward = -1", TWO_TASKS),
    "relative import": ("lab.rewards", "WIN = -1", TWO_TASKS),
    "other top-level module": ("shared", "SCALE = 2", TWO_TASKS),
    "mixer": ("lab.mixer", "\nMixer.width = 1", TWO_METHODS),
    "import of the mixer": ("lab.layers", "WIDTH = 9", TWO_METHODS),
    "unused module": ("lab.plots", "DPI = 300", ONE_GROUP),
    "comment and docstring": ("lab.game", '    """A docstring."""\n\n# A comment.\n', ONE_GROUP),
    "main block": ("lab.game", 'if __name__ == "__main__":\n    import lab.plots\n', ONE_GROUP),
}


@pytest.mark.parametrize(("module", "addition", "expected"), EDITS.values(), ids=EDITS)
def test_edit_separates_only_its_component(tmp_path, module, addition, expected):
    write_run_with_code(tmp_path / "a", MIXER)
    write_run_with_code(tmp_path / "b", MIXER, "seed=1", edits={module: SOURCES[module] + addition})
    comparison = load_comparison(tmp_path)
    assert get_group_sizes(comparison) == expected
    assert (f"differs in the module {module}." in " ".join(notes.iter_warnings(comparison))) == (
        expected != ONE_GROUP
    )


@pytest.mark.parametrize(
    ("game_source", "edited_module"),
    [
        ("import importlib\ndef Game(name):\n    return importlib.import_module(name)\n", "lab.plots"),
        ("from lab import Mixer\nclass Game:\n    size = Mixer.width\n", "lab.layers"),
        ("from lab.mixer import *\nclass Game:\n    size = WIDTH\n", "lab.layers"),
        ("Game = make(entry_point='lab.plots:Game')\n", "lab.plots"),
    ],
)
def test_indirect_import_separates_tasks(tmp_path, game_source, edited_module):
    edits = {"lab.game": game_source}
    write_run_with_code(tmp_path / "a", MIXER, edits=edits)
    write_run_with_code(tmp_path / "b", MIXER, "seed=1", edits=edits | {edited_module: "WIDTH = 1"})
    assert get_group_sizes(load_comparison(tmp_path)) == TWO_TASKS


def test_adding_a_mixer_to_the_env_package_does_not_split_the_task(tmp_path):
    write_run_with_code(tmp_path / "a", "algo=vdn", edits={"lab": "from .game import Game", "lab.mixer": ""})
    write_run_with_code(tmp_path / "b", MIXER)
    assert list(get_run_counts(load_comparison(tmp_path))) == [TASK]


def test_different_mixer_code_is_not_pooled_across_tasks(tmp_path):
    write_run_with_code(tmp_path / "a", MIXER)
    write_run_with_code(tmp_path / "b", MIXER, "env=smac/3m", edits={"lab.layers": "WIDTH = 9"})
    assert len(load_comparison(tmp_path).methods) == 2


def test_missing_or_corrupt_snapshot_is_not_merged(tmp_path):
    write_run_with_code(tmp_path / "intact")
    missing = [write_run(tmp_path / f"missing{seed}", ENV, f"seed={seed}") for seed in (1, 2)]
    (write_run_with_code(tmp_path / "corrupt", "seed=3") / "code.zip").write_bytes(b"PK")
    comparison = load_comparison(tmp_path)
    runs = dataframes.build_runs_frame(comparison).set_index("run")
    assert runs.loc["missing1", "task"] == f"{TASK} env_code=absent" != runs.loc["intact", "task"]
    assert runs.loc["corrupt", "status"] == "unreadable"
    assert "code.zip is missing or lacks the module in missing1; missing2" in " ".join(
        notes.iter_warnings(comparison)
    )
    assert "was not compared" in " ".join(notes.iter_remarks(load_comparison(*missing), None))


def test_failed_run_with_other_code_does_not_rename_the_task(tmp_path):
    write_run_with_code(tmp_path / "a")
    write_run_with_code(tmp_path / "b", edits={"lab.rewards": "WIN = ("}, status="failed")
    comparison = load_comparison(tmp_path)
    assert (comparison.scored_tasks, len(comparison.tasks)) == ([TASK], 2)


def test_ignored_code_key_merges_runs(tmp_path):
    write_run_with_code(tmp_path / "a")
    write_run_with_code(tmp_path / "b", "seed=1", edits={"lab.rewards": "WIN = 1.0"})
    assert get_run_counts(load_comparison(tmp_path, ignore_keys=["env_code"])) == {TASK: {"qmix": 2}}


def test_game_version_separates_tasks(tmp_path):
    for seed, game_version in enumerate(["4.6", "4.10", "4.10"]):
        path = write_run(tmp_path / str(seed), f"seed={seed}") / "summary.json"
        versions = {"starcraft2": game_version, "numpy": f"2.{seed}", "qfleet": f"0.{seed}"}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"versions": versions}))
    comparison = load_comparison(tmp_path)
    assert get_run_counts(comparison) == {
        "smac/2s3z starcraft2=4.6": {"qmix": 1},
        "smac/2s3z starcraft2=4.10": {"qmix": 2},
    }
    assert "differ in the qfleet version" in " ".join(notes.iter_remarks(comparison, None))
