"""Execution of a sweep's runs with Ray Tune, on the cluster at RAY_ADDRESS or on a local Ray instance."""

import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.exceptions import RayError

from qfleet.cluster.plan import TrialSpec
from qfleet.cluster.ray_runtime.local_cluster import start_local_ray
from qfleet.cluster.ray_runtime.overrides import override_environment
from qfleet.cluster.ray_runtime.trial import Trial, TrialStatus
from qfleet.cluster.resources import get_cluster_address
from qfleet.cluster.runtime import get_runtime
from qfleet.core.errors import ConfigError, RunError
from qfleet.system.signals import StopSignal

_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_RETRY_DELAYS_S = 5.0, 20.0, 80.0, 300.0
"""The backoff before each retry of a run. The last value repeats."""


class TrialListener(Protocol):
    """Receives the events of a sweep. `index` is the trial's index in `trial_specs`."""

    def on_status(self, index: int, status: TrialStatus) -> None:
        """Handle the periodic status of a running trial."""

    def on_complete(self, index: int) -> None:
        """Handle a trial that ended without an error: its run finished or was interrupted."""

    def on_failure(self, index: int, will_retry: bool) -> None:
        """Handle a trial whose run failed or whose process died."""

    def on_tick(self) -> None:
        """Do periodic work. Called after each iteration of Tune's event loop."""


class _ListenerCallback(tune.Callback):
    """Forwards Tune's events to a `TrialListener`, and sets the backoff of each retry."""

    def __init__(self, listener: TrialListener) -> None:
        self._listener = listener
        self._retry_counts = Counter[int]()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty callback. Tune pickles callbacks into experiment state that is never read."""
        return tune.Callback, ()

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._listener.on_tick()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        self._listener.on_status(trial.config["index"], result["trial_status"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._listener.on_complete(trial.config["index"])

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        index = trial.config["index"]
        # Tune has no backoff, but passes this config to the next attempt.
        delay_index = min(self._retry_counts[index], len(_RETRY_DELAYS_S) - 1)
        trial.config["retry_delay_s"] = _RETRY_DELAYS_S[delay_index]
        self._retry_counts[index] += 1
        self._listener.on_failure(index, will_retry=True)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._listener.on_failure(trial.config["index"], will_retry=False)


class _SignalStopper(tune.Stopper):
    """Stops all trials once a stop is requested."""

    def __init__(self, stop: StopSignal) -> None:
        self._stop = stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._stop.requested_by is not None


@contextmanager
def _connect_to_ray() -> Iterator[None]:
    """Keep an existing connection, or else connect to RAY_ADDRESS, or else start a local instance."""
    if ray.is_initialized() or (address := get_cluster_address()) is None:
        with start_local_ray():
            yield
        return
    try:
        connection = ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except ConnectionError as error:
        raise ConfigError(f"Cannot connect to a Ray cluster at RAY_ADDRESS={address}: {error}") from None
    with connection:
        yield


def run_trials(
    trial_specs: list[TrialSpec],
    max_concurrent: int,
    max_retries: int,
    listener: TrialListener,
    stop: StopSignal,
) -> None:
    """Run the trials, and block until all have ended or a signal has stopped them.

    A failed trial is reported to `listener`. Raise ConfigError if Ray is unavailable, and RunError if Tune
    itself fails.
    """

    def make_placement_group(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        spec = trial_specs[config["index"]]
        bundles: Any = get_runtime(spec.config).get_bundles(spec.config, spec.allocation)
        return tune.PlacementGroupFactory(bundles, "SPREAD" if spec.allocation.spread else "PACK")

    with (
        _connect_to_ray(),
        stop.handle_signals(),
        tempfile.TemporaryDirectory(prefix="qfleet-tune-") as tune_directory,
        override_environment(_TUNE_VARIABLES),
        warnings.catch_warnings(action="ignore"),
    ):
        for name in "ray.tune", "ray.air":
            logging.getLogger(name).setLevel(logging.CRITICAL)
        trainable = tune.with_parameters(
            Trial, trial_specs=trial_specs, home_directory=Path.home(), working_directory=Path.cwd()
        )
        tuner = tune.Tuner(
            tune.with_resources(trainable, make_placement_group),
            param_space={"index": tune.grid_search(list(range(len(trial_specs)))), "retry_delay_s": 0.0},
            tune_config=tune.TuneConfig(max_concurrent_trials=max_concurrent),
            run_config=tune.RunConfig(
                storage_path=tune_directory,
                callbacks=[_ListenerCallback(listener)],
                stop=_SignalStopper(stop),
                failure_config=tune.FailureConfig(max_failures=max_retries),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        try:
            tuner.fit()
        except (tune.TuneError, RayError) as error:
            raise RunError(
                f"Ray Tune failed: {error}\nThe same command resumes the sweep from its checkpoints."
            ) from error
