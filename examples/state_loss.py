"""A custom loss term: qfleet train learner.loss=state_loss:PredictState learner.loss_args.weight=0.5"""

from torch import nn


class PredictState(nn.Module):
    """An auxiliary loss that predicts the global state from the mean of the agents' hidden states."""

    def __init__(self, spec, config, weight: float = 0.1):
        super().__init__()
        self.weight = weight
        self.decoder = nn.Linear(config.hidden, spec.state_size)

    def forward(self, batch, hidden):
        """Return the loss for `hidden` [members, rows, agents, width] and `batch.state` [rows, size]."""
        error = (self.decoder(hidden.mean(dim=2)) - batch.state).square().mean()
        self.metrics = {"state_error": error}
        return self.weight * error
