"""Credentials are removed from settings and text, and other values are kept."""

import pytest

from qfleet.core.redaction import redact_text, redact_values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"env_args.api_key": "x"}, {"env_args.api_key": "***"}),
        ({"server": {"Password": 12345678, "port": 1}}, {"server": {"Password": "***", "port": 1}}),
        (
            {"credentials": {"id": "x"}, "accessToken": ["x"]},
            {"credentials": {"id": "***"}, "accessToken": ["***"]},
        ),
        ({"service_key": "a1b2c3d4e5f6g7h8i9j0"}, {"service_key": "***"}),
        ({"url": "https://me:a/b#c@host/x?token=y&z=1"}, {"url": "https://***@host/x?token=***&z=1"}),
    ],
)
def test_redact_values_replaces_credentials(values, expected):
    assert redact_values(values) == expected


def test_redact_values_keeps_env_arguments():
    values = {
        "key": "lbforaging:Foraging-8x8-2p-2f-coop-v3",
        "state_key": "state",
        "secret": 3,
        "compass": "north",
    }
    values |= {"n_tokens": 1_000_000, "use_token": True, "out": "s3://bucket/run@2", 0: {0.5: None}}
    assert redact_values(values) == values


def test_redact_text_removes_credentials_in_settings():
    settings = {"env_args": {"api_key": "abcdef123"}, "redis": "redis://:pass%2Fword@host:1"}
    assert redact_text("Rejected abcdef123 and pass/word.", settings) == "Rejected *** and ***."
