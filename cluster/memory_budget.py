"""The memory estimate of a run, and the division of memory between replay shards and the learner's cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from qfleet.cluster.runtime import get_runtime
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.formats.episode_schema import EpisodeSchema

_ACTOR_PROCESS_BYTES = 500 * 10**6
_SHARD_PROCESS_BYTES = 200 * 10**6
_USABLE_FRACTION = 0.9
"""The fraction of the free memory that a run may use. Ray kills processes when a host is nearly full."""


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in GB, or in whole MB below 0.1 GB."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e8 else f"{math.ceil(byte_count / 1e6)} MB"


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a run needs once its replay buffer is full."""

    episode_bytes: int
    """The size of one episode of typical length."""
    buffer_bytes: int
    """The size of all episodes in the shards, at their typical length."""
    max_buffer_bytes: int
    """The size of all episodes in the shards, if each reaches the episode limit."""
    overhead_bytes: int
    """The working memory of an update, the learner's retained data and the base memory of all processes."""

    @property
    def required_bytes(self) -> int:
        """The minimum free memory in which the run fits."""
        return math.ceil((self.buffer_bytes + self.overhead_bytes) / _USABLE_FRACTION)

    @property
    def recommended_bytes(self) -> int:
        """Enough free memory to cache the whole buffer too, and for episodes of twice the typical length."""
        return self.required_bytes + math.ceil(2 * self.buffer_bytes / _USABLE_FRACTION)

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.buffer_bytes)} for the buffer "
            f"at {self.episode_bytes / 1e6:.2g} MB per episode, "
            f"{format_bytes(self.overhead_bytes)} for updates and processes, "
            f"and up to {format_bytes(self.buffer_bytes)} more for the learner's cache, if available"
        )


def _estimate_actor_bytes(config: RunConfig) -> int:
    """Return the memory of one actor process and its environments."""
    return _ACTOR_PROCESS_BYTES + config.actors.envs * config.env_config.family.bytes_per_env


def _estimate_process_bytes(config: RunConfig) -> int:
    """Return the memory of all processes before they store any episode."""
    runtime = get_runtime(config)
    workers = runtime.count_workers(config)
    actor_bytes = max(workers.actors, 1) * _estimate_actor_bytes(config)
    return runtime.overhead_bytes + actor_bytes + workers.shards * _SHARD_PROCESS_BYTES


def compute_max_in_flight(config: RunConfig) -> int:
    """Return the maximum number of training episodes that are started but not yet admitted to replay."""
    return sum(assignment.max_in_flight for assignment in get_runtime(config).assign_actors(config))


def _count_stored_episodes(config: RunConfig) -> int:
    """Return `replay.capacity` plus the number of episodes that await admission or deletion."""
    pending_count = compute_max_in_flight(config) + 3 * config.learner.episodes_per_update
    episode_count = config.replay.capacity + pending_count
    if config.greedy_every:
        episode_count += (config.learner.batch_size + pending_count) // config.greedy_every
        episode_count += config.actors.count
    return episode_count


def estimate_memory(config: RunConfig, spec: EnvSpec) -> MemoryEstimate:
    """Return the memory estimate of the run `config` on an environment with the sizes `spec`."""
    learner_config, algorithm, schema = config.learner, config.algorithm, EpisodeSchema(spec)
    length = math.ceil(config.env_config.family.typical_length_fraction * spec.episode_limit)
    metadata_bytes = schema.max_record_bytes - schema.get_episode_bytes(spec.episode_limit)
    episode_bytes = schema.get_episode_bytes(length) + metadata_bytes
    activation_bytes = 4 * spec.n_agents * (length + 1) * algorithm.count_activations(spec, learner_config)
    batch_episode_count = learner_config.batch_size + algorithm.count_extra_batch_episodes(learner_config)
    update_bytes = batch_episode_count * (4 * episode_bytes + activation_bytes)
    retained_bytes = algorithm.count_retained_episodes(learner_config) * episode_bytes
    if learner_config.diagnostics.unseen:  # Each step adds n + 1 keys of 8 bytes, which a merge copies.
        retained_bytes += 16 * (spec.n_agents + 1) * config.last_step
    stored_count = _count_stored_episodes(config)
    buffer_bytes = stored_count * episode_bytes
    return MemoryEstimate(
        episode_bytes=episode_bytes,
        buffer_bytes=min(buffer_bytes, config.replay.max_bytes or buffer_bytes),
        max_buffer_bytes=stored_count * schema.max_record_bytes,
        overhead_bytes=update_bytes + retained_bytes + _estimate_process_bytes(config),
    )


