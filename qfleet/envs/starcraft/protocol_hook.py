"""An import hook that loads `s2clientprotocol`, whose old generated code current protobuf rejects.

Each generated file embeds its serialized descriptor. The hook builds the module from that descriptor, as
current generated code does, so the process does not need protobuf's slow pure-Python implementation.
"""

import ast
import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

_DESCRIPTOR_PATTERN = re.compile(r"serialized_pb=(?:_b\(|b)('.*')")


class _DescriptorLoader(SourceFileLoader):
    """Builds a generated module from its embedded descriptor, without executing its code."""

    def exec_module(self, module: ModuleType) -> None:
        match = _DESCRIPTOR_PATTERN.search(Path(self.path).read_text())
        if match is None:  # The file is recent enough to load unmodified.
            super().exec_module(module)
            return
        serialized = ast.literal_eval("b" + match[1])
        for proto in descriptor_pb2.FileDescriptorProto.FromString(serialized).dependency:
            importlib.import_module(proto.removesuffix(".proto").replace("/", ".") + "_pb2")
        namespace = vars(module)
        namespace["DESCRIPTOR"] = descriptor = descriptor_pool.Default().AddSerializedFile(serialized)
        builder.BuildMessageAndEnumDescriptors(descriptor, namespace)
        builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, namespace)


class _ProtocolFinder:
    """A meta path finder that assigns `_DescriptorLoader` to the modules `s2clientprotocol.*_pb2`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: ModuleType | None = None) -> ModuleSpec | None:
        if not (name.startswith("s2clientprotocol.") and name.endswith("_pb2")):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _DescriptorLoader(name, spec.origin)
        return spec


def install_hook() -> None:
    """Add the hook to `sys.meta_path`. Call this before the first import of a client."""
    if _ProtocolFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ProtocolFinder)
