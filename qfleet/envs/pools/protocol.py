"""The wire protocol between a worker process and its parent. Each request gets exactly one response.

A request is `1 + n_agents` int64 values: RESET and the seed, or STEP and the actions. A response is a HEADER,
with its type and body length, and a body: a record of `make_record_dtype(spec)`, or UTF-8 text.
"""

import struct

import numpy as np

from qfleet.core.specs import EnvSpec

RESET, STEP = range(2)

HEADER = struct.Struct("=II")
TIMESTEP, FINAL_TIMESTEP, SPEC, CONFIG_ERROR, CRASH = range(5)
"""The response types. The first two carry a record, and the last two an error message.

SPEC carries the spec as JSON, and is sent once at startup without a request.
"""


def make_record_dtype(spec: EnvSpec) -> np.dtype[np.void]:
    """Return the dtype of one row of a `StepBatch`, with the same field names. The floats come first."""
    return np.dtype(
        [
            ("obs", np.float32, (spec.n_agents, spec.obs_size)),
            ("state", np.float32, (spec.state_size,)),
            ("reward", np.float32),
            ("available", np.bool_, (spec.n_agents, spec.n_actions)),
            ("terminated", np.bool_),
            ("truncated", np.bool_),
            ("won", np.int8),
        ]
    )


def encode_text_response(response_type: int, text: str) -> bytes:
    """Return a response of `response_type` whose body is `text`."""
    body = text.encode(errors="backslashreplace")
    return HEADER.pack(response_type, len(body)) + body
