"""Where records stand in their file, as numbers that a shard can hold."""

from collections.abc import Sequence

import numpy as np

from tokentint.core.arrays import Ints

Positions = dict[str, Sequence[int] | Ints]
"""For each unit in which a file is counted, the number of each row. Often that is a `range`."""


def position_of(positions: Positions, row: int) -> str:
    """
    >>> position_of({"line": [2, 7], "item": range(1, 3)}, 1)
    'line 7, item 2'
    """
    return ", ".join(f"{unit} {numbers[row]}" for unit, numbers in positions.items())


def positions_at(positions: Positions, rows: Ints) -> Positions:
    """The positions of some rows, as arrays.

    >>> positions_at({"line": range(5, 9)}, np.array([0, 0, 3]))
    {'line': array([5, 5, 8])}
    """
    return {
        unit: rows + numbers.start if isinstance(numbers, range) else np.asarray(numbers, np.int64)[rows]
        for unit, numbers in positions.items()
    }
