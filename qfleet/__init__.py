"""qfleet: distributed actor-learner training for cooperative multi-agent RL.

Exported names are imported on first use, so that `import qfleet` loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qfleet.system.cache_directory import redirect_library_caches

if TYPE_CHECKING:
    from qfleet.analysis.api import analyze
    from qfleet.api import (
        benchmark,
        catalogue,
        doctor,
        forecast,
        load_config,
        resume,
        status,
        sweep,
        train,
    )
    from qfleet.core.errors import ConfigError, RunError
    from qfleet.core.specs import Block, Entities, EnvSpec
    from qfleet.envs.interface import Step
    from qfleet.policies.api import evaluate, export, load_policy, watch
    from qfleet.results.api import load_metrics, report

__all__ = [
    "Block",
    "ConfigError",
    "Entities",
    "EnvSpec",
    "RunError",
    "Step",
    "analyze",
    "benchmark",
    "catalogue",
    "doctor",
    "evaluate",
    "export",
    "forecast",
    "load_config",
    "load_metrics",
    "load_policy",
    "report",
    "resume",
    "status",
    "sweep",
    "train",
    "watch",
]

_MODULES_BY_NAME = {
    "ConfigError": "core.errors",
    "RunError": "core.errors",
    "analyze": "analysis.api",
    "Step": "envs.interface",
    **dict.fromkeys(["Block", "Entities", "EnvSpec"], "core.specs"),
    **dict.fromkeys(["load_metrics", "report"], "results.api"),
    **dict.fromkeys(["evaluate", "export", "load_policy", "watch"], "policies.api"),
}

redirect_library_caches()  # Before numba, Triton or matplotlib is imported.


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'qfleet' has no attribute '{name}'")
    return getattr(import_module(f"qfleet.{_MODULES_BY_NAME.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
