"""Seeded choices of records. They use no generator of NumPy's, whose streams may change between releases."""

import math
from fractions import Fraction

import numpy as np
import xxhash

from tokentint.arrays import Bools, Ints
from tokentint.errors import SettingError


def share_of(count: int, fraction: float, name: str) -> int:
    """ceil(fraction x count), with the fraction read as the decimal that was typed.

    >>> share_of(100, 0.07, "rate"), math.ceil(100 * 0.07)
    (7, 8)
    """
    if not 0 <= fraction <= 1:
        raise SettingError(f"{name} is {fraction}, and must be a fraction from 0 to 1, such as 0.1.")
    return math.ceil(Fraction(str(fraction)) * count)


def choose_records(record: Ints, count: int, seed: int, purpose: str) -> Bools:
    """For each example, whether its record is among `count` chosen ones. A larger count only adds more."""
    records, place = np.unique(record, return_inverse=True)
    salt = np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    # SplitMix64: a bijection, so no two records tie.
    rank = records.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    rank = (rank ^ (rank >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    rank = (rank ^ (rank >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    chosen = np.zeros(len(records), bool)
    chosen[np.argsort(rank ^ (rank >> np.uint64(31)))[:count]] = True
    return chosen[place]
