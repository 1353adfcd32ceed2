"""The command `report`."""

from typing import Annotated

import typer

from qfleet.cli.common import translate_errors_to_exit_codes

app = typer.Typer()


@app.command()
def report(
    directories: Annotated[
        list[str],
        typer.Argument(metavar="DIRECTORY...", help="Run directories or their ancestors, local or s3://."),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Output directory.")] = "report",
    at_step: Annotated[
        str | None, typer.Option(metavar="STEP", help="Score every run at this step, such as 2M.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The metric to report. Default: win rate, else return.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="The method to compare with. Default: qmix, else the first."),
    ] = None,
    ignore_keys: Annotated[
        list[str] | None,
        typer.Option("--ignore-key", metavar="KEY", help="A key that must not separate runs. Repeatable."),
    ] = None,
) -> None:
    """Write learning curves, tables and statistics for runs of qfleet and of PyMARL (sacred).

    Example: qfleet report runs/sweep pymarl2/results/sacred --at-step 2M
    """
    from qfleet.results import api

    with translate_errors_to_exit_codes():
        result = api.report(
            *directories,
            out=out,
            at_step=at_step,
            metric=metric,
            baseline=baseline,
            ignore_keys=ignore_keys or (),
        )
    print(f"{result.text}\nThe report is in {result.page}")
