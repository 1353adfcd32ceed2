"""Renders the images or the text that a custom environment's `render` returned."""

import io
from collections.abc import Sequence

from PIL import Image, ImageOps

from qfleet.envs.scenes import ImageScene, TextScene
from qfleet.policies.video.canvas import BACKGROUND, PANEL, TEXT, WIDTH, Canvas, Renderer, load_font

_MAX_HEIGHT = 560
_PADDING = 24
_LINE_SPACING = 1.2
_FONT_SIZE_RANGE = (4, 36)


def _get_step_ms(step_count: int) -> int:
    return 500 if step_count < 15 else 200 if step_count < 60 else 80


def make_image_renderer(scenes: Sequence[ImageScene]) -> Renderer:
    """Return a renderer that scales each image to fit, with nearest-neighbor sampling for small ones."""
    width, height = Image.open(io.BytesIO(scenes[0].png)).size
    size = WIDTH, max(min(round(WIDTH * height / width), _MAX_HEIGHT), 1)
    resampling = Image.Resampling.NEAREST if size[1] >= 2 * height else Image.Resampling.BILINEAR

    def render_frame(step: int, fraction: float) -> Image.Image:
        return ImageOps.pad(Image.open(io.BytesIO(scenes[step].png)), size, resampling, PANEL)

    return Renderer(render_frame, _get_step_ms(len(scenes)))


def make_text_renderer(scenes: Sequence[TextScene]) -> Renderer:
    """Return a renderer that uses the largest font size at which every step's text fits."""
    pages = [scene.text.expandtabs().splitlines() for scene in scenes]
    row_count = max(1, *map(len, pages))
    width = (
        max([1, *(len(line) for page in pages for line in page)])
        * load_font(100, "SansMono").getlength("M")
        / 100
    )
    max_font_size = min(
        (WIDTH - 2 * _PADDING) / width, (_MAX_HEIGHT - 2 * _PADDING) / row_count / _LINE_SPACING
    )
    size = min(max(int(max_font_size), _FONT_SIZE_RANGE[0]), _FONT_SIZE_RANGE[1])
    left = max((WIDTH - width * size) / 2, _PADDING)

    def render_frame(step: int, fraction: float) -> Image.Image:
        canvas = Canvas(min(round(row_count * size * _LINE_SPACING) + 2 * _PADDING, _MAX_HEIGHT), BACKGROUND)
        for row, line in enumerate(pages[step]):
            canvas.draw_text(
                (left, _PADDING + row * size * _LINE_SPACING), line, TEXT, size, "la", "SansMono"
            )
        return canvas.to_image()

    return Renderer(render_frame, _get_step_ms(len(scenes)))
