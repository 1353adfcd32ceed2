"""Import paths in a format-1 config resolve to the modules' current locations."""

from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

import qfleet

FORMAT_1_CONFIG = Path(__file__).parents[1] / "data/run-format-1/config.yaml"


@pytest.mark.parametrize(
    ("key", "stored_path"),
    [
        ("mixer", "qfleet.learner.mixers:QplexMixer"),
        ("agent", "qfleet.learner.agent:GruAgent"),
        ("target", "qfleet.learner.targets:q_lambda"),
    ],
)
def test_stored_import_path_resolves(key, stored_path):
    values = yaml.safe_load(FORMAT_1_CONFIG.read_text())
    values["learner"] |= {key: stored_path, "start_action": None}
    import_path = getattr(qfleet.load_config(values).learner, key)
    assert resolve_name(import_path).__name__ == stored_path.partition(":")[2]
