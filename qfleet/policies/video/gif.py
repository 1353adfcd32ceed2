"""Encodes a recorded episode as a GIF, with a header that shows the step, the return and the outcome."""

import io
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from PIL import Image

from qfleet.core.errors import ConfigError
from qfleet.envs import scenes
from qfleet.policies.output_file import OutputFile
from qfleet.policies.video import battle, custom, football, grid, matrix
from qfleet.policies.video.canvas import ENEMY, GREEN, MUTED, PANEL, TEXT, WIDTH, Canvas, Renderer, load_font
from qfleet.policies.video.recording import EpisodeRecording
from qfleet.runs.directory import RunDirectory

_RENDERER_FACTORIES: Mapping[type, Callable[[Any], Renderer]] = {
    scenes.BattleScene: battle.make_renderer,
    scenes.FootballScene: football.make_renderer,
    scenes.GridScene: grid.make_renderer,
    scenes.MatrixScene: matrix.make_renderer,
    scenes.ImageScene: custom.make_image_renderer,
    scenes.TextScene: custom.make_text_renderer,
}
_OUTCOME_LABELS: Mapping[type, tuple[str, str]] = {
    scenes.FootballScene: ("no goal", "goal"),
    scenes.MatrixScene: ("not optimal", "optimal"),
}
_GIF_COMMENT = b"Written by qfleet watch"
_HEADER_HEIGHT = 40
_MAX_TITLE_WIDTH = 340
_MIN_FRAME_MS = 40
_FIRST_FRAME_MS, _LAST_FRAME_MS = 800, 2000
_PALETTE_SAMPLE_COUNT = 6


def open_gif_file(out: str | Path) -> OutputFile:
    """Validate the path `out` and return its output file. Only a GIF that qfleet wrote may be replaced."""
    directory, slash, name = str(out).rpartition("/")
    if not name.lower().endswith(".gif"):
        raise ConfigError(f"The output path must end in .gif, got '{out}'.")
    return OutputFile(RunDirectory(directory + slash).storage, name, lambda data: _GIF_COMMENT in data[:2048])


def encode_gif(recording: EpisodeRecording, title: str) -> bytes:
    """Return the looping GIF of `recording`, with `title` in its header."""
    scene_type, step_count = type(recording.scenes[0]), len(recording.scenes) - 1
    if any(type(scene) is not scene_type for scene in recording.scenes):
        raise ConfigError(
            "The environment's `render` must return either images or text, but returned both in one episode."
        )
    renderer, returns = _RENDERER_FACTORIES[scene_type](recording.scenes), list(accumulate(recording.rewards))
    candidate_counts = [
        count
        for count in (8, 4, 2)
        if count * _MIN_FRAME_MS <= renderer.step_ms and count * step_count <= renderer.max_frames
    ]
    frames_per_step = max(candidate_counts, default=1)
    frame_times = [
        (0, 1.0),
        *(
            (step, (index + 1) / frames_per_step)
            for step in range(1, step_count + 1)
            for index in range(frames_per_step)
        ),
    ]
    header_template = Canvas(_HEADER_HEIGHT, PANEL)
    header_template.draw_text((16, _HEADER_HEIGHT / 2), _truncate_title(title), TEXT, 13, "lm")

    def render_frame(step: int, fraction: float) -> Image.Image:
        header, right = header_template.copy(), WIDTH - 16.0
        if (step, fraction) == frame_times[-1] and recording.won is not None:
            outcome = _OUTCOME_LABELS.get(scene_type, ("not won", "won"))[recording.won]
            header.draw_text(
                (right, _HEADER_HEIGHT / 2), outcome, GREEN if recording.won else ENEMY, 14, "rm", "Sans-Bold"
            )
            right -= load_font(14, "Sans-Bold").getlength(outcome) + 14
        status = f"step {step}   return {returns[step - (fraction < 1)]:.2f}"
        header.draw_text((right, _HEADER_HEIGHT / 2), status, MUTED, 13, "rm")
        return _stack_vertically([header.to_image(), renderer.render_frame(step, fraction)])

    # With a shared palette and no dithering, each frame stores only the pixels that changed.
    samples = [*frame_times[:: -(-len(frame_times) // _PALETTE_SAMPLE_COUNT)], frame_times[-1]]
    palette = _stack_vertically([render_frame(*frame_time) for frame_time in samples]).quantize(
        255, Image.Quantize.FASTOCTREE
    )
    frames = (
        render_frame(*frame_time).quantize(palette=palette, dither=Image.Dither.NONE)
        for frame_time in frame_times
    )
    durations = [
        _FIRST_FRAME_MS,
        *[renderer.step_ms // frames_per_step] * (len(frame_times) - 2),
        _LAST_FRAME_MS,
    ]
    buffer = io.BytesIO()
    next(frames).save(
        buffer, "GIF", save_all=True, append_images=frames, duration=durations, loop=0, comment=_GIF_COMMENT
    )
    return buffer.getvalue()


def _truncate_title(title: str) -> str:
    while load_font(13).getlength(title) > _MAX_TITLE_WIDTH:
        title = title[:-2] + "…"
    return title


def _stack_vertically(images: list[Image.Image]) -> Image.Image:
    stacked, y = Image.new("RGB", (WIDTH, sum(image.height for image in images))), 0
    for image in images:
        stacked.paste(image, (0, y))
        y += image.height
    return stacked
