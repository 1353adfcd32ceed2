"""The random streams of a run, all derived from its `seed`."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The purpose of a random stream. Changing a value changes the results of every seed."""

    WEIGHTS = 0
    REPLAY_SAMPLING = 1
    TRAINING = 2
    EVALUATION = 3
    GREEDY = 4
    UPDATES = 5


def make_rng(seed: int, stream: RandomStream, *indices: int) -> np.random.Generator:
    """Return an independent generator for each `stream` and `indices`, such as an episode's number."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *indices)))
