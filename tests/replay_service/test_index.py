"""Eviction, removal and sampling in the replay index."""

from types import SimpleNamespace

import numpy as np

from qfleet.formats.episode import EpisodeId
from qfleet.replay_service.index import ReplayIndex, UniformSampler

IDS = [EpisodeId(1, 0, sequence) for sequence in range(8)]


def test_removed_episode_is_not_sampled_and_does_not_change_eviction_order():
    index = ReplayIndex(3, SimpleNamespace(sample=lambda ids, batch_size: sorted(ids)[:batch_size]))
    assert [index.insert(id) for id in IDS[:4]] == [None, None, None, IDS[0]]
    index.remove({IDS[2]})
    assert (len(index), index.ids, index.sample(2)) == (2, [IDS[1], IDS[3]], [IDS[1], IDS[3]])
    assert [index.insert(id) for id in IDS[4:7]] == [IDS[1], None, IDS[3]]
    assert (len(index), index.ids) == (3, IDS[4:7])


def test_restored_index_evicts_and_samples_like_original():
    original, restored = (ReplayIndex(5, UniformSampler(np.random.default_rng(seed))) for seed in (0, 1))
    for id in IDS[:7]:
        original.insert(id)
    original.remove({IDS[4]})
    original.sample(3)
    restored.set_state(*original.get_state(), insert_count=7)
    assert restored.insert(IDS[7]) == original.insert(IDS[7]) == IDS[2]
    assert [restored.sample(3) for _ in range(5)] == [original.sample(3) for _ in range(5)]
