"""Collection of the values that custom components assign to their `metrics` attribute."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import fields

import torch
from torch import Tensor, nn

from qfleet.core.counters import TrainingCounters
from qfleet.core.metrics import NONFINITE_SUFFIX
from qfleet.learner.components import ComponentError

_RESERVED_NAMES = {
    "wall_s",
    "update_s",
    "policy_lag",
    "return_mean",
    "return_std",
    "ep_length_mean",
    "battle_won_mean",
    *(field.name for field in fields(TrainingCounters)),
}


class CustomMetricsCollector:
    """Records the `metrics` of `modules` after each of their forward calls."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self._values = defaultdict[str, list[Tensor]](list)
        self._device = device
        for module in modules:
            module.register_forward_hook(self._record_metrics)

    def _record_metrics(self, module: nn.Module, inputs: object, output: object) -> None:
        for name, value in vars(module).get("metrics", {}).items():
            self._values[name].append(torch.as_tensor(value, device=self._device).detach().float().mean())

    def pop_means(self, used_names: Collection[str]) -> dict[str, Tensor]:
        """Return each metric's mean over all calls and members, and clear the records.

        Raise ComponentError for a name that is reserved, is in `used_names`, or is not an identifier.
        """
        for name in self._values:
            is_reserved = (
                name in _RESERVED_NAMES or name.startswith("test_") or name.endswith(NONFINITE_SUFFIX)
            )
            if name in used_names or is_reserved or not name.isidentifier():
                raise ComponentError(
                    f"'{name}' cannot name a metric: a custom metric's name must be a Python identifier "
                    "that qfleet does not use."
                )
        means = {name: torch.stack(values).mean() for name, values in self._values.items()}
        self._values.clear()
        return means
