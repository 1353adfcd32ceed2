"""The loss of every algorithm, computed from its formulas for one episode and one step at a time.

`online`, `target` and `weights` map the names of a learner's parameters to tensors. Nothing but these names
is shared with the learner. `case` has the attributes `algo`, `config`, `mixer`, `td_lambda` and `epsilon`.
Each `compute_*_loss` function returns a list with the loss term of each of the episode's L steps.
Shapes are written with M ensemble members, n agents, m actions and a hidden size H.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional


def to_tensors(episode):
    """Return the fields of `episode` with its arrays converted to tensors."""
    arrays = {name: torch.tensor(getattr(episode, name)) for name in ("obs", "state", "available", "rewards")}
    return SimpleNamespace(
        **arrays, actions=torch.tensor(episode.actions).long(), terminated=episode.terminated
    )


def get_step_indices(episode):
    return range(len(episode.rewards))


def compute_mean(values):
    return sum(values) / len(values)


def apply_mlp(weights, name, x, member=0):
    """Apply one `member` of the MLP whose parameters are under `name` to `x`."""
    depth = sum(key.startswith(f"{name}.layers.") for key in weights) // 2
    for index in range(depth):
        layer = f"{name}.layers.{index}"
        x = x @ weights[f"{layer}.weight"][member] + weights[f"{layer}.bias"][member, 0]
        x = x.relu() if index < depth - 1 else x
    return x


def get_member_indices(weights, layer):
    return range(len(weights[f"{layer}.bias"]))


def unroll(weights, episode, name="agent"):
    """Return the utilities [M, L + 1, n, m] and the hidden states [M, L + 1, n, H]."""
    _, n, m = episode.available.shape
    previous_actions = [torch.zeros(n, m), *functional.one_hot(episode.actions, m)]
    layers, utilities, member_states = ("input", "input_gates", "hidden_gates", "output"), [], []
    for member in get_member_indices(weights, f"{name}.input"):
        weight = {layer: weights[f"{name}.{layer}.weight"][member] for layer in layers}
        bias = {layer: weights[f"{name}.{layer}.bias"][member, 0] for layer in layers}
        gates = weight["input_gates"].T, weight["hidden_gates"].T, bias["input_gates"], bias["hidden_gates"]
        states = [torch.zeros(n, len(bias["input"]))]
        for obs, previous in zip(episode.obs, previous_actions, strict=True):
            x = (torch.cat([obs, previous, torch.eye(n)], dim=1) @ weight["input"] + bias["input"]).relu()
            states.append(torch.gru_cell(x, states[-1], *gates))
        member_states.append(torch.stack(states[1:]))
        utilities.append(member_states[-1] @ weight["output"] + bias["output"])
    return torch.stack(utilities), torch.stack(member_states)


def select_greedy_actions(utilities, episode):
    """Return the available actions [L + 1, n] that maximize the mean of the members' `utilities`."""
    return utilities.detach().mean(dim=0).masked_fill(~episode.available, -1e30).argmax(dim=-1)


def gather_utilities(utilities, actions):
    """Return each agent's entry of `utilities` [n, m] at its action in `actions` [n]."""
    return utilities[torch.arange(len(actions)), actions]


def encode_one_hot(actions, episode):
    return functional.one_hot(actions, episode.available.shape[-1]).float()


def mix_monotonic(weights, name, q, state):
    """Apply QMIX's mixer, or VDN's if `weights` has no parameters under `name`."""
    if f"{name}.b1.bias" not in weights:
        return q.sum()

    def apply_layer(layer, x):
        return functional.linear(x, weights[f"{name}.{layer}.weight"], weights[f"{name}.{layer}.bias"])

    w1, w2, b2 = (
        apply_layer(f"{network}.output", apply_layer(f"{network}.hidden", state).relu())
        for network in ("w1", "w2", "b2")
    )
    return functional.elu(q @ w1.abs().view(len(q), -1) + apply_layer("b1", state)) @ w2.abs() + b2[0]


