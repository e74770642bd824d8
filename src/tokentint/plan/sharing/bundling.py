"""Packing items in prefix order into rows, each of which pays for a prefix once.

A *bundle* is a run of items that go into one row together, such as a family that fits a row. Each large
family packs its bundles by best fit, into what its prefix leaves of a row. Those rows are then bundles of
the family around it, which fills their gaps. Nothing here depends on a seed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, offsets_of
from tokentint.plan.packing import best_fit
from tokentint.plan.sharing.emptying import empty_rows
from tokentint.plan.sharing.prefix_families import PrefixFamily, find_families
from tokentint.plan.shuffling import Items, sorted_by

_LEAST_BRANCHES = 8
"""A family with fewer branches, such as each turn of a long chat, is just cut into rows in its order."""


@dataclass(frozen=True, eq=False)
class Bundles:
    """One packing. Bundles with the same `family` can trade places, if their rows have the room."""

    items: Items
    """Bundle by bundle."""
    counts: NDArray[np.uint32]
    """For each bundle, its items."""
    family: NDArray[np.uint32]
    sizes: NDArray[np.int32]
    """For each bundle, its positions after its family's prefix."""
    row: NDArray[np.uint32]
    room: NDArray[np.int64]
    """For each row, the positions that are sure to be free."""


def bundle(items: Items, sizes: Ints, common: Ints, width: int) -> Bundles:
    """Rows of `width` for items that have `common` tokens of their `sizes` in common with the one before.

    These four would take two rows each. Two have one prefix of 40 tokens, and two have another:

    >>> packed = bundle(np.arange(4, dtype=np.uint32), np.full(4, 50), np.array([0, 40, 0, 40]), width=64)
    >>> packed.items.tolist(), packed.counts.tolist(), packed.row.tolist(), packed.room.tolist()
    ([0, 1, 2, 3], [2, 2], [0, 1], [4, 4])
    """
    families, shared = find_families(sizes, common, width)
    together = _Packer(items, sizes, shared, width).pack(families)
    # Bundles are coarser than items. Where they save little, single items may fill rows better.
    depth = families[0].depth
    if best_fit(np.bincount(sizes - depth), width - depth)[1] < len(together.room):
        return _Packer(items, sizes, np.full_like(shared, depth), width).pack(families[:1])
    return together


class _Packer:
    """Rearranges the items within each family, from the innermost out, so that its rows are runs."""

    def __init__(self, items: Items, sizes: Ints, shared: NDArray[np.int32], width: int) -> None:
        self.items, self.sizes, self.shared, self.width = items.copy(), sizes.astype(np.int32), shared, width
        self.starts_row = np.zeros(len(items) + 1, bool)
        self.family = np.zeros(len(items), np.uint32)
        """For each item, the innermost family that packed it."""

    def pack(self, families: list[PrefixFamily]) -> Bundles:
        for number, (start, stop, depth) in reversed(list(enumerate(families))):
            branches = 1 + np.count_nonzero(self.shared[start + 1 : stop] == depth)
            if number == 0 or branches >= _LEAST_BRANCHES:
                # Inner families have higher numbers.
                np.maximum(self.family[start:stop], number, out=self.family[start:stop])
                self._pack_family(slice(start, stop), depth)

        depths = np.array([family.depth for family in families], np.int32)[self.family]
        firsts = np.flatnonzero(self.shared <= depths)
        row_starts = np.flatnonzero(self.starts_row[:-1])
        used = families[0].depth + np.add.reduceat(self.sizes - self.shared, row_starts, dtype=np.int64)
        return Bundles(
            self.items,
            counts=np.diff(firsts, append=len(self.items)).astype(np.uint32),
            family=self.family[firsts],
            sizes=np.add.reduceat(self.sizes - np.maximum(self.shared, depths), firsts, dtype=np.int32),
            row=np.cumsum(self.starts_row[:-1], dtype=np.uint32)[firsts] - np.uint32(1),
            room=self.width - used,
        )

    def _pack_family(self, members: slice, depth: int) -> None:
        room, shared_with_outside = self.width - depth, self.shared[members.start]
        alone = self.sizes[members] - depth
        # From here on, lengths leave out the family's prefix, and a bundle starts where nothing is shared.
        shared = np.where(self.starts_row[members], 0, self.shared[members] - depth)
        shared[0] = 0
        shared[_cuts_to_fit(alone, shared, room)] = 0
        row = empty_rows(_best_fit_rows(alone - shared, shared == 0, room), alone, shared, room)
        shared[1:][row[1:] != row[:-1]] = 0

        order = sorted_by(row)
        for values in self.items, self.sizes, self.family:
            values[members] = values[members][order]
        self.shared[members] = shared[order] + depth
        self.shared[members.start] = shared_with_outside
        self.starts_row[members] = np.diff(row[order].astype(np.int64), prepend=-1) > 0
        self.starts_row[members.stop] = True


def _cuts_to_fit(alone: Ints, shared: Ints, room: int) -> list[int]:
    """Where to start further bundles, so that none is larger than `room`.

    >>> _cuts_to_fit(alone=np.array([6, 6, 6, 6]), shared=np.array([0, 4, 4, 4]), room=10)
    [3]
    """
    positions_before = offsets_of(alone - shared)
    edges = np.append(np.flatnonzero(shared == 0), len(alone))
    too_large = np.diff(positions_before[edges]) > room
    cuts = []
    for start, stop in zip(edges[:-1][too_large].tolist(), edges[1:][too_large].tolist(), strict=True):
        while True:
            full_at = positions_before[start] - shared[start] + room
            start = int(positions_before.searchsorted(full_at, "right")) - 1
            if start >= stop:
                break
            cuts.append(start)
    return cuts


def _best_fit_rows(positions: Ints, starts_bundle: Bools, room: int) -> NDArray[np.uint32]:
    """The row of each item, where each bundle is packed whole."""
    firsts = np.flatnonzero(starts_bundle)
    sizes = np.add.reduceat(positions, firsts)
    row = np.empty(len(sizes), np.uint32)
    row[sorted_by(room - sizes)] = best_fit(np.bincount(sizes), room)[0]
    return np.repeat(row, np.diff(firsts, append=len(positions)))
