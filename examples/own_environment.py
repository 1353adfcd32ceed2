import numpy as np

from qfleet import EnvSpec, Step


class Rendezvous:
    """Two agents in a corridor win by reaching the goal together. Neither observes the other."""

    def __init__(self, cells=5):
        self.one_hot = np.eye(cells)
        self.spec = EnvSpec(
            n_agents=2, n_actions=3, obs_size=2 * cells, state_size=3 * cells, episode_limit=6
        )

    def reset(self, seed):
        self.goal, *self.positions = np.random.default_rng(seed).choice(len(self.one_hot), 3, replace=False)
        return self.make_step(won=False)

    def step(self, actions):  # 0 goes left, 1 stays, 2 goes right
        self.positions = self.positions + actions - 1
        return self.make_step(won=all(self.positions == self.goal))

    def make_step(self, won):
        obs = [self.one_hot[[position, self.goal]].ravel() for position in self.positions]
        state = self.one_hot[[*self.positions, self.goal]].ravel()
        available = [[position > 0, True, position < len(self.one_hot) - 1] for position in self.positions]
        return Step(obs, state, available, reward=float(won), terminated=won, won=won)

    def render(self):  # Optional, for `qfleet watch`: text or an RGB array
        return "\n".join("." * x + name for x, name in zip([*self.positions, self.goal], "ABG", strict=True))
