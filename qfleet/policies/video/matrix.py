"""Renders a matrix game's payoff matrix, and highlights the selected joint action."""

from collections.abc import Sequence

from PIL import Image

from qfleet.envs.scenes import MatrixScene
from qfleet.policies.video.canvas import (
    ALLY,
    ENEMY,
    GOLD,
    GREEN,
    LINE,
    MUTED,
    PANEL,
    TEXT,
    WIDTH,
    Canvas,
    Renderer,
    blend_colors,
)

_MAX_VISIBLE_ACTIONS = 9
_TOP_MARGIN = 52


def _get_visible_actions(action_count: int, selected_action: int) -> range:
    """Return all of an agent's actions, or a window around `selected_action` if there are too many."""
    first = max(min(selected_action - _MAX_VISIBLE_ACTIONS // 2, action_count - _MAX_VISIBLE_ACTIONS), 0)
    return range(first, min(first + _MAX_VISIBLE_ACTIONS, action_count))


def make_renderer(scenes: Sequence[MatrixScene]) -> Renderer:
    """Return the renderer of a matrix game, whose last scene has the joint action."""
    payoffs, joint_action, max_payoff = (
        scenes[-1].payoff_matrix,
        scenes[-1].joint_action,
        scenes[-1].max_payoff,
    )
    assert joint_action is not None
    row, column = [*joint_action, 0][:2]
    rows, columns = _get_visible_actions(len(payoffs), row), _get_visible_actions(len(payoffs[0]), column)
    cell_width, cell_height = min(96, 468 // len(columns)), min(72, 360 // len(rows))
    left, bottom = (WIDTH - cell_width * len(columns)) / 2, _TOP_MARGIN + cell_height * len(rows)
    max_magnitude = max(abs(entry) for entries in payoffs for entry in entries) or 1

    def render_frame(step: int, fraction: float) -> Image.Image:
        canvas = Canvas(bottom + 48, PANEL)
        canvas.draw_text((left - 32, (_TOP_MARGIN + bottom) / 2), "agent 0", MUTED, 12, "rm")
        if len(joint_action) > 1:
            canvas.draw_text((WIDTH / 2, 14), "agent 1", MUTED, 12)
            for column_offset, j in enumerate(columns):
                canvas.draw_text(
                    (left + (column_offset + 0.5) * cell_width, _TOP_MARGIN - 14),
                    str(j),
                    GOLD if step and j == column else MUTED,
                )
        for row_offset, i in enumerate(rows):
            y = _TOP_MARGIN + row_offset * cell_height
            canvas.draw_text(
                (left - 6, y + cell_height / 2), str(i), GOLD if step and i == row else MUTED, anchor="rm"
            )
            for column_offset, j in enumerate(columns):
                x, entry = left + column_offset * cell_width, payoffs[i][j]
                fill = blend_colors(LINE, ALLY if entry > 0 else ENEMY, 0.5 * abs(entry) / max_magnitude)
                outline = GOLD if step and (i, j) == (row, column) else None
                canvas.draw_rectangle(
                    (x + 2, y + 2), (x + cell_width - 2, y + cell_height - 2), fill, outline, 3
                )
                color = GREEN if entry == max_payoff else TEXT
                canvas.draw_text(
                    (x + cell_width / 2, y + cell_height / 2),
                    f"{entry:.3g}",
                    color,
                    cell_width / 5.5,
                    face="Sans-Bold",
                )
        note = f"The team plays {tuple(joint_action)}. " if step else ""
        canvas.draw_text((WIDTH / 2, bottom + 24), f"{note}The best payoff is {max_payoff:.4g}.", MUTED)
        return canvas.to_image()

    return Renderer(render_frame, step_ms=1000)
