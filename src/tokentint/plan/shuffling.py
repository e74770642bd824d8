"""Shuffles that are the same on every machine and under every NumPy. Checkpoints rely on that."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, splitmix

Items = NDArray[np.uint32]

_BLOCK = 1 << 15
_HALF = np.uint64(32)


def permutation(count: int, *seeds: int | str) -> Items:
    """The numbers below `count`, sorted by SplitMix64's output for each.

    Each number replaces the low bits of its own output, so no two keys tie and any sort gives one order.

    >>> permutation(8, 0, "items").tolist()
    [7, 4, 6, 1, 0, 2, 3, 5]
    """
    state = xxhash.xxh64_intdigest("/".join(map(str, seeds)).encode())
    low = np.uint64((1 << count.bit_length()) - 1)
    keys = np.arange(count, dtype=np.uint64)
    for first in range(0, count, _BLOCK):
        numbers = keys[first : first + _BLOCK]
        numbers |= splitmix(numbers + np.uint64(1), state) & ~low
    keys.sort()
    keys &= low
    return keys.astype(np.uint32)


def sorted_by(keys: Ints, values: Ints | None = None) -> Items:
    """`values` sorted by key and then by value; by default the positions, as a stable argsort gives.

    Both must fit 32 bits. Sorting them as one number is several times faster than an argsort.

    >>> sorted_by(np.array([5, 1, 5, 1])).tolist()
    [1, 3, 0, 2]
    """
    if values is None and keys.max(initial=0) < 1 << 16:
        return np.argsort(keys.astype(np.uint16), kind="stable").astype(np.uint32)  # A radix sort.
    both = keys.astype(np.uint64)
    both <<= _HALF
    both |= np.arange(len(keys), dtype=np.uint32) if values is None else values.astype(np.uint32, copy=False)
    both.sort()
    return both.astype(np.uint32)
