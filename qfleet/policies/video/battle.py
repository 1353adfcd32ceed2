"""Renders battles: each unit with its health, shield and attack target."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from PIL import Image

from qfleet.envs.scenes import BattleScene, Point, Unit
from qfleet.policies.video.canvas import (
    ALLY,
    BACKGROUND,
    ENEMY,
    GOLD,
    GREEN,
    LINE,
    MUTED,
    PANEL,
    TEXT,
    WIDTH,
    Canvas,
    Color,
    Renderer,
    blend_colors,
    interpolate_points,
)

_SHAPES = ((0, 1.0), (3, 1.4), (6, 1.1), (4, 1.25), (5, 1.15), (8, 1.05))
"""For each unit type: the number of sides (0 for a circle), and a radius factor that equalizes areas."""
_MARGIN_CELLS = 1.3
_HEIGHT_RANGE = (300, 520)
_LARGE_BATTLE_UNITS = 20
"""Battles with more units get fewer interpolated frames, to limit the file size."""
_FOOTER_HEIGHT = 56
_MIN_RADIUS = 5.5
_SHIELD_COLOR = (180, 228, 252)


def _get_team_color(unit: Unit) -> Color:
    return ALLY if unit.is_ally else ENEMY


def _get_hit_points(unit: Unit) -> float:
    """Return the sum of the unit's health and shield fractions, or 0 if it is dead."""
    return unit.health + (unit.shield or 0) if unit.health else 0


def make_renderer(scenes: Sequence[BattleScene]) -> Renderer:
    """Return the renderer of a battle with one scene per step."""
    max_frames = 120 if len(scenes[0].units) <= _LARGE_BATTLE_UNITS else 60
    return Renderer(_BattleRenderer(scenes).render_frame, 320 if len(scenes) < 30 else 160, max_frames)


