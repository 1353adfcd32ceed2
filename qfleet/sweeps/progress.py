"""The state of a sweep's runs, as reported to the terminal, to Prometheus and to each run's summary."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from qfleet.cluster.driver import record_failure, record_interruption
from qfleet.cluster.plan import TrialSpec
from qfleet.cluster.prometheus import MetricsServer
from qfleet.core.errors import ConfigError
from qfleet.progress import format_score
from qfleet.runs.directory import RunDirectory
from qfleet.runs.lease import LeaseHeldError
from qfleet.runs.scrape_targets import ScrapeTargetFile, make_scrape_target
from qfleet.sweeps.grid import MAX_READER_THREADS
from qfleet.system.console import print_notice

if TYPE_CHECKING:
    from qfleet.cluster.ray_runtime.trial import TrialStatus

_PRINT_INTERVAL_S = 60.0
_RECORD_TIMEOUT_S = 300.0
"""The process of a failed run can hold its lease until Ray terminates it."""
_RECORD_RETRY_INTERVAL_S = 0.5
_ACTIVE_STATES = "queued", "running"
_STATES = *_ACTIVE_STATES, "finished", "interrupted", "failed"


def _read_checkpoint_step(trial_spec: TrialSpec) -> int:
    """Return the step from which the run resumes."""
    with suppress(ConfigError):
        return RunDirectory(trial_spec.config.out).read_summary().get("checkpoint_env_steps") or 0
    return 0


class SweepProgress:
    """The `TrialListener` of a sweep. With `show_progress=False` it prints only notices and failures."""

    def __init__(
        self, location: str, trial_specs: list[TrialSpec], finished_count: int, show_progress: bool
    ) -> None:
        """`finished_count` is the number of runs that had already finished, and so have no trial."""
        self._trial_specs, self._finished_count = trial_specs, finished_count
        self._show_progress = show_progress
        self._states = ["queued"] * len(trial_specs)
        self._statuses: dict[int, TrialStatus] = {}
        """The latest status of each running trial."""
        with ThreadPoolExecutor(MAX_READER_THREADS) as readers:
            self._env_steps = list(readers.map(_read_checkpoint_step, trial_specs))
        self._started_indices: set[int] = set()
        self.failures: dict[str, str] = {}
        """The cause of each failed run by its `out`, recorded or not. It is final after `close`."""
        self._is_canceled = threading.Event()
        self._record_executor = ThreadPoolExecutor(4, "failures")
        self._metrics_server, self._target_file = MetricsServer("127.0.0.1"), ScrapeTargetFile(location)
        self._metrics_server.register_source("sweep", self._get_metrics)
        self._sweep_target = make_scrape_target(
            self._metrics_server.address, sweep=location.rpartition("/")[2], slot="sweep"
        )
        self._last_activity_s = time.monotonic()
        self._next_print_s = self._last_activity_s + _PRINT_INTERVAL_S

    def on_status(self, index: int, status: "TrialStatus") -> None:
        """Mark the run as running, and print its notices."""
        if self._states[index] != "running":
            self._states[index] = "running"
            if self._show_progress:
                self._print_message(index, "started")
        self._statuses[index] = status
        self._started_indices.add(index)
        self._last_activity_s = time.monotonic()
        self._env_steps[index] = status.summary.get("env_steps", self._env_steps[index])
        for notice in status.notices:
            self._print_message(index, notice)

    def on_complete(self, index: int) -> None:
        """Mark the run as finished or interrupted, according to its last summary."""
        if (status := self._statuses.pop(index, None)) and status.summary.get("status") == "finished":
            self._states[index] = "finished"
            if self._show_progress:
                self._print_message(index, f"finished: {format_score(status.summary)}")
        else:
            self._states[index] = "interrupted"

    def on_failure(self, index: int, will_retry: bool) -> None:
        """Print the cause. Unless `will_retry`, also write it to the run's summary in the background."""
        status = self._statuses.pop(index, None)
        cause = (status and status.failure) or "Its process or its node died."
        self._started_indices.add(index)
        self._last_activity_s = time.monotonic()
        if status and status.summary:
            self._env_steps[index] = status.summary.get("checkpoint_env_steps") or 0
        self._states[index] = "queued" if will_retry else "failed"
        outcome = "will be retried" if will_retry else "failed"
        self._print_message(index, f"{outcome}. {cause.strip().splitlines()[-1]}")
        if not will_retry:
            self.failures[self._trial_specs[index].config.out] = cause
            self._record_executor.submit(self._record_failure, index, cause)

    def on_tick(self) -> None:
        """Publish the scrape targets, and print the progress every `_PRINT_INTERVAL_S`."""
        run_targets = (target for status in self._statuses.values() for target in status.targets)
        self._target_file.publish([self._sweep_target, *run_targets])
        if self._show_progress and time.monotonic() >= self._next_print_s:
            self._next_print_s = time.monotonic() + _PRINT_INTERVAL_S
            self._print_progress()

    def close(self) -> None:
        """Wait until the stored status of each run that was started agrees with its outcome."""
        self._target_file.publish([])
        self._metrics_server.close()
        for index in self._started_indices:
            if self._states[index] not in ("finished", "failed"):
                self._record_executor.submit(self._record_interruption, index)
        try:
            self._record_executor.shutdown()
        finally:
            self._is_canceled.set()  # After Ctrl-C, the process must not wait for a lease at its exit.

    def _record_failure(self, index: int, cause: str) -> None:
        """Write the failure to the run's summary, retrying while another process holds its lease."""
        config, deadline_s = self._trial_specs[index].config, time.monotonic() + _RECORD_TIMEOUT_S
        for attempt in count():
            try:
                has_failed = record_failure(config, cause)
            except Exception as error:
                should_retry = isinstance(error, LeaseHeldError) and time.monotonic() < deadline_s
                if should_retry and attempt == 0:
                    self._print_message(
                        index, f"Waiting up to {_RECORD_TIMEOUT_S:g} s for its lease, to record the failure."
                    )
                if should_retry and not self._is_canceled.wait(_RECORD_RETRY_INTERVAL_S):
                    continue
                self._print_message(index, f"Its failure could not be recorded: {error}")
                return
            if not has_failed:
                self._states[index] = "finished"
                del self.failures[config.out]
                self._print_message(index, "had finished before that failure, so it counts as finished.")
            return

    def _record_interruption(self, index: int) -> None:
        try:
            record_interruption(self._trial_specs[index].config, "Its process died, and the sweep has ended.")
        except Exception as error:
            self._print_message(index, f"Its interruption could not be recorded: {error}")

    def _count_states(self) -> Counter[str]:
        return Counter(self._states) + Counter(finished=self._finished_count)

    def _count_remaining_steps(self) -> int:
        return sum(
            max(spec.config.last_step - env_steps, 0)
            for spec, env_steps, state in zip(self._trial_specs, self._env_steps, self._states, strict=True)
            if state in _ACTIVE_STATES
        )

    def _get_metrics(self) -> dict[str, float]:
        counts = self._count_states()
        run_counts = {f"runs_{state}": counts[state] for state in _STATES}
        return {**run_counts, "steps_left": self._count_remaining_steps()}

    def _print_progress(self) -> None:
        """Print the run counts and, if no run was active for a whole interval, the next run's request."""
        counts = self._count_states()
        counts_text = ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])
        print_notice(f"{counts_text}; {self._count_remaining_steps():,} steps remaining")
        idle_s = time.monotonic() - self._last_activity_s
        if counts["queued"] and not counts["running"] and idle_s >= _PRINT_INTERVAL_S:
            allocation = self._trial_specs[self._states.index("queued")].allocation
            print_notice(
                f"Waiting for resources: a learner requests {allocation.learner}, "
                f"and an actor {allocation.actor}."
            )

    def _print_message(self, index: int, message: str) -> None:
        print_notice(f"{self._trial_specs[index].config.out.rpartition('/')[2]}: {message}")
