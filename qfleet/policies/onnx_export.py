"""`qfleet export`: writes the ONNX model, its description and a usage example to one directory."""

import hashlib
from functools import partial
from importlib import resources
from pathlib import Path

from qfleet.core.errors import raise_as_config_error
from qfleet.policies import onnx_graph
from qfleet.policies.loading import TrainedRun
from qfleet.policies.output_file import OutputFile, encode_env_args, encode_json, parse_json_object
from qfleet.runs.directory import MAX_JSON_BYTES, RunDirectory

MODEL_FILE, DESCRIPTION_FILE, EXAMPLE_FILE = "policy.onnx", "policy.json", "example.py"
_PRODUCER = "qfleet"


def _compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_description_file(data: bytes) -> bool:
    return parse_json_object(data).get("producer") == _PRODUCER


def _is_listed_in(description: bytes, data: bytes) -> bool:
    """Return whether `description`, the contents of a `policy.json`, has the SHA-256 digest of `data`."""
    return _compute_sha256(data).encode() in description


def export_policy(run: TrainedRun, output_directory: str | Path) -> str:
    """Export the policy of `run`, and return the location of `output_directory`.

    A previous export is replaced, unless one of its files has been modified.
    """
    storage = RunDirectory(output_directory).storage
    description_file = OutputFile(storage, DESCRIPTION_FILE, _is_description_file)
    with raise_as_config_error():
        previous_description = (
            storage.read(DESCRIPTION_FILE, MAX_JSON_BYTES) if storage.exists(DESCRIPTION_FILE) else b""
        )
    files = {
        name: OutputFile(storage, name, partial(_is_listed_in, previous_description))
        for name in (MODEL_FILE, EXAMPLE_FILE)
    }
    contents = {
        MODEL_FILE: onnx_graph.build_onnx_model(run),
        EXAMPLE_FILE: resources.read_binary(__package__, EXAMPLE_FILE),
    }
    for name, file in files.items():
        file.write(contents[name])
    description = {
        "producer": _PRODUCER,
        "format": 1,
        **run.get_provenance(),
        "env_args": encode_env_args(run.config),
        "opset": onnx_graph.OPSET,
        "inputs": {name: spec._asdict() for name, spec in onnx_graph.get_input_specs(run).items()},
        "outputs": {name: spec._asdict() for name, spec in onnx_graph.get_output_specs(run).items()},
        "sha256": {name: _compute_sha256(data) for name, data in contents.items()},
    }
    description_file.write(encode_json(description))
    return storage.location
