"""Tests of SMACv2's scenario names and specs."""

import pytest

from qfleet.core.errors import ConfigError
from qfleet.envs.smac_scenarios import SCENARIOS, parse_scenario

# As SMACv2's client reports them: n_actions, and (obs_size, state_size) for protoss and for the other races.
CLIENT_SIZES = {
    "5_vs_5": (11, (92, 130), (82, 120)),
    "10_vs_10": (16, (182, 310), (162, 290)),
    "10_vs_11": (17, (191, 327), (170, 306)),
    "20_vs_20": (26, (362, 820), (322, 780)),
    "20_vs_23": (29, (389, 901), (346, 858)),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_spec_matches_smacv2_client(name):
    race, team_sizes = name.split("_", 1)
    n_actions, protoss_sizes, other_sizes = CLIENT_SIZES[team_sizes]
    spec = parse_scenario(name).spec
    assert (spec.n_actions, spec.episode_limit) == (n_actions, 200)
    assert (spec.obs_size, spec.state_size) == (protoss_sizes if race == "protoss" else other_sizes)


def test_only_terran_has_a_target_action_for_each_ally():
    assert parse_scenario("terran_7_vs_3").spec.n_actions == 13
    assert parse_scenario("zerg_7_vs_3").spec.n_actions == 9


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("protos_7_vs_9", "Did you mean 'protoss_7_vs_9'"),
        ("zerg_10v11", "Did you mean 'zerg_10_vs_11'"),
        ("zerg_0_vs_5", "1 to 64 units"),
        ("zerg_5_vs_65", "1 to 64 units"),
    ],
)
def test_parse_scenario_rejects_invalid_name(name, message):
    with pytest.raises(ConfigError, match=message):
        parse_scenario(name)
