"""The import hook, on files in the old generated format. test_real_clients.py loads the real ones."""

import importlib

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.internal import api_implementation

from qfleet.envs.starcraft.protocol_hook import install_hook
from tests.envs.starcraft.fakes import REPOSITORY_ROOT, call_in_subprocess


def write_old_module(directory, name, **contents):
    proto = FileDescriptorProto(name=f"s2clientprotocol/{name}.proto", package="old", **contents)
    (directory / f"{name}_pb2.py").write_text(
        "from google.protobuf import descriptor\n"
        "descriptor.Descriptor('Old', 'old.Old', None, None, [], [], [], [])\n"
        f"dict(serialized_pb=_b({repr(proto.SerializeToString())[1:]}))\n"
    )


def round_trip_message():
    with pytest.raises(TypeError):
        importlib.import_module("s2clientprotocol.outer_pb2")
    install_hook()
    player_class = importlib.import_module("s2clientprotocol.outer_pb2").Player
    race = player_class.FromString(player_class(race="Zerg").SerializeToString()).race
    return race, importlib.import_module("s2clientprotocol.inner_pb2").Zerg, api_implementation.Type()


def test_hook_loads_old_generated_code_with_upb_protobuf(tmp_path):
    directory = tmp_path / "s2clientprotocol"
    directory.mkdir()
    (directory / "__init__.py").touch()
    write_old_module(
        directory, "inner", enum_type=[{"name": "Race", "value": [{"name": "Zerg", "number": 2}]}]
    )
    field = {"name": "race", "number": 1, "type": FieldDescriptorProto.TYPE_ENUM, "type_name": ".old.Race"}
    messages = [{"name": "Player", "field": [field]}]
    write_old_module(directory, "outer", dependency=["s2clientprotocol/inner.proto"], message_type=messages)
    assert call_in_subprocess({"PYTHONPATH": f"{tmp_path}:{REPOSITORY_ROOT}"}, round_trip_message) == (
        2,
        2,
        "upb",
    )
