"""Messages to the user's terminal."""

import sys
from contextlib import suppress


def print_notice(text: str) -> None:
    """Print `text` to stderr. Write errors are ignored, so that a closed terminal does not stop a run."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)
