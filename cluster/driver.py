"""The driver: executes a planned run, and restarts it from a checkpoint after a recoverable failure.

Each start or restart of the learner begins a new generation.
"""

import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from qfleet.cluster.crash_loops import CrashLoopDetector
from qfleet.cluster.plan import ResumePoint, RunPlan
from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import encode_config
from qfleet.core.errors import ConfigError, RecoverableError, RunError, raise_as_config_error
from qfleet.core.redaction import redact_text
from qfleet.formats.weights import Arrays
from qfleet.runs.directory import (
    CODE_FILE,
    CONFIG_FILE,
    FINAL_WEIGHTS_FILE,
    PROCESSES_FILE,
    SUMMARY_FILE,
    RunDirectory,
    Summary,
)
from qfleet.runs.lease import Lease, LeaseLostError
from qfleet.runs.logger import ProgressListener, RunLogger
from qfleet.runs.resume import validate_resume
from qfleet.runs.scrape_targets import ScrapeTargetFile, ScrapeTargets
from qfleet.runs.summary import create_summary
from qfleet.runs.writer import AsyncRunWriter
from qfleet.system.signals import StopSignal


def run_training(
    plan: RunPlan,
    listener: ProgressListener,
    resume: bool = False,
    stop: StopSignal | None = None,
    publish_targets: Callable[[ScrapeTargets], None] | None = None,
) -> Summary:
    """Execute `plan` and return the run's summary.

    A sweep passes its `stop`, and `publish_targets` to receive the Prometheus scrape targets, which
    otherwise go to a file on this machine. Raise ConfigError if the run cannot start, RunError if it fails,
    and KeyboardInterrupt once a signal has stopped it cleanly.
    """
    directory, stop = RunDirectory(plan.config.out), stop or StopSignal(plan.config.max_wall_s)
    plan = replace(plan, config=plan.config.model_copy(update={"out": directory.location}))
    encoded_config, notices = encode_config(plan.config), list(plan.warnings)
    with plan.code.activate(), ExitStack() as cleanup:
        with raise_as_config_error():
            weights = None if resume else _load_initial_weights(plan, notices)
            lease = cleanup.enter_context(closing(Lease(directory.storage, listener.on_notice)))
            writer = cleanup.enter_context(closing(AsyncRunWriter(directory.storage, lease)))
            previous_summary: Summary = {}
            with suppress(ConfigError):
                previous_summary = directory.read_summary()
            if resume:
                weights = _prepare_resume(plan, directory, writer, previous_summary, notices)
            else:
                directory.check_unused()
            cleanup.enter_context(stop.handle_signals())
            # Before the first write, so that a runtime that cannot start leaves `out` unused.
            cleanup.enter_context(plan.runtime.open_session())
            if plan.code.modules:
                directory.storage.write(CODE_FILE, [plan.code.to_zip()])
            directory.storage.write(CONFIG_FILE, [encoded_config])
        publish_targets = publish_targets or ScrapeTargetFile(directory.location).publish
        logger = RunLogger(plan.config, plan.spec, writer, previous_summary, listener, publish_targets)
        try:
            for notice in notices:
                logger.log_notice(notice)
            _run_generations(plan, weights, writer, logger, stop)
            writer.flush()
        except LeaseLostError:
            raise
        except (KeyboardInterrupt, SystemExit):
            _close_after_error(writer, logger, "interrupted", "Stopped immediately.")
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, RunError) else traceback.format_exc()
            redacted_cause = redact_text(cause, plan.config.model_dump())
            _close_after_error(writer, logger, "failed", redacted_cause)
            # A traceback prints the chained error too.
            raise RunError(redacted_cause) from (error if _is_safe_to_print(error, plan.config) else None)
        if not (logger.final_event and logger.final_event.is_complete):
            logger.close("interrupted", f"Stopped by {stop.reason}.")
        else:
            if not logger.summary["updates"]:
                logger.log_notice(
                    "The weights are untrained: the run ended before it had collected "
                    f"learner.batch_size={plan.config.learner.batch_size} episodes."
                )
            logger.close("finished", None)
    if stop.requested_by:
        raise KeyboardInterrupt
    return logger.summary


def record_failure(config: RunConfig, reason: str) -> bool:
    """Store the status `failed` for a run that never started, or whose driver died before storing it.

    Return False, and change nothing, if the run has finished at `config.last_step`. Raise LeaseHeldError if
    another process holds the run's lease.
    """
    directory = RunDirectory(config.out)
    summary = create_summary(config, {}) | {"checkpoint_env_steps": None}
    with closing(Lease(directory.storage, lambda message: None)):
        with suppress(ConfigError):
            summary = directory.read_summary()
        if (summary["status"], summary.get("stop_at")) == ("finished", config.last_step):
            return False
        if not directory.storage.exists(CONFIG_FILE):
            directory.storage.write(CONFIG_FILE, [encode_config(config)])
        _write_final_summary(directory, summary, "failed", redact_text(reason, config.model_dump()))
    return True