def compute_qplex_weights(weights, name, state, joint_action, is_bounded):
    """Return QPLEX's advantage weights [n], passed through a sigmoid if `is_bounded`."""
    action_input = torch.cat([state, joint_action.flatten()])
    advantage_weights = sum(
        (apply_mlp(weights, f"{name}.keys", state, head).abs() + 1e-10)
        * apply_mlp(weights, f"{name}.by_state", state, head).sigmoid()
        * apply_mlp(weights, f"{name}.by_action", action_input, head).sigmoid()
        for head in get_member_indices(weights, f"{name}.keys.layers.0")
    )
    return advantage_weights.sigmoid() if is_bounded else advantage_weights


def compute_joint_values(weights, case, utilities, episode, t, actions):
    """Return Q_tot at step `t` for each pair of a mixer and a member."""
    names = ["mixer"] if case.config.mixers == 1 else [f"mixer.{k}" for k in range(case.config.mixers)]
    values, state = [], episode.state[t]
    for name in names:
        for member_utilities in utilities[:, t]:
            q = gather_utilities(member_utilities, actions)
            if case.mixer in ("qmix", "vdn"):
                values.append(mix_monotonic(weights, name, q, state))
                continue
            scale = apply_mlp(weights, f"{name}.scale_and_shift", state, 0).abs() + 1e-10
            shift = apply_mlp(weights, f"{name}.scale_and_shift", state, 1)
            max_q = member_utilities.masked_fill(~episode.available[t], -1e30).amax(dim=1)
            advantages = (scale * (q - max_q)).detach()
            advantage_weights = compute_qplex_weights(
                weights, name, state, encode_one_hot(actions, episode), case.mixer == "qplex_star"
            )
            values.append((scale * q + shift).sum() + ((advantage_weights - 1) * advantages).sum())
    return torch.stack(values)


def compute_lambda_targets(episode, bootstraps, gamma, td_lambda, truncation_is_terminal=False):
    """Return the Q(λ) targets [L] for the L + 1 `bootstraps`, by backward recursion."""
    is_terminal = episode.terminated or truncation_is_terminal
    targets = [episode.rewards[-1] + (0 if is_terminal else gamma * bootstraps[-1])]
    for t in reversed(get_step_indices(episode)[:-1]):
        next_value = (1 - td_lambda) * bootstraps[t + 1] + td_lambda * targets[0]
        targets.insert(0, episode.rewards[t] + gamma * next_value)
    return torch.stack(targets).detach()


def compute_returns(episode, gamma):
    """Return the discounted return [L] from each step to the end of `episode`."""
    return torch.stack(
        [sum(gamma**k * r for k, r in enumerate(episode.rewards[t:])) for t in get_step_indices(episode)]
    )


def compute_member_bootstraps(online, target, case, episode):
    """Return the greedy actions [L + 1, n], and each member's bootstrap value [L + 1, M]."""
    target_utilities, mode = unroll(target, episode)[0], case.config.bootstrap
    is_double_q = mode in ("double", "average_first")
    greedy = select_greedy_actions(unroll(online, episode)[0] if is_double_q else target_utilities, episode)
    if mode == "average_first":
        target_utilities = target_utilities.mean(dim=0, keepdim=True)
    return greedy, torch.stack(
        [compute_joint_values(target, case, target_utilities, episode, t, g) for t, g in enumerate(greedy)]
    )


def compute_value_decomposition_loss(online, target, case, episode):
    _, member_bootstraps = compute_member_bootstraps(online, target, case, episode)
    reduce = {"min": torch.amin, "max": torch.amax}.get(case.config.bootstrap, torch.mean)
    y = compute_lambda_targets(episode, reduce(member_bootstraps, 1), case.config.gamma, case.td_lambda)
    utilities = unroll(online, episode)[0]
    return [
        (compute_joint_values(online, case, utilities, episode, t, actions) - y[t]).square().sum()
        for t, actions in enumerate(episode.actions)
    ]


def compute_iql_bootstraps(online, target, episode):
    """Return a list with each agent's bootstrap values [L + 1, M]."""
    greedy = select_greedy_actions(unroll(online, episode)[0], episode)
    target_utilities = unroll(target, episode)[0]
    return [
        torch.stack([target_utilities[:, t, agent, action] for t, action in enumerate(agent_actions)])
        for agent, agent_actions in enumerate(greedy.T)
    ]


