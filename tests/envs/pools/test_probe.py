"""Tests of reading a spec in a temporary worker process."""

import pytest

from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.base import SimulatorError, Timeouts
from qfleet.envs.pools.probe import probe_spec
from qfleet.envs.registry import resolve_env
from tests.support.faulty_env import FAULTY_ENV, read_leftover_resources


def test_probe_reads_spec_and_closes_env(tmp_path):
    env_config = resolve_env(FAULTY_ENV, {"limit": 7, "leak_directory": str(tmp_path)})
    assert env_config.family.load_spec(env_config, Timeouts()) == EnvSpec(2, 3, 4, 2, 7)
    assert list(tmp_path.glob("*.closed"))
    _, (temporary_directory,) = read_leftover_resources(tmp_path)
    assert not temporary_directory.exists()


@pytest.mark.parametrize(
    ("fault", "start_s", "message"),
    [
        ("raise", 60, "(?s)Traceback.*simulator broke"),
        ("segfault", 60, "SIGSEGV"),
        ("hang", 1, "start timeout"),
    ],
)
def test_probe_reports_failure(fault, start_s, message):
    with pytest.raises(SimulatorError, match=message):
        probe_spec(resolve_env(FAULTY_ENV, {"fault": fault, "when": "start"}), Timeouts(start_s=start_s))
