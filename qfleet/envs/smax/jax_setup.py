"""Import JAX and JaxMARL for an actor: on one CPU thread, with a compilation cache and without output.

JAX reads these environment variables once, so it must be imported only through this module. Values that the
user has set are kept.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from qfleet.system.cache_directory import get_cache_directory


@contextmanager
def _suppress_import_output() -> Iterator[None]:
    """Discard standard output, and restore `sys.stdout` and `sys.stderr` on exit.

    `redirect_stdout` is not enough: JaxMARL prints during its import, and also resets both streams to
    `sys.__stdout__` and `sys.__stderr__`.
    """
    saved_streams = {name: getattr(sys, name) for name in ("stdout", "__stdout__", "stderr")}
    vars(sys).update(stdout=io.StringIO(), __stdout__=io.StringIO())
    try:
        yield
    finally:
        vars(sys).update(saved_streams)


os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "1")
os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")

with _suppress_import_output():
    import jax
    import jax.numpy as jnp
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

__all__ = ["HeuristicEnemySMAX", "jax", "jnp", "map_name_to_scenario"]
