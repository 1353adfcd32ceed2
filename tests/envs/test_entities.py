"""Each family's entity layout, checked against the observations of its episodes."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import qfleet
from qfleet.cluster.actor_builder import make_env_pool
from qfleet.cluster.plan import load_env_spec
from qfleet.envs.pools.step_encoder import validate_spec
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.health_check import run_random_episode
from tests.support.requirements import require_module


def get_block_features(episode, block):
    return episode.obs[..., block.feature_indices].reshape(*episode.obs.shape[:2], block.count, block.size)


@pytest.mark.parametrize(("env", "position_index"), [("skirmish/terran_6_vs_4", 2), ("smax/3m", 1)])
def test_targeted_action_is_available_only_for_visible_unit(env, position_index):
    """`position_index` is the index, in an entity's features, of its position relative to the agent."""
    if env.startswith("smax"):
        require_module("jaxmarl", "make smax")
    config = qfleet.load_config(env=env)
    entities = (spec := load_env_spec(config)).entities
    assert entities.get_validation_error(spec) is None
    (attack_actions, heal_actions), attack_count, heal_count = entities.get_target_actions(), 0, 0
    with closing(SyncEnvPool(make_env_pool(config, spec, size=1))) as pool:
        for seed in range(20):
            episode = run_random_episode(pool, spec, seed)
            enemies, allies = (
                get_block_features(episode, entities.enemies),
                get_block_features(episode, entities.allies),
            )
            is_healer = (
                episode.obs[..., entities.healer_feature] > 0
                if heal_actions
                else np.zeros(enemies.shape[:2], bool)
            )
            mask = episode.available[..., attack_actions][~is_healer]
            assert enemies.any(axis=-1)[~is_healer][mask].all()
            attack_count += mask.sum()
            for step, agent, ally in np.argwhere(episode.available[..., heal_actions] & is_healer[..., None]):
                assert allies[step, agent, ally - (ally > agent)].any()
                heal_count += 1
            # At the start, the first and the last agent observe each other in opposite directions, if at all.
            first_to_last, last_to_first = (
                allies[0, 0, -1, position_index : position_index + 2],
                allies[0, -1, 0, position_index : position_index + 2],
            )
            assert (first_to_last * last_to_first <= 0).all()
    assert (attack_count > 50, heal_count > 50) == (True, bool(heal_actions))


@pytest.mark.parametrize(
    ("enemies", "allies", "healer_feature", "message"),
    [
        ((2, 4, 3, 5), (13, 2, 3), None, "should not overlap"),
        ((2, 4, 3, 5), (15, 2, 3), None, "within obs_size"),
        ((2, 4, 3, 5), (14, 1, 3), None, "n_agents − 1"),
        ((2, 4, 3, 6), (14, 2, 3), None, "within n_actions"),
        ((2, 4, 3, 5), (14, 2, 3, 5), None, "need a healer_feature"),
        ((2, 4, 3, 5), (14, 2, 3, 5), 2, "outside the blocks"),
    ],
)
def test_validate_spec_rejects_invalid_entity_layout(enemies, allies, healer_feature, message):
    valid_entities = qfleet.Entities(qfleet.Block(np.int64(2), 4, 3, 5), qfleet.Block(14, 2, 3))
    spec = qfleet.EnvSpec(3, 9, 20, 30, 50, valid_entities)
    assert validate_spec(spec) == spec
    with pytest.raises(qfleet.ConfigError, match=message):
        validate_spec(
            replace(
                spec, entities=qfleet.Entities(qfleet.Block(*enemies), qfleet.Block(*allies), healer_feature)
            )
        )
