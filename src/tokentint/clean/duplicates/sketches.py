"""MinHash with one permutation: each n-gram falls into one of 128 bins, and each bin keeps its least.

Two records agree in a bin as often as their Jaccard similarity says. A *band* is a few bins, and its *key* a
hash of them. Similar records are likely to have the same key in some band, and others are not.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.word_hashes import HashedWords, Hashes
from tokentint.core.arrays import Bools, Ints, splitmix

_BINS = 128
_BITS = 4
"""Kept of each bin, for estimates."""
SIGNATURE_WIDTH = _BINS * _BITS // 64

_MISSED = 0.0003
"""The share of pairs just at the threshold that would have no band in common, were bands independent."""
_USUAL_BANDS = 40

_ROUNDS = 12
"""Each doubles the filled bins, until few are empty."""


@dataclass(frozen=True)
class Sketches:
    """Of some records."""

    has_ngrams: Bools
    keys: NDArray[np.uint32]
    """A row for each band, and a column for each record."""
    signatures: Hashes
    """A row for each record: two numbers hold one bit of every bin, the next two another bit, and so on."""


def sketches_of(ngrams: HashedWords, threshold: float) -> Sketches:
    counts = ngrams.counts
    least = np.full((_BINS, len(counts)), 2**32 - 1, np.uint32)
    places = (ngrams.hashes >> np.uint64(57)).view(np.int64) * len(counts)
    places += np.repeat(np.arange(len(counts)), counts)
    np.minimum.at(least.ravel(), places, ngrams.hashes.astype(np.uint32) >> 1)
    _fill_empty_bins(least.view(np.int32))
    # Bins that hold the same n-gram must not agree by chance all at once.
    least *= _multipliers()
    least ^= least >> 15
    least *= _multipliers()

    keys = np.stack([least[band].sum(axis=0, dtype=np.uint32) for band in bands_for(threshold)])
    top = np.ascontiguousarray((least >> (32 - _BITS)).astype(np.uint8).T)
    planes = [np.packbits(top & (1 << bit), axis=1) for bit in range(_BITS)]
    return Sketches(counts > 0, keys, np.concatenate(planes, axis=1).view(np.uint64))


def _fill_empty_bins(bins: NDArray[np.int32]) -> None:
    """A short record leaves bins at -1. In each round they copy another bin, the same for all records."""
    for others in _shuffles(_ROUNDS, seed=1):
        copied = bins[others]
        copied &= bins >> 31  # That is 0 for a filled bin. `np.where` takes several times as long.
        np.maximum(bins, copied, out=bins)


@functools.cache
def bands_for(threshold: float) -> Ints:
    """The bins of each band. Wide bands let fewer unlike records meet, but more of them are needed.

    >>> [bands_for(threshold).shape for threshold in (0.5, 0.8, 0.95, 1.0)]
    [(61, 3), (35, 7), (11, 12), (1, 12)]
    """
    for width in range(12, 2, -1):
        count = 1 if threshold == 1 else math.ceil(math.log(_MISSED) / math.log1p(-(threshold**width)))
        if count <= _USUAL_BANDS:
            break
    in_each = _BINS // width
    shuffles = _shuffles(math.ceil(count / in_each), seed=2)
    return shuffles[:, : in_each * width].reshape(-1, width)[:count]


def differing_bins(ours: Hashes, theirs: Hashes) -> NDArray[np.int64]:
    """For rows of signatures, in how many bins they are seen to differ."""
    bits = ours ^ theirs
    while (half := bits.shape[1] // 2) >= 2:
        bits = bits[:, :half] | bits[:, half:]
    counts = np.bitwise_count(bits)
    return np.asarray(counts[:, 0] + counts[:, 1], np.int64)


@functools.cache
def most_differing_bins(threshold: float) -> int:
    """Records that reach the threshold hardly ever differ in more: five standard deviations above the mean.

    >>> most_differing_bins(0.8), most_differing_bins(1.0)
    (46, 0)
    """
    chance = (1 - threshold) * (1 - 2**-_BITS)
    return int(_BINS * chance + 5 * math.sqrt(_BINS * chance * (1 - chance)))


@functools.cache
def _shuffles(count: int, seed: int) -> Ints:
    """Orders of the bins, which unlike NumPy's own are the same in every release."""
    return np.argsort(splitmix(np.arange(count * _BINS, dtype=np.uint64), seed).reshape(count, _BINS))


@functools.cache
def _multipliers() -> NDArray[np.uint32]:
    return (splitmix(np.arange(_BINS, dtype=np.uint64), 3).astype(np.uint32) | np.uint32(1))[:, None]
