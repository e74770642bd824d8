"""Index arithmetic on ragged arrays: a flat array, plus the offsets at which its rows start."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def offsets_of(lengths: Ints) -> NDArray[np.int64]:
    """Where each row starts, and where the last one ends.

    >>> offsets_of(np.array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def row_sums(values: Ints | Bools, offsets: Ints) -> NDArray[np.int64]:
    """The sum of each row. An empty row gives 0, which `np.add.reduceat` gets wrong.

    >>> row_sums(np.array([1, 2, 3]), np.array([0, 2, 2, 3])).tolist()
    [3, 0, 3]
    """
    running = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, dtype=np.int64, out=running[1:])
    return np.diff(running[offsets])


def ranges(starts: Ints, lengths: Ints) -> NDArray[np.int64]:
    """Several `arange`s, one after another.

    >>> ranges(np.array([10, 3]), np.array([2, 3])).tolist()
    [10, 11, 3, 4, 5]
    """
    offsets = offsets_of(lengths)
    shifts = starts.astype(np.int64) - offsets[:-1]
    return np.repeat(shifts, lengths) + np.arange(offsets[-1], dtype=np.int64)
