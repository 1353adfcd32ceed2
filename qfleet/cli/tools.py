"""The commands `list`, `doctor`, `bench`, `analyze` and `monitor`."""

import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import qfleet
from qfleet.cli.common import AsJson, Overrides, translate_errors_to_exit_codes

app = typer.Typer()


def _print_keys(as_json: bool) -> None:
    from qfleet.api import list_keys

    entries = [entry for section in list_keys().values() for entry in section]
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries], indent=2))
        return
    for entry in entries:
        default, valid_values = entry.format_default(), entry.format_valid_values()
        print(
            entry.key + (f" = {default}" if default else "") + (f"  ({valid_values})" if valid_values else "")
        )
        print(textwrap.indent(textwrap.fill(entry.description, 96), "    "))
    print("\n* The default depends on env, algo and preset. The value shown is the quick start's.")


@app.command("list")
def list_choices(
    keys: Annotated[bool, typer.Option("--keys", help="List the config keys instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the algorithms and the environments, or the config keys."""
    if keys:
        _print_keys(as_json)
        return
    choices = qfleet.catalogue()
    if as_json:
        print(json.dumps(choices, indent=2))
        return
    print("Algorithms (algo=NAME)")
    for name, summary in choices["algorithms"].items():
        print(f"  {name:<15}{summary}")
    print("\nEnvironments (env=FAMILY/SCENARIO)")
    for name, family in choices["environments"].items():
        names = [f"{name}/{scenario}" for scenario in [*family["scenarios"], family["pattern"]] if scenario]
        print(f"  {name:<15}{family['summary']}")
        print(textwrap.indent(textwrap.fill("  ".join(names), 83, break_on_hyphens=False), " " * 17))


@app.command()
def doctor(
    env: Annotated[str | None, typer.Argument(help="An environment to check.")] = None,
    overrides: Overrides = None,
) -> None:
    """Check the installation and, if an environment is given, its outputs on random episodes."""
    with translate_errors_to_exit_codes():
        checks = qfleet.doctor(env, *overrides or [])
    for check in checks:
        print(f"{check.status:<9}{check.name}: {check.detail}")
    if any(check.status == "failed" for check in checks):
        raise typer.Exit(1)


@app.command()
def bench(
    overrides: Overrides = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Measure only learner, actor, replay or run. Repeatable.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="Duration of each measurement.")] = 5.0,
) -> None:
    """Measure throughput on this machine, and recommend the numbers of actors and shards.

    Settings are as for train. The default environment is skirmish/protoss_5_vs_5.
    """
    with translate_errors_to_exit_codes():
        for line in qfleet.benchmark(*overrides or [], parts=only, seconds=seconds):
            print(line, flush=True)


@app.command()
def analyze(
    overrides: Overrides = None,
    epsilon: Annotated[float, typer.Option(help="Probability of a random action.")] = 0.2,
    alpha: Annotated[float, typer.Option(help="Fraction by which shaping lowers an inferior target.")] = 0.1,
    margin: Annotated[float, typer.Option(help="Minimum relative gain of a superior action.")] = 0.1,
    out: Annotated[Path, typer.Option(help="Path of the plot: .png, .pdf or .svg.")] = Path(
        "transitions.png"
    ),
    as_json: AsJson = False,
) -> None:
    """Find the fixed points of an additive value function on a matrix game, with and without GVR's shaping.

    Settings select the game as for train. The default is matrix/3x3.

    Example: qfleet analyze env_args.payoff='[[11, -30, 0], [-30, 7, 6], [0, 0, 5]]' --epsilon 0.5
    """
    from qfleet.analysis.formatting import format_analysis

    sources = [f"env={text}" if re.fullmatch(r"matrix/\w+", text) else text for text in overrides or []]
    with translate_errors_to_exit_codes():
        analysis = qfleet.analyze(*sources, epsilon=epsilon, alpha=alpha, margin=margin, picture=out)
    print(
        json.dumps(analysis) if as_json else "\n".join([*format_analysis(analysis), f"The plot is in {out}."])
    )


@app.command()
def monitor(
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port of Grafana.")] = 3000,
    prometheus_port: Annotated[int, typer.Option(min=1, max=65535, help="Port of Prometheus.")] = 9091,
    directory: Annotated[
        Path | None,
        typer.Option("--folder", help="Directory for config and data. Default: ~/.cache/qfleet/monitor."),
    ] = None,
) -> None:
    """Start Prometheus and Grafana on loopback, for every run and sweep started on this machine."""
    from qfleet.monitoring.servers import run_servers
    from qfleet.system.cache_directory import get_cache_directory

    path = (directory or get_cache_directory() / "monitor").expanduser().absolute()
    with translate_errors_to_exit_codes():
        run_servers(path, port, prometheus_port, lambda line: print(line, flush=True))
