"""Named arrays in the safetensors format, for weights files and for the message that actors receive."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from qfleet.core.errors import CorruptDataError
from qfleet.protos.control_pb2 import Weights

Arrays = dict[str, NDArray[Any]]

WEIGHTS_FORMAT = 1
MAX_WEIGHTS_BYTES = 500 * 2**20
"""Size limit of one set of weights. An ensemble of 8 agent networks for protoss 20v23 has 2 MB."""
_DTYPES = {"F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8", "BOOL": "?"}


def serialize_arrays(arrays: Arrays, **metadata: int) -> bytes:
    """Return a safetensors file with `arrays`, `metadata` and the format version."""
    string_metadata = {name: str(value) for name, value in ({"format": WEIGHTS_FORMAT} | metadata).items()}
    return safetensors.numpy.save(arrays, string_metadata)


def deserialize_arrays(data: bytes) -> Arrays:
    """Parse a safetensors file. Raises CorruptDataError unless all arrays are finite and of known dtypes."""
    arrays: Arrays = {}
    try:
        for name, tensor in safetensors.deserialize(data):
            if tensor["dtype"] not in _DTYPES:
                raise CorruptDataError(f"the tensor {name!r} has the unsupported dtype {tensor['dtype']}")
            arrays[name] = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        if (format := read_metadata(data).get("format", 0)) > WEIGHTS_FORMAT:
            raise CorruptDataError(f"it has format {format}, and this qfleet reads up to {WEIGHTS_FORMAT}")
    except (safetensors.SafetensorError, ValueError) as error:
        raise CorruptDataError(f"it is not a safetensors file ({error})") from None
    check_finite(arrays)
    return arrays


def read_metadata(data: bytes) -> dict[str, int]:
    """Return the integer metadata of the safetensors file `data`."""
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    return {name: int(text) for name, text in metadata.items() if text.isdecimal()}


def check_finite(arrays: Arrays) -> None:
    """Raise CorruptDataError if any of `arrays` contains NaN or an infinity."""
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise CorruptDataError(f"the tensor {name!r} is not finite")


def encode_weights(arrays: Arrays, version: int) -> Weights:
    """Return `arrays` as a Weights message. `version` is the number of updates that produced them."""
    if (size := sum(array.nbytes for array in arrays.values())) > MAX_WEIGHTS_BYTES:
        raise CorruptDataError(
            f"The weights have {size:,} bytes, and the limit is {MAX_WEIGHTS_BYTES:,}. "
            "Lower learner.ensemble or learner.hidden."
        )
    return Weights(version=version, safetensors=safetensors.numpy.save(arrays))


def decode_weights(weights: Weights) -> Arrays:
    """Return the arrays of a Weights message. Raises CorruptDataError."""
    return deserialize_arrays(weights.safetensors)


def add_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    """Return `arrays` with `prefix` prepended to each name."""
    return {prefix + name: array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def hash_weights(arrays: Arrays) -> str:
    """Return the SHA-256 of the names, dtypes, shapes and contents of `arrays`, in hexadecimal."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}\n".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
