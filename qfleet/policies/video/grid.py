"""Renders the predator-prey grid."""

from collections.abc import Sequence
from functools import partial

from PIL import Image

from qfleet.envs.scenes import Cell, GridScene, Point
from qfleet.policies.video.canvas import (
    ALLY,
    BACKGROUND,
    ENEMY,
    GOLD,
    LINE,
    PANEL,
    TEXT,
    WIDTH,
    Canvas,
    Color,
    Renderer,
    blend_colors,
    interpolate_points,
)

_GRID_PIXELS = 400
_FOOTER_HEIGHT = 40


def _draw_predator(canvas: Canvas, radius: float, center: Point, color: Color = ALLY) -> None:
    canvas.draw_polygon(center, radius * 1.15, 4, 0, color, blend_colors(color, TEXT, 0.6))


def _draw_prey(canvas: Canvas, radius: float, center: Point, color: Color = ENEMY) -> None:
    canvas.draw_circle(center, radius * 0.75, color, blend_colors(color, TEXT, 0.6))


def make_renderer(scenes: Sequence[GridScene]) -> Renderer:
    """Return the renderer of a grid episode. The predators and prey of a capture turn gold in its step."""
    size, left = scenes[0].size, (WIDTH - _GRID_PIXELS) / 2
    cell_size, background = _GRID_PIXELS / size, Canvas(_GRID_PIXELS + _FOOTER_HEIGHT, PANEL)
    background.draw_rectangle((left, 0), (left + _GRID_PIXELS, _GRID_PIXELS), BACKGROUND)
    for offset in (index * cell_size for index in range(size + 1)):
        background.draw_line((left + offset, 0), (left + offset, _GRID_PIXELS), LINE)
        background.draw_line((left, offset), (left + _GRID_PIXELS, offset), LINE)
    markers = {
        "predators": partial(_draw_predator, background, 6),
        "prey": partial(_draw_prey, background, 7),
        "a catch": partial(_draw_prey, background, 7, color=GOLD),
    }
    background.draw_legend(_GRID_PIXELS + _FOOTER_HEIGHT / 2, list(markers.items()))

    def to_pixels(cell: Cell) -> Point:
        return left + (cell[1] + 0.5) * cell_size, (cell[0] + 0.5) * cell_size

    def render_frame(step: int, fraction: float) -> Image.Image:
        canvas, before, after = background.copy(), scenes[max(step - 1, 0)], scenes[step]
        groups = (_draw_prey, before.prey, after.prey), (_draw_predator, before.predators, after.predators)
        for draw_entity, old_cells, new_cells in groups:
            for old, new in zip(old_cells, new_cells, strict=True):
                if old and new:
                    draw_entity(
                        canvas, 0.36 * cell_size, interpolate_points(to_pixels(old), to_pixels(new), fraction)
                    )
                elif old:
                    draw_entity(canvas, 0.36 * cell_size, to_pixels(old), GOLD)
        return canvas.to_image()

    return Renderer(render_frame, step_ms=320 if len(scenes) < 60 else 160, max_frames=120)
