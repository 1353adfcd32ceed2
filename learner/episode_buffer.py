"""A checkpointed list of episodes that an algorithm or a diagnostic keeps outside the replay buffer."""

import torch
from torch import Tensor

from qfleet.formats.episode_schema import BASE_FIELDS, EpisodeField
from qfleet.learner.batch import DeviceEpisode


class EpisodeBuffer:
    """Episodes on `device`, optionally with one priority each. A checkpoint stores their `fields`."""

    def __init__(self, device: torch.device, fields: tuple[EpisodeField, ...] = BASE_FIELDS) -> None:
        self._device, self._fields = device, fields
        self.episodes: list[DeviceEpisode] = []
        self.priorities: list[float] = []

    def state_dict(self) -> dict[str, Tensor]:
        """Return each episode's tensors under `INDEX.FIELD`, with `terminated` and `priorities`."""
        state = {
            f"{index}.{field.name}": arrays[field.name]
            for index, arrays in enumerate(episode.arrays for episode in self.episodes)
            for field in self._fields
        }
        return state | {
            "terminated": torch.tensor([episode.terminated for episode in self.episodes], dtype=torch.bool),
            "priorities": torch.tensor(self.priorities, dtype=torch.float64),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Replace the episodes and the priorities with those in `state`."""
        self.priorities = state["priorities"].tolist()
        self.episodes = [
            DeviceEpisode.from_arrays(
                self._fields,
                {field.name: state[f"{index}.{field.name}"].to(self._device) for field in self._fields},
                terminated=terminated,
            )
            for index, terminated in enumerate(state["terminated"].tolist())
        ]
