"""Conversion of the output of a custom environment's `render` method to a scene."""

import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from typing import Any

import numpy as np

from qfleet.core.errors import ConfigError
from qfleet.envs.scenes import ImageScene, Scene, TextScene

_EXPECTED_OUTPUT = "an RGB array [height, width, 3] or a string"
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def render_scene(env: Any) -> Scene:
    """Return the result of `env.render()` as a scene. If the result is None, use the text that it printed.

    The message of a ConfigError is a clause that follows "NAME cannot be rendered:".
    """
    if not callable(render := getattr(env, "render", None)):
        raise ConfigError(f"it has no `render` method. Define one that returns {_EXPECTED_OUTPUT}.")
    kwargs = {"mode": "rgb_array"} if "mode" in inspect.signature(render).parameters else {}
    output = None
    with redirect_stdout(io.StringIO()) as stdout, suppress(NotImplementedError):
        output = render(**kwargs)
    if output is None and not (output := stdout.getvalue()).strip():
        raise ConfigError(
            f"its `render` returned nothing. It should return {_EXPECTED_OUTPUT}. "
            "Some environments require env_args.render_mode."
        )
    return TextScene(_ANSI_ESCAPE.sub("", output)) if isinstance(output, str) else _encode_image(output)


def _encode_image(output: object) -> ImageScene:
    """Encode a grayscale, RGB or RGBA array. Bools, and floats with a maximum up to 1, are scaled by 255."""
    from PIL import Image

    pixels = np.asarray(output)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if not (is_image and pixels.size and pixels.dtype.kind in "buif"):
        actual = f"an array of shape {pixels.shape}" if pixels.ndim else f"a {type(output).__name__}"
        raise ConfigError(f"its `render` should return {_EXPECTED_OUTPUT}, but returned {actual}.")
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB").save(buffer, "PNG", compress_level=1)
    return ImageScene(buffer.getvalue())
