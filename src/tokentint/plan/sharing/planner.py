"""Each epoch's rows, where they hold pairs or share prefixes.

Items are packed once, and each epoch then lets bundles trade places. So every epoch of a store has the
same number of rows, which trainers rely on.
"""

import numpy as np
from numpy.typing import NDArray

from tokentint.plan.ordering import Rows, Seeds, in_rows, places_of_rows
from tokentint.plan.pool import Pool
from tokentint.plan.sharing.bundling import Bundles, bundle
from tokentint.plan.sharing.pair_fitting import PairFit
from tokentint.plan.sharing.prefix_order import PrefixOrder, in_layers, sort_by_prefix
from tokentint.plan.shuffling import Items, permutation, sorted_by

_MOST_ROUNDS = 64
_BUNDLES_IN_ALL_ROUNDS = 1 << 18
"""Much data needs few rounds of trading, or none: it has many bundles of each size."""


class SharingPlanner:
    """Packs a pool in rows of `width`. To share `across_examples`, it first reads all their contexts."""

    def __init__(self, pool: Pool, width: int, *, across_examples: bool) -> None:
        if across_examples:
            self._order = sort_by_prefix(pool)
        else:
            nothing = np.zeros(len(pool), np.int32)
            self._order = PrefixOrder(np.arange(len(pool), dtype=np.uint32), nothing, nothing)
        sizes = [
            fitted.sizes if isinstance(fitted, PairFit) else fitted.lengths[:, 0] for fitted in pool.fits
        ]
        self._sizes, self._width = np.concatenate(sizes)[self._order.items], width
        self._of_whole_pool: Bundles | None = None

    def rows(self, drawn: Items, seeds: Seeds) -> Rows:
        """Within a row, items are in prefix order, so that each shares most with the one before it."""
        bundles = self._bundles(drawn)
        row = np.repeat(bundles.row if seeds is None else _traded(bundles, seeds), bundles.counts)
        items, count = self._order.items, len(bundles.room)
        rows = in_rows(bundles.items, places_of_rows(items[bundles.items], row, count, seeds)[row], count)
        return Rows(items[rows.items], rows.offsets)

    def _bundles(self, drawn: Items) -> Bundles:
        """Their items are places in the prefix order."""
        is_whole_pool = len(drawn) == len(self._sizes) and np.bincount(drawn).max() == 1
        if is_whole_pool and self._of_whole_pool is not None:
            return self._of_whole_pool
        places, common = in_layers(self._order, drawn)
        bundles = bundle(places, self._sizes[places], common, self._width)
        if is_whole_pool:
            self._of_whole_pool = bundles
        return bundles


def _traded(bundles: Bundles, seeds: tuple[int, int]) -> NDArray[np.uint32]:
    """Each bundle's row, once equal bundles are shuffled, and others have traded where there is room."""
    family, sizes, count = bundles.family, bundles.sizes, len(bundles.row)
    shuffled = _by_family_and_size(bundles, permutation(count, *seeds, "bundles"))
    row, room = np.empty_like(bundles.row), bundles.room.copy()
    row[shuffled] = bundles.row[_by_family_and_size(bundles, np.arange(count, dtype=np.uint32))]

    for number in range(min(_MOST_ROUNDS, _BUNDLES_IN_ALL_ROUNDS // count)):
        # Each row offers one bundle, to the row whose offer is next in size.
        shuffled = permutation(count, *seeds, "trades", number)
        offers = _by_family_and_size(bundles, shuffled[np.unique(row[shuffled], return_index=True)[1]])
        smaller, larger = offers[number % 2 : -1 : 2], offers[number % 2 + 1 :: 2]
        more = sizes[larger] - sizes[smaller]
        fits = (family[smaller] == family[larger]) & (more <= room[row[smaller]])
        smaller, larger, more = smaller[fits], larger[fits], more[fits]
        room[row[smaller]] -= more
        room[row[larger]] += more
        row[smaller], row[larger] = row[larger], row[smaller]
    return row


def _by_family_and_size(bundles: Bundles, which: Items) -> Items:
    """Equal ones stay in the order given."""
    which = which[sorted_by(bundles.sizes[which])]
    return which[sorted_by(bundles.family[which])]
