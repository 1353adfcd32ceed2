"""The file through which a worker process passes its environment's scenes to the parent process."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from qfleet.core.errors import ConfigError
from qfleet.envs.interface import EnvDescriptor
from qfleet.envs.scenes import Scene

_WRAPPER_IMPORT_PATH = "qfleet.envs.recording:SceneRecordingWrapper"


class SceneResult(BaseModel):
    """The contents of the file: a scene, or the error that prevented rendering it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    scene: Scene | None = None
    error: str = ""
    """Passed as data, because an exception in the worker would only restart the environment."""


@dataclass(frozen=True)
class _RecordingDescriptor(EnvDescriptor):
    """Describes the wrapper, but has the wrapped environment's name for use in error messages."""

    @property
    def name(self) -> str:
        return EnvDescriptor(**self.args["descriptor_fields"]).name


def make_recording_descriptor(descriptor: EnvDescriptor, scene_path: Path) -> EnvDescriptor:
    """Return the descriptor of a wrapper that runs `descriptor` and writes each scene to `scene_path`."""
    args = {"descriptor_fields": asdict(descriptor), "scene_path": str(scene_path)}
    return _RecordingDescriptor("python", _WRAPPER_IMPORT_PATH, args)


def read_scene(scene_path: Path) -> Scene:
    """Return the scene in `scene_path`. Raises ConfigError if the worker could not render it."""
    result = SceneResult.model_validate_json(scene_path.read_bytes())
    if result.scene is None:
        raise ConfigError(result.error)
    return result.scene
