"""All randomness is a function of the seed and of where it is used, so none has to be saved."""

from enum import IntEnum

import numpy as np


class Use(IntEnum):
    """What random numbers are for, which keeps their streams apart.

    Results rest on these numbers.
    """

    WEIGHTS = 0
    ORDER = 1
    SAMPLE = 2
    DROPOUT = 3
    MIXING = 4
    LENGTHS = 5
    SUBSET = 6
    STREAM = 7
    MIXUP = 8
    BOOTSTRAP = 9
    AUGMENT = 10
    WEIGHT_NOISE = 11
    GRADIENT_NOISE = 12
    EFFECTS = 13
    SCENES = 14
    PHRASES = 15
    TOKENS = 16
    VIEWS = 17
    ANCHOR = 32
    SHARED_VIEWS = 33


def random_for(seed: int, use: Use, *place: int) -> np.random.RandomState:
    # Unlike Generator, RandomState draws the same numbers in every version of NumPy.
    return np.random.RandomState(np.random.PCG64(_sequence(seed, use, place)))


def torch_seed_for(seed: int, use: Use, *place: int) -> int:
    return int(_sequence(seed, use, place).generate_state(1, np.uint64)[0])


def _sequence(seed: int, use: Use, place: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(use, *place))
