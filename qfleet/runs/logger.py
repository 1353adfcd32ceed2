"""The driver's logger, which writes a run's events to its directory and reports progress to a listener."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Protocol

from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import dump_config
from qfleet.core.redaction import redact_text
from qfleet.core.specs import EnvSpec
from qfleet.formats.manifest import CheckpointState, Manifest
from qfleet.formats.weights import Arrays, add_prefix, decode_weights, serialize_arrays
from qfleet.messaging import events
from qfleet.runs import directory
from qfleet.runs.directory import ProcessInfo, Summary
from qfleet.runs.metrics_writer import MetricsWriter
from qfleet.runs.scrape_targets import ScrapeTargets, make_scrape_target
from qfleet.runs.summary import create_summary, get_evaluation_metrics, roll_back_summary
from qfleet.runs.wandb_writer import WandbWriter
from qfleet.runs.writer import AsyncRunWriter
from qfleet.system.storage import StorageError

_SUMMARY_INTERVAL_S = 1.0
_RESERVED_SPACE_FILE = "lease/reserve"
"""Reserves disk space that is freed at the end, so that a full disk can still store the final summary."""


class ProgressListener(Protocol):
    """Receives the progress of a run, for display."""

    def on_progress(self, summary: Summary) -> None:
        """Receive the current summary, about once a second and after each evaluation."""

    def on_notice(self, message: str) -> None:
        """Receive a message for the user."""


class RunLogger:
    """Records a run's events as its summary, metrics, log, weights files and checkpoint manifests."""

    def __init__(
        self,
        config: RunConfig,
        spec: EnvSpec,
        writer: AsyncRunWriter,
        previous_summary: Summary,
        listener: ProgressListener,
        publish_targets: Callable[[ScrapeTargets], None],
    ) -> None:
        """Continue the totals of `previous_summary`. `publish_targets` is called about once a second."""
        self._config, self._spec = config, spec
        self._writer, self._listener, self._publish_targets = writer, listener, publish_targets
        self._staging, self._local_storage = writer.staging, writer.staging.local_storage
        self.summary = create_summary(config, previous_summary)
        self.final_event: events.TrainingFinishedEvent | None = None
        self._start_s: float = time.monotonic() - self.summary["wall_s"]
        self._summary_due_s = 0.0
        self._metrics_writer: MetricsWriter | None = None
        self._latest_metrics: dict[str, float] = {}
        self._generation = self._checkpoint_row_count = 0
        self._targets: ScrapeTargets = []
        self._checkpoint_time_s = time.monotonic()
        self._config_values = config.model_dump()
        self._wandb = WandbWriter(config, self._local_storage, self._try_log_notice)
        writer.set_outage_callback(self._try_log_notice)

    @property
    def wall_s(self) -> float:
        """The wall time over all starts of the run, including time spent on work that was rolled back."""
        return round(time.monotonic() - self._start_s, 3)

    def get_metrics(self) -> Mapping[str, float]:
        """Return the latest value of each metric and the run's progress, by Prometheus series name."""
        return self._latest_metrics | {
            "env_steps": self.summary["env_steps"],
            "stop_at": self.summary["stop_at"],
            "restarts_total": self.summary["restarts"],
            "checkpoint_age_seconds": time.monotonic() - self._checkpoint_time_s,
            "checkpoint_interval_seconds": self._config.checkpoint.interval_s,
        }

    def start_generation(self) -> tuple[int, CheckpointState | None]:
        """Roll the run directory back to the latest checkpoint. Return the new generation and that state."""
        self._generation, manifest = self._writer.start_generation(), self._writer.checkpoints.latest
        if not self._staging.is_remote:
            self._local_storage.write(_RESERVED_SPACE_FILE, [bytes(2**16)], is_durable=False)
        if self._metrics_writer:
            self._metrics_writer.close()
        expected_row_count = manifest.metrics_row_count if manifest else 0
        self._metrics_writer = MetricsWriter(
            self._staging, expected_row_count, self._generation, time.time() - self.wall_s
        )
        rows = self._metrics_writer.retained_rows
        if len(rows) < expected_row_count:
            self.log_notice(
                f"{directory.METRICS_FILE} is missing {expected_row_count - len(rows)} of the "
                f"{expected_row_count} rows that precede the checkpoint."
            )
        self._wandb.start_generation(rows)
        self.summary = roll_back_summary(self.summary, manifest, rows)
        self._start_s = time.monotonic() - max(self.wall_s, self.summary["wall_s"])
        self._latest_metrics = {}
        self.record_processes([], {})
        self._write_summary()
        return self._generation, manifest.state if manifest else None

    def record_processes(
        self, processes: Sequence[ProcessInfo], endpoints: Mapping[str, tuple[str, str]]
    ) -> None:
        """Write the live `processes` and the scrape targets.

        `endpoints` maps each `slot` label, such as `actor-0`, to its host and metrics address.
        """
        self._write_json(directory.PROCESSES_FILE, [process._asdict() for process in processes])
        *_, sweep_name, run_name = self.summary["out"].split("/")
        self._targets = [
            make_scrape_target(
                address, sweep=sweep_name, run=f"{sweep_name}/{run_name}", slot=slot, node=host
            )
            for slot, (host, address) in endpoints.items()
        ]
        self._write_json(directory.SCRAPE_TARGETS_FILE, self._targets)
        self._publish_targets(self._targets)

    def log_notice(self, message: str, detail: str = "") -> None:
        """Send `message` to the listener, and append `message` and `detail` to `log.txt`."""
        message = self.redact(message)
        self._listener.on_notice(message)
        self._append_to_log(f"{message}\n{self.redact(detail)}")

    def redact(self, text: str) -> str:
        """Return `text` without the credentials in the run's config."""
        return redact_text(text, self._config_values)

    def record_restart(self, message: str, detail: str = "") -> None:
        """Count a restart in the summary, and log `message` and `detail`."""
        self.summary["restarts"] += 1
        self.log_notice(message, detail)

    def handle_event(self, event: events.Event) -> None:
        """Record an event from a worker. Requires `start_generation`. Raises if the lease is lost."""
        assert self._metrics_writer
        self._writer.lease.verify_if_stale()
        match event:
            case events.ProgressEvent() | events.LearnerBackendEvent():
                self.summary |= asdict(event)
            case events.MetricsEvent(row):
                self._metrics_writer.write_row(row := {**row, "wall_s": self.wall_s})
                self._wandb.queue_row(row)
                self._latest_metrics = self._latest_metrics | row
                if evaluation_metrics := get_evaluation_metrics(row):
                    self.summary |= evaluation_metrics
                    self._write_summary()
            case events.LogEvent(message):
                self.log_notice(message)
            case events.EnvRestartEvent(actor_id, cause, has_aborted_episode):
                self.summary["aborted_episodes"] += has_aborted_episode
                suffix = ", and its episode is not counted" if has_aborted_episode else ""
                self.record_restart(
                    f"An environment of actor {actor_id} is restarted{suffix}; see log.txt for the cause.",
                    cause,
                )
            case events.ReplayRestoredEvent(restored_count, lost_count):
                self.summary["lost_episodes"] += lost_count
                self.log_notice(
                    f"{restored_count:,} episodes were restored from the checkpoint or the learner's cache, "
                    f"and {lost_count:,} are lost."
                )
            case events.BestWeightsEvent(weights, step):
                arrays = add_prefix("agent.", decode_weights(weights))
                self._write_weights(
                    directory.BEST_WEIGHTS_FILE, arrays, updates=weights.version, env_steps=step
                )
            case events.CheckpointStartedEvent():
                self._checkpoint_row_count = self._metrics_writer.row_count
            case CheckpointState():
                self._checkpoint_time_s = time.monotonic()
                manifest = Manifest(
                    config=dump_config(self._config),
                    spec=self._spec,
                    metrics_row_count=self._checkpoint_row_count,
                    state=event,
                )
                self._writer.commit_async(manifest)
            case events.TrainingFinishedEvent(weights):
                arrays = decode_weights(weights)
                self._write_weights(directory.FINAL_WEIGHTS_FILE, arrays, updates=weights.version)
                self.final_event = event

    def poll(self) -> None:
        """Write the summary and do the other periodic work, if due. Raises if a background write failed."""
        if self.wall_s >= self._summary_due_s:
            self._writer.poll()
            self._wandb.send_rows(self._get_committed_row_count())
            self._publish_targets(self._targets)
            self._write_summary()

    def close(self, status: str, reason: str | None) -> None:
        """Record the run's final `status` and its `reason`, and close the metrics writers."""
        if self._metrics_writer:
            self._metrics_writer.close()
        try:
            if status == "interrupted" or not self._metrics_writer:  # A resume discards the uncommitted rows.
                self._wandb.send_last_rows(self._get_committed_row_count())
            else:
                self._wandb.send_last_rows(self._metrics_writer.row_count)
            self._write_result(status, reason and self.redact(reason))
        finally:
            self._wandb.close(has_failed=status == "failed")

    def _get_committed_row_count(self) -> int:
        """Return the number of metrics rows that this generation's latest checkpoint covers, or 0."""
        manifest = self._writer.checkpoints.latest
        return manifest.metrics_row_count if manifest and manifest.state.generation == self._generation else 0

    def _write_weights(self, name: str, arrays: Arrays, **metadata: int) -> None:
        # `epoch` is the stored name of the generation.
        self._writer.write_async(name, serialize_arrays(arrays, epoch=self._generation, **metadata))

    def _write_result(self, status: str, reason: str | None) -> None:
        self._local_storage.delete(_RESERVED_SPACE_FILE)
        self.summary |= {"status": status} | ({"reason": reason} if reason else {})
        self._write_summary()
        self.record_processes([], {})
        if reason:
            with suppress(StorageError):
                self._append_to_log(f"The run is {status}: {reason}")
        self._staging.sync(is_final=True)

    def _try_log_notice(self, message: str) -> None:
        with suppress(StorageError):
            self.log_notice(message)

    def _append_to_log(self, text: str) -> None:
        with (
            self._local_storage.translate_write_errors(directory.LOG_FILE),
            (self._staging.path / directory.LOG_FILE).open("a", encoding="utf-8") as log,
        ):
            log.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {text.strip()}\n")

    def _write_summary(self) -> None:
        manifest = self._writer.checkpoints.latest
        self.summary |= {
            "wall_s": self.wall_s,
            "checkpoint_env_steps": manifest.state.counters.env_steps if manifest else None,
            "written_at": round(time.time(), 3),
        }
        self._summary_due_s = self.wall_s + _SUMMARY_INTERVAL_S
        self._write_json(directory.SUMMARY_FILE, self.summary)
        self._listener.on_progress(self.summary)

    def _write_json(self, name: str, value: object) -> None:
        self._local_storage.write(name, [json.dumps(value, indent=2).encode(), b"\n"], is_durable=False)
