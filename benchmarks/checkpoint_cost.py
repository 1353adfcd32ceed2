"""Measures the cost of checkpoints in a Ray run with a full buffer of 5,000 5v5 episodes.

python -m benchmarks.checkpoint_cost [key=value ...]

The throughput in the 6 s after each checkpoint starts is compared with that in the preceding 6 s, which have
similar noise. Checkpoints are 20 s apart, for more samples; a third or more of the buffer is new each time.
"""

import sys
import tempfile
from unittest.mock import patch

import numpy as np

import qfleet
from qfleet.formats.manifest import CheckpointState
from qfleet.messaging.events import CheckpointStartedEvent
from qfleet.runs.directory import RunDirectory
from qfleet.runs.logger import RunLogger

OVERRIDES = (
    "env=skirmish/protoss_5_vs_5",
    "steps=1G",
    "eval.interval=1G",
    "actors.epsilon_finish=1",
    "log_interval=200",
    "learner.batch_size=32",
    "learner.episodes_per_update=16",
    "checkpoint.interval_s=20",
    "max_wall_s=240",
)
WINDOW_S = 6

if __name__ == "__main__":
    event_times, handle_event = {CheckpointStartedEvent: [], CheckpointState: []}, RunLogger.handle_event

    def handle_and_time_event(logger, event):
        if type(event) in event_times:
            event_times[type(event)].append(logger.wall_s)
        handle_event(logger, event)

    with tempfile.TemporaryDirectory() as out, patch.object(RunLogger, "handle_event", handle_and_time_event):
        qfleet.train(*OVERRIDES, *sys.argv[1:], out=out, progress=False)
        rows = [row for row in RunDirectory(out).read_metrics() if "loss" in row and row["episodes"] > 5000]
    progress = np.array([(row["wall_s"], row["env_steps"]) for row in rows]).T
    start_times, end_times = np.array(
        [
            pair
            for pair in zip(*event_times.values(), strict=True)
            if progress[0, 0] + 2 * WINDOW_S < pair[0] < progress[0, -1] - WINDOW_S
        ]
    ).T
    steps_before, steps_at_start, steps_after = (
        np.interp(start_times - 0.5 + WINDOW_S * shift, *progress) for shift in (-1, 0, 1)
    )
    lost_s = WINDOW_S * (1 - (steps_after - steps_at_start) / (steps_at_start - steps_before))
    print(
        f"{len(start_times)} checkpoints "
        f"at {np.mean(steps_at_start - steps_before) / WINDOW_S:,.0f} steps/s, "
        f"each written in {np.median(end_times - start_times):.2f} s and costing "
        f"{lost_s.mean():.2f} ± {lost_s.std(ddof=1) / len(start_times) ** 0.5:.2f} s: "
        f"{lost_s.sum() / len(start_times) / np.diff(start_times).mean():.1%} of the time"
    )
