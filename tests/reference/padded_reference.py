"""A learner in PyMARL's style: it pads to the longest episode, and runs one step and one member at a time.

It is the reference for every kernel and the baseline of every speedup, so it shares no code with qfleet.
"""

import copy
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


class Agent(nn.Module):
    """One ensemble member: a linear layer, a GRU cell and a linear output layer."""

    def __init__(self, input_size, hidden_size, n_actions):
        super().__init__()
        self.input = nn.Linear(input_size, hidden_size)
        self.gru = nn.GRUCell(hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, n_actions)

    def forward(self, inputs, hidden):
        hidden = self.gru(functional.relu(self.input(inputs), inplace=True), hidden)
        return self.output(hidden), hidden


class Mlp(nn.Module):
    """A network with one hidden ReLU layer."""

    def __init__(self, input_size, width, output_size):
        super().__init__()
        self.hidden = nn.Linear(input_size, width)
        self.output = nn.Linear(width, output_size)

    def forward(self, x):
        return self.output(functional.relu(self.hidden(x), inplace=True))


class Qmix(nn.Module):
    """QMIX's monotonic mixer, whose weights and biases are computed from the state."""

    def __init__(self, spec, config):
        super().__init__()
        self.w1 = Mlp(spec.state_size, config.hypernet_width, spec.n_agents * config.mixing_width)
        self.b1 = nn.Linear(spec.state_size, config.mixing_width)
        self.w2 = Mlp(spec.state_size, config.hypernet_width, config.mixing_width)
        self.b2 = Mlp(spec.state_size, config.mixing_width, 1)

    def forward(self, q, state):
        episode_count, step_count, n_agents = q.shape
        state = state.reshape(episode_count * step_count, -1)
        w1 = self.w1(state).abs().view(len(state), n_agents, -1)
        hidden = functional.elu(q.reshape(-1, 1, n_agents) @ w1 + self.b1(state)[:, None])
        return (hidden @ self.w2(state).abs()[..., None] + self.b2(state)[:, None]).view(
            episode_count, step_count
        )


class Vdn(nn.Module):
    """VDN's mixer: the sum of the agents' utilities."""

    def forward(self, q, state):
        return q.sum(dim=-1)


class Networks(nn.Module):
    """The `config.ensemble` agent networks and their shared mixer."""

    def __init__(self, spec, mixer, config):
        super().__init__()
        input_size = spec.obs_size + spec.n_actions + spec.n_agents
        self.agents = nn.ModuleList(
            Agent(input_size, config.hidden, spec.n_actions) for _ in range(config.ensemble)
        )
        self.mixer = Qmix(spec, config) if mixer == "qmix" else Vdn()


def pad_episodes(episodes):
    """Return the arrays of `episodes` as tensors [episodes, steps, ...], zero-padded to the longest."""

    def pad_field(name):
        return nn.utils.rnn.pad_sequence(
            [torch.as_tensor(getattr(episode, name)) for episode in episodes], batch_first=True
        )

    batch = SimpleNamespace(
        **{name: pad_field(name) for name in ("obs", "state", "available", "actions", "rewards")}
    )
    batch.actions = batch.actions.long()
    batch.one_hot = functional.one_hot(batch.actions, batch.available.shape[-1]).float()
    batch.lengths = torch.tensor([len(episode.rewards) for episode in episodes])
    batch.terminated = torch.tensor([episode.terminated for episode in episodes])
    return batch


def unroll(agent, batch):
    """Return the utilities [episodes, steps + 1, agents, actions] of `agent` on the padded `batch`."""
    episode_count, row_count, n_agents, _ = batch.obs.shape
    agent_ids = torch.eye(n_agents, device=batch.obs.device).expand(episode_count, -1, -1)
    hidden = batch.obs.new_zeros(episode_count * n_agents, agent.gru.hidden_size)
    utilities = []
    for t in range(row_count):
        previous_actions = batch.one_hot[:, t - 1] if t else torch.zeros_like(batch.one_hot[:, 0])
        q, hidden = agent(
            torch.cat([batch.obs[:, t], previous_actions, agent_ids], dim=-1).flatten(0, 1), hidden
        )
        utilities.append(q.view(episode_count, n_agents, -1))
    return torch.stack(utilities, dim=1)


class PaddedLearner:
    """Double Q-learning with Q(λ) targets and Adam, for the `mixer` "qmix" or "vdn"."""

    def __init__(self, spec, mixer, config):
        self.config = config
        self.online = Networks(spec, mixer, config)
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=config.lr)

    @torch.no_grad()
    def compute_targets(self, batch, utilities, td_lambda):
        mean_utilities = sum(utilities[1:], utilities[0]) / len(utilities)
        greedy_actions = mean_utilities.masked_fill_(~batch.available, -torch.inf).argmax(
            dim=-1, keepdim=True
        )
        member_values = [
            self.target.mixer(unroll(agent, batch).gather(-1, greedy_actions)[..., 0], batch.state)
            for agent in self.target.agents
        ]
        bootstraps = torch.stack(member_values).mean(dim=0)
        targets = torch.zeros_like(bootstraps)
        final_values = torch.where(batch.terminated[:, None], 0.0, bootstraps)
        for t in reversed(range(batch.rewards.shape[1])):
            continuations = torch.lerp(bootstraps[:, t + 1], targets[:, t + 1], td_lambda)
            next_values = torch.where(batch.lengths == t + 1, final_values[:, t + 1], continuations)
            targets[:, t] = batch.rewards[:, t] + self.config.gamma * next_values
        return targets[:, :-1]

    def update(self, batch, td_lambda):
        utilities = [unroll(agent, batch) for agent in self.online.agents]
        targets = self.compute_targets(batch, utilities, td_lambda)
        is_valid = torch.arange(batch.rewards.shape[1], device=targets.device) < batch.lengths[:, None]
        loss = 0
        for member in utilities:
            taken_utilities = member[:, :-1].gather(-1, batch.actions[..., None])[..., 0]
            errors = self.online.mixer(taken_utilities, batch.state[:, :-1]) - targets
            loss = loss + 0.5 * torch.where(is_valid, errors, 0.0).square().sum() / is_valid.sum()
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.online.parameters(), self.config.grad_clip)
        self.optimizer.step()
        return {"loss": loss.detach(), "grad_norm": grad_norm}

    def sync_targets(self):
        self.target.load_state_dict(self.online.state_dict())


def to_packed_weights(networks, select=lambda parameter: parameter.detach()):
    """Return `select(parameter)` for each parameter, with the names and layout of qfleet's networks."""
    packed = {f"mixer.{name}": select(parameter) for name, parameter in networks.mixer.named_parameters()}
    layers = {
        "input": "input.{}",
        "input_gates": "gru.{}_ih",
        "hidden_gates": "gru.{}_hh",
        "output": "output.{}",
    }
    for layer, name in layers.items():
        weights, biases = (
            torch.stack([select(agent.get_parameter(name.format(kind))) for agent in networks.agents])
            for kind in ("weight", "bias")
        )
        packed |= {f"agent.{layer}.weight": weights.mT, f"agent.{layer}.bias": biases[:, None]}
    return packed
