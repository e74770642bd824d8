"""The pairs of records that are worth comparing: those with the same key in some band, and like signatures.

The records with one key are a *bucket*. Pairing all of a large one would take quadratic time, so its records
are marked as *crowded* instead, and crowds.py finds their matches in another way.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.duplicates.sketches import differing_bins, most_differing_bins
from tokentint.clean.words import Hashes
from tokentint.core.arrays import Bools, Ints

_LARGEST_BUCKET = 8
_EXTRA_BANDS = 3
"""A large bucket is split by the keys of up to so many other bands, which leaves the most alike together."""
_PAIRS_AT_ONCE = 2**16
_NO_PARTNER = np.iinfo(np.int64).max

Keys = NDArray[np.uint32]


@dataclass(frozen=True)
class Candidates:
    """Pairs of records by their numbers, in the order of the later one, and for each the most alike first."""

    later: Ints
    earlier: Ints
    is_crowded: Bools
    """For every record."""


def candidates_among(
    records: Ints, bands: Iterable[Keys], signatures: Hashes, threshold: float
) -> Candidates:
    """`records` are some rows of `signatures`, in rising order. Each band has a key for every row."""
    is_crowded = np.zeros(len(signatures), bool)
    pairs = np.empty(0, np.int64)  # Each is one number, with the later record in the upper half.
    # Two crowded records make no pair, or there could be hundreds for each. Each keeps its best partner,
    # in the lower half of a number whose upper half says in how many bins they differ.
    best = np.full(len(signatures), _NO_PARTNER)
    recent: deque[Keys] = deque(maxlen=1 + _EXTRA_BANDS)
    for band in bands:
        recent.appendleft(band)
        members, keys, found = records, np.zeros(len(records), np.uint32), [pairs]
        for other_band in recent:
            members, keys, in_large = _by_bucket(members, keys * np.uint32(0x9E3779B1) + other_band[members])
            is_crowded[members[in_large]] = True
            for later, earlier in _pairs_within(members[~in_large], keys[~in_large]):
                distance = differing_bins(signatures.take(later, axis=0), signatures.take(earlier, axis=0))
                is_close = distance <= most_differing_bins(threshold)
                in_crowd = is_crowded[later] & is_crowded[earlier]
                found.append((later << 32 | earlier)[is_close & ~in_crowd])
                np.minimum.at(
                    best, later[is_close & in_crowd], (distance << 32 | earlier)[is_close & in_crowd]
                )
            members, keys = members[in_large], keys[in_large]
        pairs = _distinct(np.concatenate(found))
    with_partner = np.flatnonzero(best != _NO_PARTNER)
    pairs = _distinct(np.append(pairs, with_partner << 32 | best[with_partner] & 0xFFFFFFFF))

    later, earlier = pairs >> 32, pairs & 0xFFFFFFFF
    distance = np.empty(len(pairs), np.int64)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        distance[part] = differing_bins(signatures[later[part]], signatures[earlier[part]])
    order = np.argsort(later << 8 | distance, kind="stable")
    return Candidates(later[order], earlier[order], is_crowded)


def _by_bucket(members: Ints, keys: Keys) -> tuple[Ints, Keys, Bools]:
    """The members that share their key, sorted by it; their keys; and whether each one's bucket is large.

    >>> members, keys, _ = _by_bucket(np.arange(5), np.array([9, 4, 7, 9, 4], np.uint32))
    >>> members.tolist(), keys.tolist()
    ([1, 4, 0, 3], [4, 4, 9, 9])
    """
    both = np.sort(keys.astype(np.int64) << 32 | members)
    both = both[_in_run(both >> 32, 2)]
    keys = (both >> 32).astype(np.uint32)
    return both & 0xFFFFFFFF, keys, _in_run(keys, _LARGEST_BUCKET + 1)


def _in_run(values: Ints, length: int) -> Bools:
    """For sorted values, whether at least `length` are equal to each.

    >>> _in_run(np.array([1, 1, 2, 2, 2, 3]), 3).tolist()
    [False, False, True, True, True, False]
    """
    starts_run = values[length - 1 :] == values[: 1 - length]
    in_run = np.zeros(len(values), bool)
    for step in range(length):
        in_run[step : step + len(starts_run)] |= starts_run
    return in_run


def _pairs_within(members: Ints, keys: Keys) -> Iterator[tuple[Ints, Ints]]:
    """The later and the earlier member of every pair with one key, some at a time."""
    for step in range(1, _LARGEST_BUCKET):
        places = np.flatnonzero(keys[step:] == keys[:-step])
        for start in range(0, len(places), _PAIRS_AT_ONCE):
            part = places[start : start + _PAIRS_AT_ONCE]
            yield members[part + step], members[part]


def _distinct(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    numbers.sort()
    return numbers[np.diff(numbers, prepend=-1) != 0]