class _BattleRenderer:
    """Draws a fixed viewport that contains every position of every unit in the episode."""

    def __init__(self, scenes: Sequence[BattleScene]) -> None:
        self._scenes = scenes
        xs, ys = zip(*(unit.position for scene in scenes for unit in scene.units), strict=True)
        x_extent, y_extent = (max(axis) - min(axis) + 2 * _MARGIN_CELLS for axis in (xs, ys))
        self._height = round(min(max(WIDTH * y_extent / x_extent / 1.6, _HEIGHT_RANGE[0]), _HEIGHT_RANGE[1]))
        self._scale = min(WIDTH / x_extent, self._height / y_extent)
        self._center = (max(xs) + min(xs)) / 2, (max(ys) + min(ys)) / 2
        unit_types = sorted({unit.unit_type for unit in scenes[0].units})
        self._shapes = {
            unit_type: _SHAPES[index % len(_SHAPES)] for index, unit_type in enumerate(unit_types)
        }
        self._headings = self._compute_headings()
        self._background = self._draw_background(scenes[0].size)

    def render_frame(self, step: int, fraction: float) -> Image.Image:
        """Draw the units at `fraction` of the way from scene `step - 1` to scene `step`."""
        canvas, before, after = self._background.copy(), self._scenes[max(step - 1, 0)], self._scenes[step]
        pairs = list(zip(before.units, after.units, strict=True))
        positions = [
            self._to_pixels(interpolate_points(old.position, new.position, fraction)) for old, new in pairs
        ]
        units = after.units if fraction == 1 else before.units  # Damage is shown at the end of a step.
        for unit, position in zip(units, positions, strict=True):
            if not unit.health:
                canvas.draw_cross(
                    position,
                    0.55 * self._get_radius(unit),
                    blend_colors(BACKGROUND, _get_team_color(unit), 0.4),
                )
        attacks = [
            (new, position, after.units[new.target_index], positions[new.target_index])
            for (old, new), position in zip(pairs, positions, strict=True)
            if old.health and new.target_index is not None and before.units[new.target_index].health
        ]
        self._draw_attacks(canvas, attacks, fraction)
        for (old, new), unit, position, heading in zip(
            pairs, units, positions, self._headings[step], strict=True
        ):
            if fraction == 1 and _get_hit_points(new) < _get_hit_points(old):
                canvas.draw_circle(
                    position, 1.2 * self._get_radius(unit) + 2, None, blend_colors(BACKGROUND, GOLD, 0.7), 1.5
                )
            if unit.health:
                self._draw_body(
                    canvas, unit.unit_type, _get_team_color(unit), self._get_radius(unit), heading, position
                )
        for unit, position in zip(units, positions, strict=True):
            if unit.health:
                self._draw_health_and_shield_bars(canvas, unit, position)
        self._draw_team_summary(canvas, units)
        return canvas.to_image()

    def _to_pixels(self, position: Point) -> Point:
        east, north = position[0] - self._center[0], position[1] - self._center[1]
        return WIDTH / 2 + east * self._scale, self._height / 2 - north * self._scale

    def _get_radius(self, unit: Unit) -> float:
        return max(unit.radius * self._scale * 0.9, _MIN_RADIUS)

    def _compute_headings(self) -> list[list[float]]:
        """Return each unit's heading per step: toward its target, else its movement, else unchanged."""
        headings = [[0.0 if unit.is_ally else math.pi for unit in self._scenes[0].units]]
        for before, after in pairwise(self._scenes):
            headings.append(headings[-1].copy())
            for index, (old, new) in enumerate(zip(before.units, after.units, strict=True)):
                destination = (
                    new.position if new.target_index is None else after.units[new.target_index].position
                )
                if math.dist(old.position, destination) > 0.2:
                    headings[-1][index] = math.atan2(
                        old.position[1] - destination[1], destination[0] - old.position[0]
                    )
        return headings

    def _draw_background(self, size: Point) -> Canvas:
        canvas = Canvas(self._height + _FOOTER_HEIGHT, PANEL)
        canvas.draw_rectangle(self._to_pixels((0, 0)), self._to_pixels(size), BACKGROUND)
        spacing = 1 if self._scale > 30 else 2
        for x in range(0, int(size[0]) + 1, spacing):
            canvas.draw_line(
                self._to_pixels((x, 0)), self._to_pixels((x, size[1])), blend_colors(BACKGROUND, LINE, 0.7)
            )
        for y in range(0, int(size[1]) + 1, spacing):
            canvas.draw_line(
                self._to_pixels((0, y)), self._to_pixels((size[0], y)), blend_colors(BACKGROUND, LINE, 0.7)
            )
        canvas.draw_rectangle((0, self._height), (WIDTH, canvas.height), PANEL)
        legend_entries = [
            (unit_type, partial(self._draw_body, canvas, unit_type, MUTED, 5.5, 0))
            for unit_type in self._shapes
        ]
        canvas.draw_legend(self._height + 42, legend_entries)
        return canvas

    def _draw_body(
        self, canvas: Canvas, unit_type: str, color: Color, radius: float, heading: float, center: Point
    ) -> None:
        side_count, radius_factor = self._shapes[unit_type]
        if side_count:
            canvas.draw_polygon(
                center, radius * radius_factor, side_count, heading, color, blend_colors(color, TEXT, 0.6)
            )
        else:
            canvas.draw_circle(center, radius, color, blend_colors(color, TEXT, 0.6))
        if radius > 9:
            muzzle = (
                center[0] + 0.95 * radius * math.cos(heading),
                center[1] + 0.95 * radius * math.sin(heading),
            )
            canvas.draw_line(center, muzzle, blend_colors(color, PANEL, 0.6), 0.3 * radius)
            canvas.draw_circle(center, 0.4 * radius, blend_colors(color, PANEL, 0.6))

    def _draw_attacks(
        self, canvas: Canvas, attacks: list[tuple[Unit, Point, Unit, Point]], fraction: float
    ) -> None:
        """Draw a line for each attack, with a projectile that reaches the target at the end of the step."""
        projectiles = []
        for unit, start, target, end in attacks:
            color = GREEN if target.is_ally == unit.is_ally else _get_team_color(unit)
            canvas.draw_line(start, end, blend_colors(BACKGROUND, color, 0.5), 1.5)
            reach_fraction = max(1 - self._get_radius(target) / max(math.dist(start, end), 1), 0)
            tail, head = (
                interpolate_points(start, end, reach_fraction * max(fraction - 0.2, 0)),
                interpolate_points(start, end, reach_fraction * fraction),
            )
            projectiles.append((tail, head, blend_colors(color, TEXT, 0.35)))
        for projectile in projectiles:
            canvas.draw_line(*projectile, 3 if self._scale > 30 else 2)

    def _draw_health_and_shield_bars(self, canvas: Canvas, unit: Unit, center: Point) -> None:
        radius = self._get_radius(unit)
        half_width, bar_height = max(radius, 7), 4 if radius > 9 else 2
        left, bottom = center[0] - half_width, center[1] - 1.2 * radius - 4
        health_color = GREEN if unit.health > 0.5 else GOLD if unit.health > 0.25 else ENEMY
        for fill_fraction, color in (unit.health, health_color), (unit.shield, _SHIELD_COLOR):
            if fill_fraction is not None:
                canvas.draw_rectangle(
                    (left, bottom - bar_height),
                    (left + 2 * half_width, bottom),
                    blend_colors(LINE, MUTED, 0.2),
                )
                if fill_fraction:
                    canvas.draw_rectangle(
                        (left, bottom - bar_height), (left + 2 * half_width * fill_fraction, bottom), color
                    )
                bottom -= bar_height + 1

    def _draw_team_summary(self, canvas: Canvas, units: Sequence[Unit]) -> None:
        """Draw each team's number of living units, and its remaining fraction of the initial hit points."""
        y = self._height + 18
        for is_ally, name, color, direction in (True, "agents", ALLY, -1), (False, "enemies", ENEMY, 1):
            team = [unit for unit in units if unit.is_ally == is_ally]
            initial_hit_points = sum(
                _get_hit_points(unit) for unit in self._scenes[0].units if unit.is_ally == is_ally
            )
            inner_x, length = WIDTH / 2 + 6 * direction, 190 * direction
            canvas.draw_rectangle((inner_x, y - 3), (inner_x + length, y + 3), LINE)
            if remaining := min(sum(map(_get_hit_points, team)) / initial_hit_points, 1):
                canvas.draw_rectangle((inner_x, y - 3), (inner_x + length * remaining, y + 3), color)
            label = f"{name} {sum(unit.health > 0 for unit in team)}/{len(team)}"
            canvas.draw_text(
                (inner_x + length + 10 * direction, y), label, color, 13, "rm" if is_ally else "lm"
            )
