"""The planning methods of each `Runtime`, and the Ray runtime's attribute and environment overrides."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import qfleet
from qfleet.cluster.ray_runtime.overrides import override_attribute, override_environment
from qfleet.cluster.resources import ResourceAllocation
from qfleet.cluster.runtime import get_runtime

LEARNER, SHARD, ACTOR = {"CPU": 4.0}, {"CPU": 0.5}, {"CPU": 1.0}
PLANNING_SCRIPT = """
import sys, qfleet
from qfleet.cluster.plan import make_plan
for runtime in "ray", "serial":
    make_plan(qfleet.load_config("env=matrix/3x3", "learner.device=cpu", runtime=runtime))
print(sorted({"ray", "redis", "torch"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    ("name", "expected_workers", "expected_limits", "expected_bundles", "expected_warning_count"),
    [
        ("serial", (0, 0), [8], [LEARNER], 0),
        ("ray", (3, 2), [4, 3, 3], [{}, LEARNER, SHARD, SHARD, ACTOR], 1),
    ],
)
def test_runtime_plans_workers_limits_and_bundles(
    name, expected_workers, expected_limits, expected_bundles, expected_warning_count
):
    overrides = "actors.count=3", "actors.envs=4", "actors.max_lead=10", "replay.shards=2"
    config = qfleet.load_config(*overrides, "learner.episodes_per_update=8", runtime=name)
    runtime, allocation = get_runtime(config), ResourceAllocation(LEARNER, SHARD, ACTOR, 4, 10**10)
    assert runtime.count_workers(config) == expected_workers
    assert [assignment.max_in_flight for assignment in runtime.assign_actors(config)] == expected_limits
    assert runtime.get_bundles(config, allocation) == expected_bundles
    assert len(runtime.validate_config(config)) == expected_warning_count


def test_planning_imports_no_ray_redis_or_torch():
    result = subprocess.run([sys.executable, "-c", PLANNING_SCRIPT], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr


def test_overrides_are_reverted_after_an_error():
    target, original_environment = SimpleNamespace(value=1), dict(os.environ)

    def raise_inside_overrides():
        with override_environment({"PATH": "override"}), override_attribute(target, "value", 2):
            os.environ["QFLEET_TEST_ADDED"] = "1"
            raise RuntimeError(f"{os.environ['PATH']} {target.value}")

    with pytest.raises(RuntimeError, match="override 2"):
        raise_inside_overrides()
    assert (dict(os.environ), target.value) == (original_environment, 1)
