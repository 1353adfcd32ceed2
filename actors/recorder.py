"""Preallocated buffers that record the active episode of each environment, step by step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import WON_UNDEFINED, EnvIndices, StepBatch
from qfleet.formats.episode import Episode
from qfleet.formats.episode_schema import BASE_FIELDS, EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeMetadata, EpisodeStats


class EpisodeRecorder:
    """Records the fields of `schema` for the environments that write to `step_batch`.

    Row t of an environment's buffers has the per-row fields of step t, and the per-transition fields of the
    transition that led to it. So row 0 of a per-transition field is unused.
    """

    def __init__(self, schema: EpisodeSchema, step_batch: StepBatch) -> None:
        env_count, row_count = len(step_batch.reward), schema.spec.episode_limit + 1
        self._schema, self._step_batch = schema, step_batch
        self._buffers = {
            field.name: np.empty((env_count, row_count, *schema.get_step_shape(field)), field.dtype)
            for field in schema.fields
        }
        self._extra_names = {field.name for field in schema.extra_fields}
        self._step_counts = np.zeros(env_count, np.int64)
        self.previous_actions = np.empty((env_count, schema.spec.n_agents), np.int64)
        """The latest actions [envs, agents], or −1 before an episode's first."""
        sources: dict[str, Any] = vars(step_batch) | {
            "actions": self.previous_actions,
            "rewards": step_batch.reward,
        }
        self._buffers_and_sources = [
            (self._buffers[field.name], sources[field.name]) for field in BASE_FIELDS
        ]

    def start_episode(self, env_index: int) -> None:
        """Discard the episode recorded for `env_index`, and start a new one."""
        self._step_counts[env_index] = 0
        self.previous_actions[env_index] = -1
        for field in self._schema.extra_fields:
            self._buffers[field.name][env_index] = field.padding

    def record_observations(self, env_indices: EnvIndices) -> NDArray[np.bool_]:
        """Record the latest step of `env_indices`, and return a mask of those whose episode has ended."""
        rows = env_indices, self._step_counts[env_indices]
        for buffer, source in self._buffers_and_sources:
            buffer[rows] = source[env_indices]
        return self._step_batch.terminated[env_indices] | self._step_batch.truncated[env_indices]

    def record_actions(
        self,
        env_indices: EnvIndices,
        actions: NDArray[np.int64],
        extras: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        """Record the `actions` [len(env_indices), agents] selected at the latest observations.

        `extras` has an array [len(env_indices), ...] for each extra field of the schema. If it is empty,
        those fields keep their padding value, as a per-row field does in an episode's final row.
        """
        if extras:
            self._record_extras(env_indices, extras)
        self._step_counts[env_indices] += 1
        self.previous_actions[env_indices] = actions

    def _record_extras(self, env_indices: EnvIndices, extras: Mapping[str, NDArray[Any]]) -> None:
        if extras.keys() != self._extra_names:
            raise ValueError(
                f"extras should have the keys {sorted(self._extra_names)}, not {sorted(extras)}."
            )
        steps = self._step_counts[env_indices]
        for field in self._schema.extra_fields:
            values = extras[field.name]
            if values.shape != (expected_shape := (len(steps), *self._schema.get_step_shape(field))):
                raise ValueError(
                    f"extras['{field.name}'] should have shape {expected_shape}, not {values.shape}."
                )
            self._buffers[field.name][env_indices, steps if field.is_per_row else steps + 1] = values

    def get_stats(self, env_index: int) -> EpisodeStats:
        """Return the length, the total reward and the win flag of the episode that ended in `env_index`."""
        length, won = int(self._step_counts[env_index]), self._step_batch.won[env_index]
        total_reward = float(self._buffers["rewards"][env_index, 1 : length + 1].sum(dtype=np.float64))
        return EpisodeStats(
            length=length, total_reward=total_reward, won=None if won == WON_UNDEFINED else bool(won)
        )

    def get_episode(self, env_index: int, metadata: EpisodeMetadata) -> Episode:
        """Return the episode that ended in `env_index`, as views that `start_episode` invalidates."""
        row_count = self._step_counts[env_index] + 1
        arrays = {
            field.name: self._buffers[field.name][env_index, 0 if field.is_per_row else 1 : row_count]
            for field in self._schema.fields
        }
        return Episode.from_arrays(
            self._schema.fields,
            arrays,
            metadata=metadata,
            terminated=bool(self._step_batch.terminated[env_index]),
            truncated=bool(self._step_batch.truncated[env_index]),
        )
