"""The documented functions keep their parameters, and the documented types their fields."""

import dataclasses
import inspect

import pytest

import qfleet

PARAMETERS = {
    "train": "sources resume progress trust_code settings",
    "resume": "run sources progress trust_code settings",
    "sweep": "file sources index progress trust_code settings",
    "forecast": "file sources trust_code settings",
    "load_config": "sources settings",
    "status": "run",
    "catalogue": "",
    "doctor": "env sources settings",
    "benchmark": "sources parts seconds settings",
    "analyze": "sources epsilon alpha margin picture settings",
    "evaluate": "run sources episodes weights seed save trust_code settings",
    "watch": "run sources out weights seed trust_code settings",
    "export": "run out weights trust_code",
    "load_policy": "run weights trust_code",
    "load_metrics": "run",
}
FIELDS = {
    "EnvSpec": "n_agents n_actions obs_size state_size episode_limit entities",
    "Step": "obs state available reward terminated truncated won",
    "Entities": "enemies allies healer_feature",
    "Block": "start count size first_action",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_function_has_documented_parameters(name):
    assert list(inspect.signature(getattr(qfleet, name)).parameters) == PARAMETERS[name].split()


def test_report_has_documented_keyword_parameters():
    assert list(inspect.signature(qfleet.report).parameters)[1:] == [
        "out",
        "at_step",
        "metric",
        "baseline",
        "ignore_keys",
    ]


@pytest.mark.parametrize("name", FIELDS)
def test_type_has_documented_fields(name):
    assert [field.name for field in dataclasses.fields(getattr(qfleet, name))] == FIELDS[name].split()