class MemoryByRole(NamedTuple):
    """The memory in bytes of one process of each role. `learner` includes the run's driver process."""

    learner: int
    shard: int
    actor: int


def estimate_memory_by_role(config: RunConfig, spec: EnvSpec, on_gpu: bool) -> MemoryByRole:
    """Return the host memory of each role. With `on_gpu`, the learner's cache takes none of it."""
    estimate, actor_bytes = estimate_memory(config, spec), _estimate_actor_bytes(config)
    shard_bytes = estimate.buffer_bytes // config.replay.shards + _SHARD_PROCESS_BYTES
    cache_bytes = 0 if on_gpu else estimate.buffer_bytes
    workers = get_runtime(config).count_workers(config)
    worker_bytes = workers.shards * shard_bytes + workers.actors * actor_bytes
    total_bytes = estimate.buffer_bytes + estimate.overhead_bytes + cache_bytes
    return MemoryByRole(total_bytes - worker_bytes, shard_bytes, actor_bytes)


@dataclass(frozen=True)
class MemoryLimits:
    """The byte limits that a run enforces."""

    shard_bytes: int
    """The limit of each replay shard."""
    cache_bytes: int
    """The limit of the learner's episode cache in host memory. It is 0 for a cache on a GPU."""


def allocate_memory(config: RunConfig, spec: EnvSpec, available_bytes: int, on_gpu: bool) -> MemoryLimits:
    """Divide `available_bytes` between the shards and the cache. Raise ConfigError if the run does not fit.

    The buffer is allocated first. Half of the remainder goes to the cache, and half to longer episodes.
    """
    estimate = estimate_memory(config, spec)
    requested_cache_bytes = 0 if on_gpu else config.learner.cache_bytes
    cache_bytes = min(requested_cache_bytes or 0, estimate.max_buffer_bytes)
    usable_bytes = int(_USABLE_FRACTION * available_bytes)
    spare_bytes = usable_bytes - estimate.buffer_bytes - estimate.overhead_bytes - cache_bytes
    if spare_bytes < 0:
        max_capacity = config.replay.capacity + spare_bytes // estimate.episode_bytes
        hint = "Lower replay.capacity, learner.batch_size, actors.count or actors.envs"
        if max_capacity >= config.learner.batch_size:
            hint = f"Lower replay.capacity to {max_capacity} or less"
        hint += ", or lower learner.cache_bytes" if cache_bytes else ""
        raise ConfigError(
            f"This run will not fit in {_USABLE_FRACTION:.0%} of the {format_bytes(available_bytes)} "
            f"of free memory. It needs about {estimate}. {hint}. "
            "If the episodes are shorter than estimated, set replay.max_bytes to the buffer's actual size."
        )
    if requested_cache_bytes is None:
        cache_bytes = min(estimate.max_buffer_bytes, spare_bytes // 2)
        spare_bytes -= cache_bytes
    if config.replay.max_bytes:
        return MemoryLimits(config.replay.max_bytes // config.replay.shards, cache_bytes)
    max_record_bytes = EpisodeSchema(spec).max_record_bytes
    imbalance_bytes = config.actors.count * max_record_bytes
    # A restarted actor has its full `max_in_flight` while the old one's unadmitted episodes await deletion.
    orphan_bytes = compute_max_in_flight(config) * max_record_bytes
    # Each actor restart can unbalance the shards by one more episode, so this bound is not divided among
    # them. The margin of 25% prevents a memory alert for a buffer that cannot exceed its limit.
    max_shard_bytes = (estimate.max_buffer_bytes + orphan_bytes) * 5 // 4
    shard_bytes = min(max_shard_bytes, (estimate.buffer_bytes + spare_bytes) // config.replay.shards)
    return MemoryLimits(shard_bytes + imbalance_bytes, cache_bytes)
