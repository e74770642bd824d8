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
from tokentint.clean.word_hashes import Hashes
from tokentint.core.arrays import Bools, Ints, distinct

_LARGEST_BUCKET = 8
_EXTRA_BANDS = 3
"""A large bucket is split by the keys of up to so many other bands, which leaves the most alike together."""
_PAIRS_AT_ONCE = 2**16
_PARTNERS_IN_CROWD = 8

Keys = NDArray[np.uint32]


@dataclass(frozen=True)
class Candidates:
    """Pairs of records by their numbers, in the order of the later one, and then of the earlier."""

    later: Ints
    earlier: Ints
    is_crowded: Bools
    """For every record."""


def candidates_among(
    records: Ints, bands: Iterable[Keys], signatures: Hashes, threshold: float
) -> Candidates:
    """`records` are some rows of `signatures`, in rising order. Each band has a key for every row."""
    is_crowded = np.zeros(len(signatures), bool)
    pairs: Ints = np.empty(0, np.int64)  # Each is one number, with the later record in the upper half.
    # There could be hundreds of pairs for a crowded record, so it keeps only its best crowded partners.
    # Each is the lower half of a number whose upper half is larger the more alike the two are.
    best = np.zeros((_PARTNERS_IN_CROWD, len(signatures)), np.int64)
    recent: deque[Keys] = deque(maxlen=1 + _EXTRA_BANDS)
    for number, band in enumerate(bands):
        recent.appendleft(band)
        kept = [pairs]
        for later, earlier in _pairs_in_band(records, recent, is_crowded):
            distance = differing_bins(signatures.take(later, axis=0), signatures.take(earlier, axis=0))
            margin = most_differing_bins(threshold) + 1 - distance
            in_crowd = is_crowded[later] & is_crowded[earlier]
            kept.append((later << 32 | earlier)[(margin > 0) & ~in_crowd])
            np.maximum.at(best[number % len(best)], later[in_crowd], (margin << 32 | earlier)[in_crowd])
        pairs = distinct(np.concatenate(kept))
    for partners in best:
        later = np.flatnonzero(partners)
        pairs = distinct(np.append(pairs, later << 32 | partners[later] & 0xFFFFFFFF))
    return Candidates(pairs >> 32, pairs & 0xFFFFFFFF, is_crowded)


def _pairs_in_band(records: Ints, bands: Iterable[Keys], is_crowded: Bools) -> Iterator[tuple[Ints, Ints]]:
    """The pairs in the first band's buckets. It marks the records of large ones, which the others split."""
    members, keys = records, np.zeros(len(records), np.uint32)
    for band in bands:
        members, keys, in_large = _by_bucket(members, keys * np.uint32(0x9E3779B1) + band[members])
        is_crowded[members[in_large]] = True
        yield from _pairs_within(members[~in_large], keys[~in_large], _LARGEST_BUCKET - 1)
        members, keys = members[in_large], keys[in_large]
    yield from _pairs_within(members, keys, 1)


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


def _pairs_within(members: Ints, keys: Keys, steps: int) -> Iterator[tuple[Ints, Ints]]:
    """The later and the earlier member of each pair with one key, at most `steps` apart, some at a time."""
    for step in range(1, steps + 1):
        places = np.flatnonzero(keys[step:] == keys[:-step])
        for start in range(0, len(places), _PAIRS_AT_ONCE):
            part = places[start : start + _PAIRS_AT_ONCE]
            yield members[part + step], members[part]
