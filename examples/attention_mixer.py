"""A custom mixer: qfleet train learner.mixer=attention_mixer:AttentionMixer learner.mixer_args.heads=2"""

import torch
from torch import nn


class AttentionMixer(nn.Module):
    """Multi-head attention over the agents. All weights are non-negative, so the mixer is monotonic."""

    def __init__(self, spec, heads: int = 4, width: int = 64):
        super().__init__()
        self.heads = heads
        self.body = nn.Sequential(nn.Linear(spec.state_size, width), nn.ReLU())
        self.attention = nn.Linear(width, heads * spec.n_agents)
        self.scale = nn.Linear(width, heads)
        self.offset = nn.Linear(width, 1)

    def forward(self, q, state):
        """Map q [members, transitions, agents] and state [transitions, size] to [members, transitions]."""
        features = self.body(state)
        attention = self.attention(features).unflatten(1, (self.heads, -1)).softmax(dim=-1)
        weights = (self.scale(features).abs()[..., None] * attention).sum(dim=1)
        self.metrics = {"attention_entropy": torch.special.entr(attention).sum(dim=-1).mean()}
        return (q * weights).sum(dim=-1) + self.offset(features)[:, 0]
