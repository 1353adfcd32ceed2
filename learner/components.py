"""Construction and validation of an algorithm's components: agent, mixer, target and loss.

A component, built-in or custom, is a torch module class or a function. Its inputs are passed by parameter
name. The values of `learner.KEY_args` are passed to a function's keyword-only parameters, or to a class's
constructor parameters other than `spec`, `config`, `members` and `hidden`.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import create_model
from torch import Tensor, nn

from qfleet.core.arguments import encode_json_value
from qfleet.core.errors import ConfigError, RunError
from qfleet.core.settings import Settings
from qfleet.core.specs import EnvSpec
from qfleet.learner.config import LearnerConfig
from qfleet.system.imports import import_callable

Factory = Callable[..., Any]

_INJECTED_PARAMETERS = "spec", "config", "members", "hidden"
"""The constructor parameters that `build_component` supplies."""


class ComponentError(RunError):
    """A component violates its interface."""


class _FunctionModule(nn.Module):
    """A component that is a function. It returns its result, or a tuple of its result and its metrics."""

    def __init__(self, function: Factory, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.function, self._arguments = function, arguments

    def forward(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        result = self.function(*inputs, **keyword_inputs, **self._arguments)
        if isinstance(result, tuple):
            result, self.metrics = result
        return result


@lru_cache
def _get_parameters(function: Factory) -> list[inspect.Parameter]:
    """Return the parameters of `function`, without `*args` and `**kwargs`."""
    return [
        parameter
        for parameter in inspect.signature(function, eval_str=True).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def get_input_names(component: nn.Module) -> list[str]:
    """Return the names of the inputs with which `component` is called."""
    if isinstance(component, _FunctionModule):
        parameters = _get_parameters(component.function)
        return [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
    return [parameter.name for parameter in _get_parameters(type(component).forward)[1:]]


def select_inputs[T](key: str, names: Sequence[str], available_inputs: Mapping[str, T]) -> dict[str, T]:
    """Return the inputs `names` for the component `learner.KEY`. Raise ComponentError for an unknown name."""
    if unknown_names := [name for name in names if name not in available_inputs]:
        raise ComponentError(
            f"learner.{key} has the parameter '{unknown_names[0]}', but this algorithm provides only: "
            f"{', '.join(available_inputs) or 'q and state'}. "
            f"A function's parameters for learner.{key}_args must be keyword-only (after a *)."
        )
    return {name: available_inputs[name] for name in names}


def validate_output(key: str, output: object, description: str, expected_shape: Sequence[int]) -> Tensor:
    """Return the `output` of `learner.KEY`. Raise ComponentError unless it is a tensor of that shape."""
    if not isinstance(output, Tensor) or tuple(output.shape) != tuple(expected_shape):
        actual = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ComponentError(
            f"learner.{key} should return {description}, here {list(expected_shape)}, but returned {actual}."
        )
    return output


def _parse_arguments(key: str, factory: Factory, config: LearnerConfig) -> Settings:
    """Validate `learner.KEY_args` against the signature of `factory`, and add the defaults."""
    fields: dict[str, Any] = {}
    for parameter in _get_parameters(factory):
        if inspect.isclass(factory):
            is_configurable = parameter.name not in _INJECTED_PARAMETERS
        else:
            is_configurable = parameter.kind == parameter.KEYWORD_ONLY
        if is_configurable:
            default, annotation = parameter.default, parameter.annotation
            if annotation is parameter.empty:
                annotation = Any if default in (parameter.empty, None) else type(default)
            fields[parameter.name] = annotation, ... if default is parameter.empty else default
    model: type[Settings] = create_model("Args", __base__=Settings, **fields)
    return model.parse(getattr(config, f"{key}_args"), f"learner.{key}_args.")


def build_component(
    key: str,
    name: str,
    built_in: Mapping[str, Factory],
    spec: EnvSpec,
    config: LearnerConfig,
    ensemble_size: int = 1,
) -> nn.Module:
    """Return the component `learner.KEY`. Its `name` is a key of `built_in` or an import path."""
    factory = built_in.get(name) or import_callable(*name.split(":"))
    arguments = {} if name in built_in else dict(_parse_arguments(key, factory, config))
    parameter_names = [parameter.name for parameter in _get_parameters(factory)]
    if not inspect.isclass(factory):
        return _FunctionModule(factory, arguments)
    injected = zip(_INJECTED_PARAMETERS, (spec, config, ensemble_size, config.hidden), strict=True)
    arguments |= {parameter: value for parameter, value in injected if parameter in parameter_names}
    if not isinstance(component := factory(**arguments), nn.Module):
        raise ComponentError(
            f"learner.{key} should be a torch.nn.Module or a function, but {name} is neither."
        )
    return component


@contextmanager
def wrap_user_errors(config: LearnerConfig) -> Iterator[None]:
    """Convert exceptions from custom components to ConfigError, with only the user's traceback frames."""
    try:
        yield
    except ConfigError:
        raise
    except ComponentError as error:
        raise ConfigError(str(error)) from None
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        library_directories = Path(__file__).parents[1], Path(torch.__file__).parent
        report.stack = traceback.StackSummary.from_list(
            frame
            for frame in report.stack
            if not any(map(Path(frame.filename).is_relative_to, library_directories))
        )
        paths = ", ".join(config.custom_components.values())
        raise ConfigError(
            f"Validation of {paths} before the run failed.\n{''.join(report.format()).rstrip()}"
        ) from None


def _resolve_arguments(key: str, import_path: str, config: LearnerConfig) -> dict[str, Any]:
    """Return `learner.KEY_args` with its defaults. A value that JSON encoding would alter is kept."""
    factory = import_callable(*import_path.split(":"))
    arguments = _parse_arguments(key, factory, config).model_dump(mode="json")
    given_arguments = getattr(config, f"{key}_args")
    return arguments | {
        name: value for name, value in given_arguments.items() if encode_json_value(value) != value
    }


def resolve_component_args(config: LearnerConfig) -> LearnerConfig:
    """Return `config` with the arguments of its custom components validated and their defaults added."""
    with wrap_user_errors(config):
        resolved_arguments = {
            f"{key}_args": _resolve_arguments(key, path, config)
            for key, path in config.custom_components.items()
        }
    return config.model_copy(update=resolved_arguments)
