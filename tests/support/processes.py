"""Polling utilities for tests that wait for other processes."""

import time

import psutil


def wait_until(condition, timeout_s=30):
    """Poll `condition()` and return its first truthy value. Fails the test after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after timeout_s={timeout_s}."
        time.sleep(0.01)
    return value


def has_exited(pid):
    """Return whether the process `pid` is a zombie or no longer exists."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
