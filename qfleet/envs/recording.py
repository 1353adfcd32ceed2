"""Scene recording in the worker process. `pools.scene_file` references the wrapper by its import path."""

import os
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_text
from qfleet.envs.interface import EnvDescriptor, Environment, Step
from qfleet.envs.pools.scene_file import SceneResult
from qfleet.envs.registry import CUSTOM_FAMILIES, make_worker_env
from qfleet.envs.scenes import Renderable

_RENDER_MODES = ("rgb_array", "ansi")


class SceneRecordingWrapper:
    """An `Environment` that writes its scene to `scene_path` after each reset and step."""

    def __init__(self, descriptor_fields: dict[str, Any], scene_path: str) -> None:
        os.environ["SDL_VIDEODRIVER"] = "dummy"  # Prevents pygame from opening a window.
        self._descriptor, self._scene_path = EnvDescriptor(**descriptor_fields), Path(scene_path)
        self._env = _make_renderable_env(self._descriptor)
        self.spec = self._env.spec

    def reset(self, seed: int) -> Step:
        """Reset the wrapped environment, and write its scene."""
        step = self._env.reset(seed)
        self._write_scene()
        return step

    def step(self, actions: NDArray[np.int64]) -> Step:
        """Step the wrapped environment, and write its scene."""
        step = self._env.step(actions)
        self._write_scene()
        return step

    def close(self) -> None:
        """Close the wrapped environment."""
        self._env.close()

    def _write_scene(self) -> None:
        assert isinstance(self._env, Renderable)
        try:
            result = SceneResult(scene=self._env.get_scene())
        except Exception as error:
            cause = (
                error if isinstance(error, ConfigError) else f"rendering failed.\n{traceback.format_exc()}"
            )
            message = f"{self._descriptor.name} cannot be rendered: {cause}".rstrip()
            result = SceneResult(error=redact_text(message, self._descriptor.args))
        self._scene_path.write_text(result.model_dump_json(), encoding="utf-8")


def _make_renderable_env(descriptor: EnvDescriptor) -> Environment:
    """Construct the environment. A custom one gets the first `render_mode` that its constructor accepts."""
    if descriptor.family_name in CUSTOM_FAMILIES and descriptor.args.get("render_mode") is None:
        for mode in _RENDER_MODES:
            with suppress(Exception):  # The signature does not show which modes are supported.
                return make_worker_env(replace(descriptor, args=descriptor.args | {"render_mode": mode}))
    return make_worker_env(descriptor)
