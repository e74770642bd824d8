"""Sorting items so that those with a common prefix are neighbours, without holding all their tokens.

It is a quicksort. Each group of items that start alike is compared with one of its members, the pivot.
Those that leave the pivot at the same place, with the same next tokens, are a group of the next round.
Most items are alone after two or three rounds, and each round reads only those that are not.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, splitmix
from tokentint.plan.pool import Pool
from tokentint.plan.sharing.contexts import Contexts, in_blocks
from tokentint.plan.shuffling import Items

LEAST_GAIN = 8
"""Items are not brought together for the sake of fewer tokens than this."""


@dataclass(frozen=True, eq=False)
class PrefixOrder:
    """Each array has a value for each place in the order."""

    items: Items
    common: NDArray[np.int32]
    """Tokens of context that the item has in common with the one before it. It may have a few more.

    Any two items then have in common at least the least of the values between them.
    """
    context: NDArray[np.int32]
    """The tokens that the item could share at most."""


def sort_by_prefix(pool: Pool) -> PrefixOrder:
    items = np.arange(len(pool), dtype=np.uint32)
    common, context = np.zeros((2, len(pool)), np.int32)
    # The places whose order is not settled, and at which of those a group starts.
    places, starts_group = items.copy(), items == 0
    while len(places):
        group = np.cumsum(starts_group, dtype=np.uint32) - np.uint32(1)
        pivots = items[places[_pick_pivots(starts_group)]][group]
        with_pivot, lengths, digests = _compare(pool, items[places], pivots)
        order = np.lexsort((digests, with_pivot, group))
        items[places], context[places] = items[places][order], lengths[order]
        with_pivot, digests = with_pivot[order], digests[order]

        # Within a group `with_pivot` now rises, so an item shares the value of the one before it.
        followers = np.flatnonzero(~starts_group)
        common[places[followers]] = with_pivot[followers - 1]
        goes_on_alike = (np.diff(with_pivot) == 0) & (np.diff(digests) == 0) & (digests[1:] != 0)
        starts_group[1:] |= ~goes_on_alike
        is_alone = starts_group & np.append(starts_group[1:], True)
        places, starts_group = places[~is_alone], starts_group[~is_alone]
    return PrefixOrder(items, common, context)


def _pick_pivots(starts_group: Bools) -> Ints:
    """One member of each group, as if by chance, so that no order of the data makes the sort slow."""
    starts = np.flatnonzero(starts_group)
    counts = np.diff(starts, append=len(starts_group)).astype(np.uint64)
    return starts + (splitmix(starts.astype(np.uint64), len(starts_group)) % counts).astype(np.int64)


def _compare(pool: Pool, items: Items, pivots: Items) -> tuple[Ints, Ints, Ints]:
    """For each item: the context that it shares with its pivot, its whole context, and `_digests`."""
    with_pivot, lengths = np.empty((2, len(items)), np.int32)
    digests = np.empty(len(items), np.uint32)
    for block in in_blocks(pool.lengths[items].sum(axis=1)):
        wanted, which = np.unique(np.concatenate([items[block], pivots[block]]), return_inverse=True)
        contexts = Contexts.of(pool.take(wanted), pool.layout, pool.fitting.train_on)
        contexts = contexts.of_examples(len(pool.layout.views))
        members, their_pivots = np.split(which, 2)
        with_pivot[block] = contexts.in_common(members, their_pivots)
        lengths[block] = contexts.lengths[members]
        digests[block] = _digests(contexts, members, with_pivot[block])
        for fitted in pool.fits:
            fitted.store.release()
    return with_pivot, lengths, digests


def _digests(contexts: Contexts, which: Ints, after: Ints) -> NDArray[np.uint32]:
    """A number for the next `LEAST_GAIN` ids of each context, or 0 where it has not so many left.

    Equal digests only make items meet in the next round. What they share is always compared.
    """
    goes_on = contexts.lengths[which] - after >= LEAST_GAIN
    starts = (contexts.starts[which] + after)[goes_on]
    mixed = np.zeros(len(starts), np.uint64)
    for offset in range(LEAST_GAIN):
        mixed = splitmix(mixed + contexts.columns[0][starts + offset].astype(np.uint64), offset)
    digests = np.zeros(len(which), np.uint32)
    digests[goes_on] = mixed.astype(np.uint32) | np.uint32(1)
    return digests


def in_layers(order: PrefixOrder, drawn: Items) -> tuple[Items, NDArray[np.int32]]:
    """An epoch's items as places in `order`, and what each has in common with the one before it.

    A mix may repeat items. First comes one copy of each, then the second copies, and so on: side by side,
    the copies of an item would share all their context, and so would always be trained in one step.

    >>> order = PrefixOrder(np.arange(3), common=np.array([0, 9, 4]), context=np.array([20, 20, 20]))
    >>> [values.tolist() for values in in_layers(order, drawn=np.array([0, 1, 2, 0, 2]))]
    [[0, 1, 2, 0, 2], [4, 9, 4, 4, 4]]
    """
    copies = np.bincount(drawn, minlength=len(order.items))[order.items]
    places, common = np.arange(len(copies), dtype=np.uint32), order.common
    all_places, all_common, layers = [], [], 0
    in_whole_layer: int | None = None
    for count in np.unique(copies[copies > 0]).tolist():
        kept = np.flatnonzero(copies >= count)
        # Those that are left out of this layer no longer stand between their neighbours.
        between = np.minimum.reduceat(common[: kept[-1] + 1], kept[:-1] + 1)
        places, copies = places[kept], copies[kept]
        in_layer_before, in_whole_layer = in_whole_layer, int(between.min(initial=order.context[places[0]]))
        # A layer's first item follows the last of another, and shares what all of that layer have.
        common = np.append(in_whole_layer, between).astype(np.int32)
        all_places.append(np.tile(places, count - layers))
        all_common.append(np.tile(common, count - layers))
        if in_layer_before is not None:
            all_common[-1][0] = in_layer_before
        layers = count
    return np.concatenate(all_places), np.concatenate(all_common)
