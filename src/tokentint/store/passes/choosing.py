"""Seeded choices of records. They use no generator of NumPy's, whose streams may change between releases."""

import math
import numbers
from fractions import Fraction

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints
from tokentint.errors import SettingError


def share_of(count: int, fraction: float, name: str) -> int:
    """ceil(fraction x count), with the fraction read as the decimal that was typed.

    >>> share_of(100, 0.07, "rate"), math.ceil(100 * 0.07)
    (7, 8)
    """
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
        raise SettingError(f"{name} is {fraction!r}, and must be a fraction from 0 to 1, such as 0.1.")
    return math.ceil(Fraction(str(fraction)) * count)


def choose_records(record: Ints, count: int, seed: int, purpose: str) -> Bools:
    """For each example, whether its record is among `count` chosen ones. A larger count only adds more."""
    records, place = np.unique(record, return_inverse=True)
    rank = splitmix(records.astype(np.uint64), xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    chosen = np.zeros(len(records), bool)
    chosen[np.argsort(rank)[:count]] = True
    return chosen[place]


def splitmix(steps: NDArray[np.uint64], state: int) -> NDArray[np.uint64]:
    """SplitMix64's output after so many steps from `state`. No two steps give the same.

    >>> hex(splitmix(np.array([1], np.uint64), 0)[0])
    '0xe220a8397b1dcdaf'
    """
    mixed = steps * np.uint64(0x9E3779B97F4A7C15) + np.uint64(state)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)), np.uint64)
