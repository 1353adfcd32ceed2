"""An optimizer with gradient clipping, and its state as a flat dict of tensors."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qfleet.learner.config import LearnerConfig

warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

_STATE_NAMES = {"adam": ("step", "exp_avg", "exp_avg_sq"), "rmsprop": ("step", "square_avg")}
"""The tensors that each optimizer stores for a parameter, once that parameter has had a gradient."""


class ClippedOptimizer:
    """The optimizer `config.optimiser` over the parameters of `modules`, clipped at `config.grad_clip`."""

    def __init__(self, modules: Iterable[nn.Module], config: LearnerConfig, lr: float) -> None:
        self._parameters = [parameter for module in modules for parameter in module.parameters()]
        self._max_grad_norm, self._state_names = config.grad_clip, _STATE_NAMES[config.optimiser]
        eps, is_on_gpu = config.optimiser_eps, self._parameters[0].is_cuda
        self.torch_optimizer = (
            torch.optim.Adam(self._parameters, lr, eps=eps, fused=True, capturable=is_on_gpu)
            if config.optimiser == "adam"
            else torch.optim.RMSprop(
                self._parameters, lr, alpha=0.99, eps=eps, foreach=True, capturable=is_on_gpu
            )
        )

    def step(self, loss: Tensor, metric_prefix: str = "") -> dict[str, Tensor]:
        """Make one gradient step on `loss`. Return the loss, and the gradient norm before clipping."""
        self.torch_optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm, foreach=True)
        self.torch_optimizer.step()
        return {f"{metric_prefix}loss": loss.detach(), f"{metric_prefix}grad_norm": grad_norm}

    def state_dict(self) -> dict[str, Tensor]:
        """Return each state tensor under the key `PARAMETER_INDEX.NAME`."""
        return {
            f"{index}.{name}": value
            for index, parameter_state in self.torch_optimizer.state_dict()["state"].items()
            for name, value in parameter_state.items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Load the state of the parameters that `state` has keys for.

        Raise KeyError if a parameter has only some of its keys, and ValueError for a wrong shape.
        """
        state_by_index = defaultdict[int, dict[str, Tensor]](dict)
        for index, parameter in enumerate(self._parameters):
            if any(f"{index}.{name}" in state for name in self._state_names):
                for name in self._state_names:
                    state_by_index[index][name] = value = state[f"{index}.{name}"]
                    expected_shape = () if name == "step" else tuple(parameter.shape)
                    if value.shape != expected_shape:
                        raise ValueError(
                            f"{index}.{name} has the shape {tuple(value.shape)}, expected {expected_shape}"
                        )
        self.torch_optimizer.load_state_dict(self.torch_optimizer.state_dict() | {"state": state_by_index})

    def get_missing_keys(self) -> list[str]:
        """Return the state keys of the trainable parameters that have no state."""
        return [
            f"{index}.{name}"
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad and parameter not in self.torch_optimizer.state
            for name in self._state_names
        ]