def compute_iql_loss(online, target, case, episode):
    utilities = unroll(online, episode)[0]
    agent_targets = [
        compute_lambda_targets(episode, bootstraps.mean(dim=1), case.config.gamma, case.td_lambda)
        for bootstraps in compute_iql_bootstraps(online, target, episode)
    ]
    return [
        compute_mean(
            [(utilities[:, t, i, actions[i]] - y[t]).square().sum() for i, y in enumerate(agent_targets)]
        )
        for t, actions in enumerate(episode.actions)
    ]


def compute_weighted_qmix_loss(online, target, case, episode):
    def compute_central_values(weights, joint_actions):
        central_utilities = unroll(weights, episode, "central_agent")[0][0]
        return [
            apply_mlp(weights, "central_mixer", torch.cat([state, gather_utilities(row, actions)]))[0]
            + apply_mlp(weights, "central_value", state)[0]
            for state, row, actions in zip(episode.state, central_utilities, joint_actions, strict=False)
        ]

    utilities = unroll(online, episode)[0]
    greedy = select_greedy_actions(utilities, episode)
    bootstraps = compute_central_values(target, greedy)
    central_values = compute_central_values(online, episode.actions)
    y, terms = compute_lambda_targets(episode, bootstraps, case.config.gamma, case.td_lambda), []
    for t, actions in enumerate(episode.actions):
        term, is_greedy = (central_values[t] - y[t]) ** 2, torch.equal(actions, greedy[t])
        for value in compute_joint_values(online, case, utilities, episode, t, actions):
            has_full_weight = value < y[t] if case.algo == "ow_qmix" else is_greedy or y[t] > bootstraps[t]
            term = term + (1 if has_full_weight else 0.1) * (value - y[t]) ** 2
        terms.append(term)
    return terms


def compute_qtran_loss(online, target, case, episode):
    def compute_joint_value(weights, hidden, t, actions):
        encoding = sum(
            apply_mlp(weights, "encoder", torch.cat(pair))
            for pair in zip(hidden[t], encode_one_hot(actions, episode), strict=True)
        )
        return apply_mlp(weights, "joint", torch.cat([episode.state[t], encoding]))[0]

    (utilities, online_hidden), target_hidden = unroll(online, episode), unroll(target, episode)[1]
    greedy = select_greedy_actions(utilities, episode)
    bootstraps = [
        compute_mean([compute_joint_value(target, hidden, t, actions) for hidden in target_hidden])
        for t, actions in enumerate(greedy)
    ]
    y, terms = compute_lambda_targets(episode, bootstraps, case.config.gamma, case.td_lambda), []
    for t, actions in enumerate(episode.actions):
        state_value, term = apply_mlp(online, "value", episode.state[t])[0], 0
        for member_utilities, hidden in zip(utilities, online_hidden, strict=True):
            taken_value = compute_joint_value(online, hidden, t, actions)
            greedy_value = compute_joint_value(online, hidden, t, greedy[t])
            taken_sum = gather_utilities(member_utilities[t], actions).sum()
            greedy_sum = gather_utilities(member_utilities[t], greedy[t]).sum()
            term = term + (taken_value - y[t]) ** 2
            term = term + (greedy_sum - greedy_value.detach() + state_value) ** 2
            term = term + 0.1 * min(0, taken_sum - taken_value.detach() + state_value) ** 2
        terms.append(term)
    return terms


def compute_critic_values(weights, case, episode, t, actions):
    """Return each critic's Q of the one-hot `actions` at step `t`."""
    if case.algo.endswith("maddpg"):
        x = torch.cat([episode.state[t], actions.flatten()])
        members = get_member_indices(weights, "critics.joint.layers.0")
        return torch.cat([apply_mlp(weights, "critics.joint", x, member) for member in members])
    x = torch.cat([episode.obs[t], actions], dim=1)
    members = get_member_indices(weights, "critics.utility.layers.0")
    utilities = [apply_mlp(weights, "critics.utility", x, member)[:, 0] for member in members]
    return torch.stack([mix_monotonic(weights, "critics.mixer", q, episode.state[t]) for q in utilities])