def record_interruption(config: RunConfig, reason: str) -> None:
    """Store the status `interrupted` for a run whose driver has exited and left it `running`.

    Raise LeaseHeldError if another process holds the run's lease.
    """
    directory = RunDirectory(config.out)
    if directory.storage.exists(SUMMARY_FILE) and directory.read_summary()["status"] == "running":
        with closing(Lease(directory.storage, lambda message: None)):
            if (summary := directory.read_summary())["status"] == "running":
                _write_final_summary(directory, summary, "interrupted", reason)


def _write_final_summary(directory: RunDirectory, summary: Summary, status: str, reason: str) -> None:
    summary = summary | {"status": status, "reason": reason, "written_at": round(time.time(), 3)}
    directory.storage.write(PROCESSES_FILE, [b"[]"])
    directory.storage.write(SUMMARY_FILE, [json.dumps(summary, indent=2).encode()])


def _is_safe_to_print(error: BaseException, config: RunConfig) -> bool:
    """Return whether the traceback of `error`, with its chained errors, contains no credential."""
    text = "".join(traceback.format_exception(error))
    return redact_text(text, config.model_dump()) == text


def _load_initial_weights(plan: RunPlan, notices: list[str]) -> Arrays | None:
    """Return the weights that `start_from` names, if it is set. Append messages to `notices`."""
    if plan.config.start_from is None:
        return None
    from qfleet.cluster.warm_start import load_initial_weights

    return load_initial_weights(plan, plan.config.start_from, notices.append)


def _prepare_resume(
    plan: RunPlan,
    directory: RunDirectory,
    writer: AsyncRunWriter,
    previous_summary: Summary,
    notices: list[str],
) -> Arrays | None:
    """Validate the latest checkpoint or, if the run never had one, return the weights of `start_from`."""
    if manifest := writer.checkpoints.load_latest(notices.append):
        validate_resume(manifest, plan.config, plan.spec)
        notices.append(f"Resuming from the checkpoint at step {manifest.state.counters.env_steps:,}.")
        return None
    had_checkpoint = previous_summary.get("checkpoint_env_steps") is not None
    if had_checkpoint or directory.storage.exists(FINAL_WEIGHTS_FILE):
        raise ConfigError(
            f"The checkpoints of {directory.location} are missing, so it cannot be resumed. "
            f"A new run can start from its weights: start_from=RUN/{FINAL_WEIGHTS_FILE}."
        )
    weights = _load_initial_weights(plan, notices)
    if directory.find_run_file():
        notices.append("The run has no checkpoint, so it restarts from step 0.")
    return weights


def _run_generations(
    plan: RunPlan, weights: Arrays | None, writer: AsyncRunWriter, logger: RunLogger, stop: StopSignal
) -> None:
    """Run generations until one ends without a RecoverableError. Raise RunError on a crash loop."""
    crash_loop_detector, max_env_steps = CrashLoopDetector(), 0
    while True:
        resume_point = ResumePoint(*logger.start_generation(), weights=weights)
        try:
            plan.runtime.run(plan, resume_point, logger, stop)
            return
        except RecoverableError as error:
            cause = redact_text(str(error), plan.config.model_dump())
        writer.flush()
        if stop.reason:
            logger.log_notice("The run stops without a final checkpoint; see log.txt for the cause.", cause)
            return
        manifest = writer.checkpoints.load_latest(logger.log_notice)
        checkpoint_steps = manifest.state.counters.env_steps if manifest else 0
        max_env_steps = max(max_env_steps, logger.summary["env_steps"])
        # Either a later step than any generation has reached, or a later checkpoint, counts as progress.
        crash_loop_detector.record_failure("learner", max_env_steps + checkpoint_steps, cause)
        headline, _, detail = cause.partition("\n")
        logger.record_restart(f"{headline} The run restarts from step {checkpoint_steps:,}.", detail)


def _close_after_error(writer: AsyncRunWriter, logger: RunLogger, status: str, reason: str) -> None:
    """Store `status` and `reason` if possible. Suppress storage errors, which would mask the first error."""
    with suppress(RunError):
        writer.flush()
    with suppress(RunError):
        writer.lease.verify()
        logger.close(status, reason)
