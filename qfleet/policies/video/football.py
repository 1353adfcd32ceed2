"""Renders a top-down view of Google Research Football."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from PIL import Image

from qfleet.envs.scenes import FootballScene, Point
from qfleet.policies.video.canvas import ALLY, ENEMY, PANEL, TEXT, WIDTH, Canvas, Renderer, blend_colors

_GRASS, _GRASS_STRIPE, _FIELD_LINE = (32, 84, 56), (36, 92, 60), (144, 184, 160)
_TEAMMATE = blend_colors(ALLY, PANEL, 0.35)
_TOUCHLINE_Y = 0.42
_Y_SCALE = 83.6 / 54.4
"""The engine's meters per unit of y, divided by its meters per unit of x."""
_FOOTER_HEIGHT = 34
_TRAIL_STEPS = 12


def make_renderer(scenes: Sequence[FootballScene]) -> Renderer:
    """Return the renderer of a football episode with one scene per step."""
    return Renderer(_FootballRenderer(scenes).render_frame, step_ms=100)


class _FootballRenderer:
    """Draws the whole field, or zooms in on the opponents' half if the ball never leaves it."""

    def __init__(self, scenes: Sequence[FootballScene]) -> None:
        self._scenes = scenes
        is_zoomed = all(scene.ball[0] > 0 for scene in scenes)
        self._center_x, self._scale = (0.26, 380.0) if is_zoomed else (0.0, 295.0)
        self._height = round(2 * _TOUCHLINE_Y * _Y_SCALE * self._scale) + 32
        self._background = self._draw_background()

    def render_frame(self, step: int, fraction: float) -> Image.Image:
        """Draw scene `step`. Football frames are not interpolated, so `fraction` is ignored."""
        canvas, scene = self._background.copy(), self._scenes[step]
        trail = [self._to_pixels(past.ball) for past in self._scenes[max(step - _TRAIL_STEPS, 0) : step + 1]]
        for recency, (a, b) in enumerate(pairwise(trail), _TRAIL_STEPS + 2 - len(trail)):
            canvas.draw_line(a, b, blend_colors(_GRASS, TEXT, 0.7 * recency / _TRAIL_STEPS), 2)
        for position in scene.right_team:
            canvas.draw_circle(self._to_pixels(position), 6, ENEMY, PANEL)
        for index, position in enumerate(scene.left_team):
            style = (7, ALLY, TEXT, 1.5) if index in scene.agent_indices else (6, _TEAMMATE, PANEL, 1)
            canvas.draw_circle(self._to_pixels(position), *style)
        canvas.draw_circle(trail[-1], 4, TEXT, PANEL)
        score = f"{scene.score[0]} : {scene.score[1]}"
        canvas.draw_text((WIDTH - 16, self._height + _FOOTER_HEIGHT / 2), score, TEXT, 15, "rm", "Sans-Bold")
        return canvas.to_image()

    def _to_pixels(self, position: Point) -> Point:
        x, y = position[0] - self._center_x, position[1] * _Y_SCALE
        return WIDTH / 2 + x * self._scale, self._height / 2 + y * self._scale

    def _draw_background(self) -> Canvas:
        canvas, to_pixels = Canvas(self._height + _FOOTER_HEIGHT, _GRASS), self._to_pixels
        for stripe in range(-10, 10, 2):
            canvas.draw_rectangle(
                to_pixels((stripe / 10, -_TOUCHLINE_Y)),
                to_pixels(((stripe + 1) / 10, _TOUCHLINE_Y)),
                _GRASS_STRIPE,
            )
        canvas.draw_circle(to_pixels((0, 0)), 0.168 * self._scale, None, _FIELD_LINE)
        for side in -1, 1:
            for inner_x, half_width in (0, _TOUCHLINE_Y), (0.697, 0.241), (0.899, 0.11):
                canvas.draw_rectangle(
                    to_pixels((side * inner_x, -half_width)), to_pixels((side, half_width)), None, _FIELD_LINE
                )
            canvas.draw_rectangle(
                to_pixels((side, -0.044)),
                to_pixels((side * 1.04, 0.044)),
                blend_colors(_GRASS, TEXT, 0.2),
                TEXT,
            )
            canvas.draw_circle(to_pixels((side * 0.798, 0)), 1.5, _FIELD_LINE)
        canvas.draw_rectangle((0, self._height), (WIDTH, canvas.height), PANEL)
        markers = {
            "agents": (6, ALLY, TEXT),
            "teammates": (6, _TEAMMATE, None),
            "opponents": (6, ENEMY, None),
        }
        canvas.draw_legend(
            self._height + _FOOTER_HEIGHT / 2,
            [
                (name, partial(canvas.draw_circle, radius=r, fill=fill, outline=outline))
                for name, (r, fill, outline) in markers.items()
            ],
        )
        return canvas
