"""The `replay.*` config keys."""

from typing import Annotated

from pydantic import Field

from qfleet.core.settings import PositiveCount, Settings

MAX_EPISODE_BYTES = 256 * 2**20
"""The size limit of a stored episode. A full-length protoss 20v23 episode is 7 MB."""


class ReplayConfig(Settings):
    """Settings of the replay buffer."""

    capacity: Annotated[PositiveCount, Field(le=1_000_000)] = 5000
    """Maximum number of episodes in the replay buffer, summed over all shards."""
    shards: Annotated[PositiveCount, Field(le=256)] = 1
    """Number of replay server processes that the buffer is partitioned across."""
    max_bytes: PositiveCount | None = None
    """Memory limit of all replay shards together, in bytes. A run that exceeds it fails. By default it is
    derived from the available memory."""
