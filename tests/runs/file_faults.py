"""Injection of file errors into a run directory, and snapshots that show whether its files changed."""

import errno
from contextlib import contextmanager
from fnmatch import fnmatch
from unittest.mock import patch


@contextmanager
def inject_io_error(owner, function_name, pattern, count=10**9):
    """Make the first `count` calls for a path that matches `pattern` fail with EIO."""

    def call_or_fail(path, *arguments, **options):
        if fnmatch(str(path), pattern) and next(failures, None) is not None:
            raise OSError(errno.EIO, "Input/output error", str(path))
        return function(path, *arguments, **options)

    function, failures = getattr(owner, function_name), iter(range(count))
    with patch.object(owner, function_name, call_or_fail):
        yield


def read_files(directory):
    """Return the contents of each file under `directory` by its path, except for the lease files."""
    paths = [path for path in directory.rglob("*") if path.is_file() and "lease" not in path.parts]
    return {path: path.read_bytes() for path in paths}
