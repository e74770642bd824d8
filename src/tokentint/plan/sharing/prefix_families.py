"""Which common prefixes are worth bringing items together for.

A *family* is a run of items, in prefix order, that start with the same tokens. Families nest: all the chats
with one system prompt are a family, and within it so are the examples that one long chat was split into.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, offsets_of
from tokentint.plan.sharing.prefix_order import LEAST_GAIN

_LEAST_SHARE = 1 / 32
"""A prefix must also save this share of what its items have after it, or they are better left shuffled."""

_AT_A_TIME = 1 << 16


class PrefixFamily(NamedTuple):
    start: int
    stop: int
    depth: int
    """The length of its prefix."""


def find_families(sizes: Ints, common: Ints, width: int) -> tuple[list[PrefixFamily], NDArray[np.int32]]:
    """The families that overflow a row, parents first, and what each item will share with the one before.

    All the items together always count as the first family. Here they have 3 tokens in common. The first
    two have 20, and the last two have 5, which is too little more than 3 to keep them together:

    >>> families, shared = find_families(np.array([30, 30, 30, 30]), np.array([0, 20, 3, 5]), width=64)
    >>> families, shared.tolist()
    ([PrefixFamily(start=0, stop=4, depth=3)], [3, 20, 3, 3])
    """
    everything = PrefixFamily(0, len(sizes), int(common[1:].min()) if len(sizes) > 1 else 0)
    shared, tokens_before = np.full(len(sizes), everything.depth, np.int32), offsets_of(sizes)
    ancestors, candidates = [everything], array("q")
    for start, stop, depth in _rows_of(_runs_with_a_prefix(common, everything.depth + LEAST_GAIN)):
        while ancestors[-1].stop <= start:
            ancestors.pop()
        gain = depth - ancestors[-1].depth
        if gain < LEAST_GAIN:
            continue
        tokens = int(tokens_before[stop] - tokens_before[start])
        if gain >= _LEAST_SHARE * (tokens / (stop - start) - depth):
            ancestors.append(PrefixFamily(start, stop, depth))
            shared[start + 1 : stop] = depth
            candidates.extend(ancestors[-1])

    table = np.asarray(candidates, np.int64).reshape(-1, 3)
    starts, stops, _ = table.T
    positions_before = offsets_of(sizes - shared)
    overflows = positions_before[stops] - positions_before[starts] + shared[starts] > width
    return [everything, *map(PrefixFamily._make, table[overflows].tolist())], shared


def _runs_with_a_prefix(common: Ints, least_depth: int) -> Ints:
    """The start, stop and depth of every family of at least some depth, parents first.

    >>> _runs_with_a_prefix(np.array([0, 9, 12, 0, 9]), 8).tolist()
    [[0, 3, 9], [1, 3, 12], [3, 5, 9]]
    """
    depths = np.concatenate([[0], np.where(common[1:] >= least_depth, common[1:], 0), [0]])
    changes = np.flatnonzero(np.diff(depths)) + 1
    unfinished, finished = [(0, 0)], array("q")
    for place, depth in _rows_of(np.stack([changes, depths[changes]], axis=1)):
        start = place - 1
        while unfinished[-1][1] > depth:
            start, deeper = unfinished.pop()
            finished.extend((start, place, deeper))
        if unfinished[-1][1] < depth:
            unfinished.append((start, depth))
    table = np.asarray(finished, np.int64).reshape(-1, 3)
    return table[np.lexsort((table[:, 2], table[:, 0]))]


def _rows_of(table: Ints) -> Iterator[list[int]]:
    """As Python's numbers, which take too much memory to make all at once."""
    for first in range(0, len(table), _AT_A_TIME):
        yield from table[first : first + _AT_A_TIME].tolist()
