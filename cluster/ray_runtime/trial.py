"""One run of a sweep as a Ray Tune trial. The run writes its own checkpoints, so Tune stores none."""

import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune

from qfleet.cluster.driver import run_training
from qfleet.cluster.plan import TrialSpec, make_plan
from qfleet.core.errors import RunError
from qfleet.core.redaction import redact_text
from qfleet.runs.directory import CONFIG_FILE, RunDirectory, Summary
from qfleet.runs.lease import LeaseHeldError
from qfleet.runs.scrape_targets import ScrapeTargets
from qfleet.system.signals import StopSignal

_STATUS_INTERVAL_S = 2.0
_LEASE_RETRY_INTERVAL_S = 2.0
_LEASE_TIMEOUT_S = 300.0
"""An earlier attempt on a disconnected node holds the run's lease until Ray terminates it there."""


@dataclass(frozen=True)
class TrialStatus:
    """What a trial reports to the sweep at each Tune step."""

    summary: Summary
    """Empty until the run has started."""
    targets: ScrapeTargets
    notices: list[str]
    """The notices since the previous status."""
    failure: str | None
    """The cause, if the run has failed. The next step then raises, so that Tune retries the trial."""


class Trial(tune.Trainable):
    """Runs the driver in a thread, so that it never blocks on Tune, and is its `ProgressListener`."""

    def setup(  # type: ignore[override]
        self,
        config: dict[str, Any],
        trial_specs: list[TrialSpec],
        home_directory: Path,
        working_directory: Path,
    ) -> None:
        """Start the run `trial_specs[config["index"]]` after `config["retry_delay_s"]`."""
        os.environ["HOME"] = str(home_directory)  # A local Ray instance runs under a private HOME.
        with suppress(OSError):
            os.chdir(working_directory)
        self._spec, delay_s = trial_specs[config["index"]], config["retry_delay_s"]
        self._notices = queue.SimpleQueue[str]()
        max_wall_s = self._spec.config.max_wall_s
        self._stop = StopSignal(max_wall_s and max_wall_s + delay_s)
        self._summary: Summary = {}
        self._targets: ScrapeTargets = []
        self._failure: str | None = None
        self._run_future = ThreadPoolExecutor(1, "run").submit(self._run_driver, delay_s)

    def step(self) -> dict[str, Any]:
        """Wait up to `_STATUS_INTERVAL_S` for the run to end, and return a Tune result with its status."""
        if self._failure:
            raise RuntimeError(self._failure)
        has_ended = bool(wait([self._run_future], _STATUS_INTERVAL_S).done)
        if has_ended and (error := self._run_future.exception()):
            self._failure = redact_text(str(error).strip() or repr(error), self._spec.config.model_dump())
        notices = [self._notices.get() for _ in range(self._notices.qsize())]
        status = TrialStatus(self._summary, self._targets, notices, self._failure)
        return {"done": has_ended and not self._failure, "trial_status": status}

    def cleanup(self) -> None:
        """Request a clean stop of the run, and wait for it."""
        self._stop.request_stop("the end of its sweep")
        wait([self._run_future])

    def on_progress(self, summary: Summary) -> None:
        """Store a copy of `summary` for the next status."""
        self._summary = dict(summary)

    def on_notice(self, message: str) -> None:
        """Queue `message` for the next status."""
        self._notices.put(message)

    def _set_targets(self, targets: ScrapeTargets) -> None:
        self._targets = targets

    def _run_driver(self, delay_s: float) -> None:
        start_s = time.monotonic() + delay_s
        if delay_s:
            self.on_notice(f"Waiting {delay_s:g} s before the retry.")
        while time.monotonic() < start_s:
            if self._stop.requested_by:
                return
            time.sleep(0.1)
        plan = make_plan(self._spec.config, self._spec.code, self._spec.allocation)
        lease_deadline_s = time.monotonic() + _LEASE_TIMEOUT_S
        # The loop runs even after `max_wall_s` has passed: only `run_training` records that stop reason.
        while not self._stop.requested_by:
            try:
                run_training(plan, self, resume=True, stop=self._stop, publish_targets=self._set_targets)
                return
            except LeaseHeldError:
                if time.monotonic() > lease_deadline_s:
                    raise
                time.sleep(_LEASE_RETRY_INTERVAL_S)
            except RunError as error:
                if not self._summary or RunDirectory(self._spec.config.out).storage.exists(CONFIG_FILE):
                    raise
                self.on_notice(str(error))  # A retry would recreate the moved or deleted directory.
                return
