"""The `qfleet` command."""

from typing import Annotated

import typer

from qfleet.cli import policies, results, runs, tools

app = typer.Typer(
    help="Distributed actor-learner training for cooperative multi-agent RL.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in runs, results, policies, tools:
    app.add_typer(commands.app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"qfleet {version('qfleet')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None: ...


def main() -> None:
    """Run the command that `sys.argv` specifies."""
    app(prog_name="qfleet")
