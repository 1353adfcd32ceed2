"""Timing, validation and aggregation of the metrics that learner updates return."""

import math
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qfleet.core.errors import RunError
from qfleet.core.metrics import NONFINITE_SUFFIX, MetricAccumulator, RunningMoments

_OPTIMIZER_PREFIXES = "", "actor_", "critic_", "central_"
"""The prefixes under which each `ClippedOptimizer` reports `loss` and `grad_norm`."""

_TimedMetrics = tuple[Mapping[str, Tensor], Callable[[], float]]
"""An update's metrics, and a function that returns its duration in seconds once they have been read."""


def _time_on_cpu(update: Callable[[], Mapping[str, Tensor]]) -> _TimedMetrics:
    start_s, metrics = time.perf_counter(), update()
    duration_s = time.perf_counter() - start_s
    return metrics, lambda: duration_s


def _time_on_gpu(update: Callable[[], Mapping[str, Tensor]]) -> _TimedMetrics:
    """Time `update` with CUDA events, because the host only enqueues its kernels."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    metrics = update()
    end.record()
    return metrics, lambda: start.elapsed_time(end) / 1e3


def _validate_losses(values: Mapping[str, float]) -> None:
    """Raise RunError if an optimizer's loss or gradient norm is not finite."""
    for prefix in _OPTIMIZER_PREFIXES:
        names = f"{prefix}loss", f"{prefix}grad_norm"
        if all(name in values for name in names) and not all(math.isfinite(values[name]) for name in names):
            details = ", ".join(f"{name}={values[name]:g}" for name in names)
            raise RunError(
                f"The loss or its gradient is not finite ({details}). "
                "Lower learner.lr, or scale the rewards and observations down."
            )


class UpdateMetrics:
    """Accumulates update metrics. They stay on `device` until needed, since a read blocks on the GPU."""

    def __init__(self, device: torch.device) -> None:
        self.total_time_s = 0.0
        """The total duration of the updates whose metrics have been read."""
        self._accumulator = MetricAccumulator()
        self._time_update = _time_on_gpu if device.type == "cuda" else _time_on_cpu
        self._unread: list[_TimedMetrics] = []

    def record_update(self, update: Callable[[], Mapping[str, Tensor]]) -> None:
        """Call and time `update`, and retain the metrics that it returns."""
        self._unread.append(self._time_update(update))

    def synchronize(self) -> None:
        """Block until all recorded updates finish. Raises RunError if a loss or gradient is not finite."""
        for metrics, get_duration_s in self._unread:
            values = dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
            duration_s = get_duration_s()
            _validate_losses(values)
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            nonfinite = {name + NONFINITE_SUFFIX: 1.0 for name in values if name not in finite}
            self._accumulator.add(finite | nonfinite | {"update_s": duration_s})
            self.total_time_s += duration_s
        self._unread = []

    def pop_row(self) -> dict[str, float]:
        """Synchronize, and return the means and the non-finite counts since the last call."""
        self.synchronize()
        accumulator, self._accumulator = self._accumulator, MetricAccumulator()
        nonfinite_counts = {
            name: moments.count
            for name, moments in accumulator.moments.items()
            if name.endswith(NONFINITE_SUFFIX)
        }
        return accumulator.to_row() | nonfinite_counts

    def get_state(self) -> dict[str, RunningMoments]:
        """Synchronize, and return the moments accumulated since the last `pop_row`."""
        self.synchronize()
        return dict(self._accumulator.moments)

    def set_state(self, moments: Mapping[str, RunningMoments]) -> None:
        """Restore the moments that `get_state` returned."""
        self._accumulator = MetricAccumulator(moments)
