"""The arguments and exit codes that all commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import qfleet

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[FILE.yaml ...] [key=value ...]", show_default=False)
]
RunLocation = Annotated[str, typer.Argument(help="A run directory, local or s3://.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code", help="Allow the code of a run that you did not start on this machine to execute."
    ),
]

OVERRIDE_CONTEXT_SETTINGS = {"ignore_unknown_options": True}
"""Passes unknown options on, so that the error for a PyMARL option can name the equivalent key."""


@contextmanager
def translate_errors_to_exit_codes() -> Iterator[None]:
    """Print a ConfigError or RunError without a traceback, and exit with the documented code."""
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except qfleet.ConfigError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except qfleet.RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
