"""The vector environment of SMAX battles, under `jit(vmap(...))`.

Every call computes the whole batch, so that only one batch size is compiled, and keeps the results only for
the given `env_indices`. A call transfers one integer array to JAX and one float array back.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import EnvIndices, StepBatch
from qfleet.envs.scenes import BattleScene, Scene, Unit
from qfleet.envs.smax.jax_setup import HeuristicEnemySMAX, jax, jnp, map_name_to_scenario

EpisodeState = tuple[jax.Array, Any]
"""An episode's PRNG key and JaxMARL's state."""
TransitionFunction = Callable[[EpisodeState, Any], tuple[EpisodeState, jax.Array]]
"""Maps a state and a row of integers (a seed or the actions) to the next state and the packed step."""

_IDLE = -1
"""The input of an environment that a call must leave unchanged."""
_PACKED_FIELDS = ("obs", "state", "available", "reward", "terminated", "truncated", "won")
"""The `StepBatch` fields, in their order in a packed step."""


class SmaxEnv:
    """A `VectorEnvironment` of `size` battles, with the settings of JaxMARL's Q-learning baselines."""

    def __init__(self, scenario: str, spec: EnvSpec, size: int, reward_scale: float) -> None:
        self.step_batch = StepBatch(spec, size)
        self._env = HeuristicEnemySMAX(  # type: ignore[no-untyped-call]
            scenario=map_name_to_scenario(scenario),  # type: ignore[no-untyped-call]
            see_enemy_actions=True,
            walls_cause_death=True,
            attack_mode="closest",
        )
        self._reward_scale = reward_scale
        self._batched_reset = _vectorize_transition(self._reset_single_env)
        self._batched_step = _vectorize_transition(self._step_single_env)
        state_shapes = jax.eval_shape(self._start_episode, np.int32(0))[0]
        self._episode_states = jax.tree.map(
            lambda leaf: jax.device_put(np.zeros((size, *leaf.shape), leaf.dtype)), state_shapes
        )

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Start a battle in each of `env_indices`, from the corresponding seed."""
        self._apply_transition(self._batched_reset, env_indices, seeds[:, None])

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Apply `actions` [len(env_indices), agents]."""
        self._apply_transition(self._batched_step, env_indices, actions)

    def get_scene(self, env_index: int) -> Scene:
        """Return the current scene of the battle at `env_index`."""
        env = self._env
        state = jax.tree.map(lambda leaf: np.asarray(leaf)[env_index], self._episode_states[1].state)
        radii, attack_ranges, max_healths = (
            np.asarray(values_by_type)[state.unit_types].tolist()
            for values_by_type in (env.unit_type_radiuses, env.unit_type_attack_ranges, env.unit_type_health)
        )
        positions = [(x, y) for x, y in state.unit_positions.tolist()]
        units = []
        for index, position in enumerate(positions):
            is_ally = index < env.num_allies
            attack_index = int(state.prev_attack_actions[index]) - env.num_movement_actions
            # An enemy's attack actions list the allies in reverse order.
            target_index = env.num_allies + attack_index if is_ally else env.num_allies - 1 - attack_index
            has_target = (
                attack_index >= 0 and math.dist(position, positions[target_index]) < attack_ranges[index]
            )
            units.append(
                Unit(
                    unit_type=env.unit_type_names[state.unit_types[index]],
                    is_ally=is_ally,
                    position=position,
                    radius=radii[index],
                    health=float(state.unit_health[index] * state.unit_alive[index]) / max_healths[index],
                    shield=None,
                    target_index=target_index if has_target else None,
                )
            )
        return BattleScene((env.map_width, env.map_height), units)

    def _apply_transition(
        self, transition: TransitionFunction, env_indices: EnvIndices, inputs: NDArray[np.int64]
    ) -> None:
        """Run `transition` with one row of `inputs` for each of `env_indices`, and update `step_batch`."""
        padded_inputs = np.full((self.step_batch.size, inputs.shape[1]), _IDLE, np.int32)
        padded_inputs[env_indices] = inputs
        self._episode_states, all_packed_steps = transition(self._episode_states, padded_inputs)
        packed_steps, start = np.asarray(all_packed_steps)[env_indices], 0
        for name in _PACKED_FIELDS:
            field = getattr(self.step_batch, name)
            stop = start + field[0].size
            field[env_indices] = packed_steps[:, start:stop].reshape(len(env_indices), *field.shape[1:])
            start = stop

    def _start_episode(self, seed: jax.Array) -> tuple[EpisodeState, Any]:
        """Return the initial state and observations for `seed`."""
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        obs, state = self._env.reset(reset_key)
        return (key, state), obs

    def _reset_single_env(self, _: EpisodeState, seed: jax.Array) -> tuple[EpisodeState, jax.Array]:
        episode_state, obs = self._start_episode(seed[0])
        return episode_state, self._pack_step(obs, episode_state[1], jnp.zeros(4))

    def _step_single_env(
        self, episode_state: EpisodeState, actions: jax.Array
    ) -> tuple[EpisodeState, jax.Array]:
        env = self._env
        key, step_key = jax.random.split(episode_state[0])
        actions_by_agent = dict(zip(env.agents, actions, strict=True))
        obs, state, rewards, dones, _ = env.step_env(step_key, episode_state[1], actions_by_agent)
        is_alive, is_done = state.state.unit_alive, dones["__all__"]
        has_allies, has_enemies = is_alive[: env.num_allies].any(), is_alive[env.num_allies :].any()
        reward = self._reward_scale * rewards[env.agents[0]]
        outcome = jnp.stack([reward, is_done, is_done & has_allies & has_enemies, has_allies & ~has_enemies])
        return (key, state), self._pack_step(obs, state, outcome)

    def _pack_step(self, obs: Any, state: Any, outcome: jax.Array) -> jax.Array:
        """Return one float32 row that contains `_PACKED_FIELDS`. `outcome` contains the last four."""
        agents, available = self._env.agents, self._env.get_avail_actions(state)
        agent_obs, masks = [obs[agent] for agent in agents], [available[agent] for agent in agents]
        return jnp.concatenate([*agent_obs, obs["world_state"], *masks, outcome], dtype=jnp.float32)


def _vectorize_transition(transition: TransitionFunction) -> TransitionFunction:
    """Return `transition` compiled for a batch. An environment whose input is `_IDLE` keeps its state."""

    def apply_unless_idle(state: EpisodeState, inputs: jax.Array) -> tuple[EpisodeState, jax.Array]:
        next_state, packed_step = transition(state, inputs)
        is_idle = inputs[0] == _IDLE
        return jax.tree.map(lambda old, new: jnp.where(is_idle, old, new), state, next_state), packed_step

    return jax.jit(jax.vmap(apply_unless_idle))
