"""Base classes of the errors whose messages are shown to the user without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class RunError(RuntimeError):
    """The run failed. The message is the cause, which `summary.json` stores as `reason`."""


class RecoverableError(RunError):
    """A restartable process or service failed, so the run can continue."""


class CorruptDataError(RunError):
    """Stored or received data is invalid or exceeds a size limit. Never raised for an I/O error."""


class ConfigError(ValueError):
    """Invalid input that the user can fix, detected before the run starts. The message is shown verbatim."""


@contextmanager
def raise_as_config_error() -> Iterator[None]:
    """Convert a RunError to a ConfigError, for storage errors that occur before the run starts."""
    try:
        yield
    except RunError as error:
        raise ConfigError(str(error).rstrip(".") + ".") from None
