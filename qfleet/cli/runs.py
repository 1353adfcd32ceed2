"""The commands `train`, `resume`, `sweep` and `status`."""

import json
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import qfleet
from qfleet.cli.common import (
    OVERRIDE_CONTEXT_SETTINGS,
    AsJson,
    Overrides,
    RunLocation,
    TrustCode,
    translate_errors_to_exit_codes,
)

app = typer.Typer()


@app.command(context_settings=OVERRIDE_CONTEXT_SETTINGS)
def train(
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in out= if it exists.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Train one run. Later settings override earlier ones. Without settings, train the quick start.

    Example: qfleet train env=smax/2s3z algo=aeqmix steps=1M seed=1 out=runs/first
    """
    with translate_errors_to_exit_codes():
        qfleet.train(*overrides or [], resume=resume, trust_code=trust_code)


@app.command("resume", context_settings=OVERRIDE_CONTEXT_SETTINGS)
def resume_run(run: RunLocation, overrides: Overrides = None, trust_code: TrustCode = False) -> None:
    """Resume a run from its latest checkpoint.

    Example: qfleet resume runs/first actors.count=8 stop_at=20M
    """
    with translate_errors_to_exit_codes():
        qfleet.resume(run, *overrides or [], trust_code=trust_code)


@app.command(context_settings=OVERRIDE_CONTEXT_SETTINGS)
def sweep(
    file: Annotated[
        Path, typer.Argument(metavar="FILE.yaml", help="A sweep file with the sections base and grid.")
    ],
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate every run, and estimate resources and time.")
    ] = False,
    index: Annotated[
        int | None, typer.Option(help="Train only the run with this zero-based index, without Ray Tune.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Train a grid of runs. A rerun skips finished runs and resumes the others.

    The sweep continues if its terminal closes.

    Example: qfleet sweep sweep.yaml grid.seed=[0,1,2] out=runs/first-sweep
    """
    from qfleet.cli import formatting

    with translate_errors_to_exit_codes():
        if dry_run:
            print(
                *formatting.format_estimate(qfleet.forecast(file, *overrides or [], trust_code=trust_code)),
                sep="\n",
            )
            return
        if index is None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        runs = qfleet.sweep(file, *overrides or [], index=index, trust_code=trust_code)
    with suppress(OSError):
        print(*formatting.format_sweep(runs), sep="\n", flush=True)
    if any(run["status"] not in ("finished", "interrupted") for run in runs):
        raise typer.Exit(1)


@app.command()
def status(run: RunLocation, as_json: AsJson = False) -> None:
    """Show the status of a run, or of all runs in a directory."""
    from qfleet.cli import formatting

    with translate_errors_to_exit_codes():
        summary = qfleet.status(run)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print(
            *(
                formatting.format_sweep(summary["runs"])
                if "runs" in summary
                else formatting.format_run(summary)
            ),
            sep="\n",
        )
