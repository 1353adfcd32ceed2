"""Tests of the validation of specs and steps."""

from dataclasses import replace

import numpy as np
import pytest

from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import Step
from qfleet.envs.pools.step_encoder import InvalidStepError, StepEncoder, validate_spec
from tests.support.faulty_env import INVALID_STEP_FIELDS, FaultyEnv


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "Step.obs: expected shape (2, 4), found (3,)."),
        ("ragged", "Step.obs: expected numbers of shape (2, 4)."),
        ("nan", "Step.state[1]: expected a finite float32, found nan."),
        ("huge", "Step.reward: expected a finite float32, found inf."),
        ("mask", "Step.available: expected at least one action for agent 1, found none."),
    ],
)
def test_encoder_error_names_invalid_field(fault, message):
    env = FaultyEnv()
    encoder = StepEncoder(env.spec)
    encoder.encode(env.reset(0), 0)
    with pytest.raises(InvalidStepError) as error_info:
        encoder.encode(replace(env.reset(0), **INVALID_STEP_FIELDS[fault]), 1)
    assert str(error_info.value).startswith(message)


def test_encoder_accepts_final_step_without_actions_except_after_reset():
    encoder = StepEncoder(FaultyEnv().spec)
    final_step = Step(np.zeros((2, 4)), np.zeros(2), np.zeros((2, 3)), terminated=True)
    encoder.encode(final_step, 1)
    with pytest.raises(InvalidStepError, match="after reset"):
        encoder.encode(final_step, 0)


def test_encoder_rejects_value_that_is_not_a_step():
    with pytest.raises(InvalidStepError, match="found tuple"):
        StepEncoder(FaultyEnv().spec).encode((1, 2), 1)


def test_validate_spec_requires_positive_integer_sizes():
    assert type(validate_spec(EnvSpec(np.int64(2), 3, 4, 2, 10)).n_agents) is int
    with pytest.raises(ConfigError, match=r"spec\.obs_size should be a positive integer, but is \(4,\)"):
        validate_spec(EnvSpec(2, 3, (4,), 2, 10))
