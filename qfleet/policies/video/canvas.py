"""Anti-aliased drawing primitives and the color palette of the GIFs."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image, ImageDraw, ImageFont

from qfleet.envs.scenes import Point

Color = tuple[int, int, int]

WIDTH = 640
PANEL, BACKGROUND, LINE = (12, 16, 24), (20, 28, 40), (36, 44, 60)
TEXT, MUTED = (232, 236, 244), (136, 148, 168)
ALLY, ENEMY = (72, 164, 252), (252, 116, 88)
GREEN, GOLD = (92, 220, 140), (252, 208, 88)

_SUPERSAMPLING = 2
"""Pillow does not anti-alias shapes, so they are drawn this many times larger and then downsampled."""


class Renderer(NamedTuple):
    """The drawing function and the timing of one episode's frames."""

    render_frame: Callable[[int, float], Image.Image]
    """Maps `(step, fraction)` to an image that is `WIDTH` pixels wide. Step 0 is the reset.

    `fraction`, in (0, 1], interpolates from the previous step's scene to that of `step`.
    """
    step_ms: int
    """Display time of one step."""
    max_frames: int = 0
    """Frames are interpolated within steps only while the total number stays within this limit."""


@cache
def load_font(size: float, face: str = "Sans") -> ImageFont.FreeTypeFont:
    """Load a DejaVu font from matplotlib's data directory, without the slow import of matplotlib."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    font_path = Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / f"DejaVu{face}.ttf"
    return ImageFont.truetype(font_path, size, layout_engine=ImageFont.Layout.BASIC)


def blend_colors(a: Color, b: Color, fraction: float) -> Color:
    """Interpolate linearly from color `a` (`fraction` 0) to color `b` (`fraction` 1)."""
    red, green, blue = (round(x + (y - x) * fraction) for x, y in zip(a, b, strict=True))
    return red, green, blue


def interpolate_points(a: Point, b: Point, fraction: float) -> Point:
    """Interpolate linearly from point `a` (`fraction` 0) to point `b` (`fraction` 1)."""
    return a[0] + (b[0] - a[0]) * fraction, a[1] + (b[1] - a[1]) * fraction


def _scale_points(*points: Point) -> list[Point]:
    return [(x * _SUPERSAMPLING, y * _SUPERSAMPLING) for x, y in points]


class Canvas:
    """A supersampled image, `WIDTH` pixels wide. Positions and sizes are in pixels of the final image."""

    def __init__(self, height: int, color: Color = BACKGROUND, *, image: Image.Image | None = None) -> None:
        self.height = height
        self._image = image or Image.new("RGB", (WIDTH * _SUPERSAMPLING, height * _SUPERSAMPLING), color)
        self._draw = ImageDraw.Draw(self._image)

    def copy(self) -> Self:
        """Return an independent copy."""
        return type(self)(self.height, image=self._image.copy())

    def to_image(self) -> Image.Image:
        """Return the image, downsampled to its final size."""
        return self._image.reduce(_SUPERSAMPLING)

    def draw_line(self, a: Point, b: Point, color: Color, width: float = 1) -> None:
        """Draw a line from `a` to `b`."""
        self._draw.line(_scale_points(a, b), color, round(width * _SUPERSAMPLING))

    def draw_rectangle(
        self, a: Point, b: Point, fill: Color | None, outline: Color | None = None, width: int = 1
    ) -> None:
        """Draw the rectangle with opposite corners `a` and `b`."""
        (left, right), (top, bottom) = sorted((a[0], b[0])), sorted((a[1], b[1]))
        self._draw.rectangle(
            _scale_points((left, top), (right, bottom)), fill, outline, width * _SUPERSAMPLING
        )

    def draw_circle(
        self, center: Point, radius: float, fill: Color | None, outline: Color | None = None, width: float = 1
    ) -> None:
        """Draw a circle. `width` is that of the outline."""
        self._draw.circle(
            _scale_points(center)[0], radius * _SUPERSAMPLING, fill, outline, round(width * _SUPERSAMPLING)
        )

    def draw_polygon(
        self, center: Point, radius: float, side_count: int, heading: float, fill: Color, outline: Color
    ) -> None:
        """Draw a regular polygon with one vertex in the direction `heading`, in radians."""
        angles = [heading + math.tau * vertex / side_count for vertex in range(side_count)]
        vertices = _scale_points(
            *(
                (center[0] + radius * math.cos(angle), center[1] + radius * math.sin(angle))
                for angle in angles
            )
        )
        self._draw.polygon(vertices, fill)
        self._draw.line([*vertices, *vertices[:2]], outline, _SUPERSAMPLING, joint="curve")

    def draw_cross(self, center: Point, radius: float, color: Color, width: float = 2) -> None:
        """Draw a diagonal cross that extends `radius` along each axis."""
        for dy in (-radius, radius):
            self.draw_line(
                (center[0] - radius, center[1] - dy), (center[0] + radius, center[1] + dy), color, width
            )

    def draw_text(
        self,
        position: Point,
        text: str,
        color: Color = TEXT,
        size: float = 13,
        anchor: str = "mm",
        face: str = "Sans",
    ) -> None:
        """Draw `text` at `position`. `anchor` is a Pillow text anchor, and `face` a DejaVu face."""
        self._draw.text(
            _scale_points(position)[0], text, color, load_font(size * _SUPERSAMPLING, face), anchor
        )

    def draw_legend(self, y: float, entries: Sequence[tuple[str, Callable[[Point], None]]]) -> None:
        """Draw a centered legend at `y`. Each entry is a label and a function that draws its marker."""
        widths = [load_font(12).getlength(name) + 34 for name, _ in entries]
        x = (WIDTH - sum(widths)) / 2 + 14
        for (name, draw_marker), width in zip(entries, widths, strict=True):
            draw_marker((x, y))
            self.draw_text((x + 12, y), name, MUTED, 12, "lm")
            x += width