def compute_critic_loss(online, target, case, episode):
    greedy = select_greedy_actions(unroll(target, episode)[0], episode)
    bootstraps = [
        compute_critic_values(target, case, episode, t, actions).mean()
        for t, actions in enumerate(encode_one_hot(greedy, episode))
    ]
    y = compute_lambda_targets(episode, bootstraps, case.config.gamma, case.td_lambda)
    return [
        (compute_critic_values(online, case, episode, t, actions) - y[t]).square().sum()
        for t, actions in enumerate(encode_one_hot(episode.actions, episode))
    ]


def compute_actor_loss(online, case, episode, noise):
    logits, terms = unroll(online, episode)[0][0], []
    for t, taken in enumerate(encode_one_hot(episode.actions, episode)):
        relaxed = (logits[t].masked_fill(~episode.available[t], -1e10) + noise).softmax(dim=1)
        sampled = encode_one_hot(relaxed.argmax(dim=1), episode) + relaxed - relaxed.detach()
        joint_actions = [sampled]
        if case.algo.endswith("maddpg"):
            joint_actions = [
                torch.cat([taken[:i], sampled[i : i + 1], taken[i + 1 :]]) for i in range(len(taken))
            ]
        values = [
            compute_critic_values(online, case, episode, t, actions).mean() for actions in joint_actions
        ]
        terms.append(-compute_mean(values))
    return terms


def compute_state_values(weights, state):
    """Return the value of `state` under each of GVR's critics."""
    members = get_member_indices(weights, "critics.layers.0")
    return torch.cat([apply_mlp(weights, "critics", state, member) for member in members])


class GvrTerms(NamedTuple):
    """GVR's results for one step."""

    loss: torch.Tensor
    """The step's term in the uniformly sampled batch."""
    replay_loss: torch.Tensor
    """The step's term in the batch of superior episodes."""
    gain: float
    label: str


def compute_gvr_terms(online, target, case, episode):
    """Return the `GvrTerms` of each step."""
    greedy, member_bootstraps = compute_member_bootstraps(online, target, case, episode)
    y = compute_lambda_targets(episode, member_bootstraps.mean(dim=1), case.config.gamma, case.td_lambda)
    utilities = unroll(online, episode)[0]
    (n, m), config, terms = episode.available.shape[1:], case.config.gvr, []
    eta_1, eta_2 = (case.epsilon / m) ** (n - 1), (1 - case.epsilon + case.epsilon / m) ** (n - 1)
    for t, step_return in enumerate(compute_returns(episode, case.config.gamma)):
        v = compute_state_values(online, episode.state[t]).detach()
        delta = max(3 * v.std(correction=0) * config.adaptive, 0.1 * v.mean().abs())
        weight = max(0, 0.2 / max(delta / max(v.mean().abs(), 1e-6), 0.1) * (eta_2 - eta_1) - eta_1)
        is_greedy = torch.equal(episode.actions[t], greedy[t])
        label = "greedy" if is_greedy else "superior" if step_return > v.mean() + delta else "inferior"
        value, shaped_target = (
            compute_joint_values(online, case, utilities, episode, t, episode.actions[t]),
            y[t],
        )
        if label == "inferior" and config.shaping:
            z = compute_joint_values(online, case, utilities, episode, t, greedy[t]).detach()
            z = z.clamp(min=v.mean() - v.mean().abs())
            shaped_target = z - 0.2 * z.abs()
        is_superior = label == "superior"
        terms.append(
            GvrTerms(
                loss=(value - shaped_target).square().sum(),
                replay_loss=is_superior * weight * (value - y[t]).square().sum(),
                gain=is_superior * float(step_return - v.mean() - delta),
                label=label,
            )
        )
    return terms


def compute_gvr_loss(online, target, case, episode):
    return [terms.loss for terms in compute_gvr_terms(online, target, case, episode)]
