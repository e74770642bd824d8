"""Which texts hold over half of a test item: their 8-grams cover over half of its words.

An index gives each text's candidates, and the coverage of each candidate is then counted in full. Items often
share boilerplate, which would make all of them candidates of any text that has it. Three things prevent
that, and none loses a match:

- An item is not listed under its commonest 8-grams, as long as those cover at most half of it. A text that
  covers more has one of the others too.
- Items whose common 8-grams are the same, and lie alike, are covered alike by a text that has none of their
  rare ones. So only the shortest of them is listed under common 8-grams.
- Each common 8-gram has 64 bits, for the 64ths that it touches of any item. If those of a text add
  up to no more than half, as with a part of a template, the text's common 8-grams give it no candidates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.word_hashes import Hashes
from tokentint.core.arrays import Bools, Ints, distinct, offsets_of, owners_of, ranges, row_sums, splitmix

GRAM = 8
_COMMON = 8
"""An 8-gram is common if it occurs in the items more often than this."""
_AT_ONCE = 2**20
"""Bounds the arrays of candidates, and of their 8-grams."""
_MULTIPLIERS = splitmix(np.arange(1, 4, dtype=np.uint64), 0) | np.uint64(1)


class Covered(NamedTuple):
    """The texts that hold an item, in rising order."""

    text: Ints
    item: Ints
    share: NDArray[np.float64]
    """Of the item's words."""


def _gram_hashes(words: Hashes) -> Hashes:
    """For each word but the last seven, a hash of it and the next seven: first of 2, then of 4, then of 8."""
    for width, multiplier in zip((1, 2, 4), _MULTIPLIERS, strict=True):
        joined = words[:-width] * multiplier
        joined += words[width:]
        words = joined
    return words


def _steps(positions: Ints, owners: Ints) -> Ints:
    """How many more words each of these 8-grams covers, after those of its owner that stand before it.

    >>> _steps(np.array([0, 1, 20, 21]), np.array([0, 0, 0, 1])).tolist()
    [8, 1, 8, 8]
    """
    steps = np.full(len(positions), GRAM)
    steps[1:] = np.where(owners[1:] == owners[:-1], np.minimum(np.diff(positions), GRAM), GRAM)
    return steps


def find_sorted(wanted: NDArray[np.generic], among: NDArray[np.generic]) -> tuple[Ints, Bools]:
    """Where each wanted value is in a sorted array that is not empty, and whether it is there."""
    places = np.minimum(np.searchsorted(among, wanted), len(among) - 1)
    return places, among[places] == wanted


def _batches(sizes: Ints) -> Iterator[slice]:
    """Neighbours whose sizes add up to about `_AT_ONCE`."""
    starts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // _AT_ONCE, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])


@dataclass(frozen=True)
class CoverageIndex:
    """The test items' 8-grams. An item of fewer than eight words has none, and is never found here.

    >>> words = splitmix(np.arange(40, dtype=np.uint64), 0)
    >>> index = CoverageIndex.of(words[:20], np.array([0, 20]))
    >>> ten_words, eleven_words = words[10:30], words[9:20]
    >>> covered = index.covered(np.concatenate([ten_words, eleven_words]), np.array([0, 20, 31]))
    >>> covered.text.tolist(), covered.share.tolist()
    ([1], [0.55])
    """

    lengths: Ints
    """Each item's number of words."""
    hashes: Hashes
    """Of each distinct 8-gram, sorted. Its place here is its number."""
    may_occur: Bools
    """By the first bits of a hash. It spares most of a text's 8-grams the search in `hashes`."""
    grams: Ints
    gram_offsets: Ints
    """Item i has the 8-grams `grams[gram_offsets[i] : gram_offsets[i + 1]]`, in order."""
    listed: Ints
    listed_offsets: Ints
    """The items that are listed under each 8-gram, in the same way. The shortest come first."""
    is_common: Bools
    """For each distinct 8-gram."""
    reach: Hashes
    """For each distinct 8-gram that is common, a bit for each 64th of an item that it touches in any item."""

    @classmethod
    def of(cls, words: Hashes, offsets: Ints) -> "CoverageIndex":
        """Item i has the words `words[offsets[i] : offsets[i + 1]]`. There is an item, and none is empty."""
        lengths = np.diff(offsets)
        gram_offsets = offsets_of(np.maximum(lengths - GRAM + 1, 0))
        starts_gram = np.zeros(len(words), bool)
        starts_gram[ranges(offsets[:-1], np.diff(gram_offsets))] = True
        hashes, grams, times = _numbered(_gram_hashes(words)[starts_gram[: 1 - GRAM]])
        items, is_common = owners_of(gram_offsets).astype(np.int32), times > _COMMON

        common = np.flatnonzero(is_common[grams])
        reach = np.zeros(len(hashes), np.uint64)
        np.bitwise_or.at(
            reach, grams[common], _touched(common - gram_offsets[items[common]], lengths[items[common]])
        )
        is_listed = times[grams] <= _commonest_needed(times[grams], starts_gram, offsets)[items]
        is_listed[common] &= _stands_for_others(grams, items, common, lengths)[items[common]]
        listed, listed_offsets = _lists(grams[is_listed], items[is_listed], len(hashes), lengths)

        bits = min(max((16 * len(hashes)).bit_length(), 16), 26)
        may_occur = np.zeros(2**bits, bool)
        may_occur[hashes >> np.uint64(64 - bits)] = True
        return cls(lengths, hashes, may_occur, grams, gram_offsets, listed, listed_offsets, is_common, reach)

    def covered(self, words: Hashes, offsets: Ints) -> Covered:
        """Text i has the words `words[offsets[i] : offsets[i + 1]]`.

        One item for each text is enough, so candidates are tried a few at a time, from the rarest 8-grams on.
        Of those tried, it gives the most covered.
        """
        held = self._grams_held(words, offsets)
        texts, grams = np.divmod(held, max(len(self.hashes), 1))
        reach = np.zeros(len(offsets) - 1, np.uint64)
        np.bitwise_or.at(reach, texts, self.reach[grams])
        reaches_half = np.unpackbits(reach.view(np.uint8)).reshape(-1, 64).sum(axis=1) > 32
        is_tried = reaches_half[texts] | ~self.is_common[grams]
        texts, grams = texts[is_tried], grams[is_tried]
        sizes = self.listed_offsets[grams + 1] - self.listed_offsets[grams]
        order = np.lexsort((sizes, texts))
        texts, firsts, sizes = texts[order], self.listed_offsets[grams[order]], sizes[order]
        before = offsets_of(sizes)[:-1]
        before -= before[np.searchsorted(texts, texts)]  # The text's candidates under its earlier 8-grams.

        best_item, best_share = np.full(len(offsets) - 1, -1), np.zeros(len(offsets) - 1)
        tried, limit = 0, 64
        while (is_left := (before + sizes > tried) & (best_item[texts] < 0)).any():
            texts, firsts, sizes, before = (each[is_left] for each in (texts, firsts, sizes, before))
            skipped = np.clip(tried - before, 0, sizes)
            counts = np.clip(limit - before, 0, sizes) - skipped
            for part in _batches(counts):
                items = self.listed[ranges(firsts[part] + skipped[part], counts[part])]
                pairs = distinct(np.repeat(texts[part], counts[part]) * len(self.lengths) + items)
                self._keep_best(*np.divmod(pairs, len(self.lengths)), held, best_item, best_share)
            tried, limit = limit, 16 * limit
        matching = np.flatnonzero(best_item >= 0)
        return Covered(matching, best_item[matching], best_share[matching])

    def _grams_held(self, words: Hashes, offsets: Ints) -> Ints:
        """Each text with each of the items' 8-grams that it has, as one number. Sorted."""
        if not len(self.hashes):
            return np.empty(0, np.int64)
        hashes = _gram_hashes(words)
        shift = np.uint64(65 - len(self.may_occur).bit_length())
        starts = np.flatnonzero(self.may_occur[(hashes >> shift).view(np.int64)])
        grams, occurs = find_sorted(hashes[starts], self.hashes)
        starts, grams = starts[occurs], grams[occurs]
        texts = np.searchsorted(offsets, starts, "right") - 1
        is_within_text = starts + GRAM <= offsets[texts + 1]
        return distinct((texts * len(self.hashes) + grams)[is_within_text])

    def _keep_best(
        self, texts: Ints, items: Ints, held: Ints, best_item: Ints, best_share: NDArray[np.float64]
    ) -> None:
        """Count how far each text covers the item beside it, and note each text's best that is over half."""
        counts = self.gram_offsets[items + 1] - self.gram_offsets[items]
        for part in _batches(counts):
            text, item = texts[part], items[part]
            pair = owners_of(offsets_of(counts[part]))
            grams = self.grams[ranges(self.gram_offsets[item], counts[part])]
            hits = np.flatnonzero(find_sorted(text[pair] * len(self.hashes) + grams, held)[1])
            share = np.bincount(pair[hits], _steps(hits, pair[hits]), len(item)) / self.lengths[item]
            better = np.flatnonzero(share > np.maximum(best_share[text], 0.5))
            better = better[np.argsort(-share[better], kind="stable")]
            better = better[np.unique(text[better], return_index=True)[1]]
            best_item[text[better]], best_share[text[better]] = item[better], share[better]


def _numbered(hashes: Hashes) -> tuple[Hashes, Ints, Ints]:
    """The distinct hashes, sorted; each hash's place among those; and how often each of those occurs."""
    order = np.argsort(hashes)
    hashes, is_first = hashes[order], np.ones(len(order), bool)
    is_first[1:] = hashes[1:] != hashes[:-1]
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.cumsum(is_first, dtype=np.int32) - 1
    return hashes[is_first], numbers, np.diff(np.flatnonzero(is_first), append=len(order)).astype(np.int32)


def _touched(starts: Ints, lengths: Ints) -> Hashes:
    """For 8-grams that start at these words of items of these lengths, a bit for each 64th that they touch.

    >>> bin(_touched(np.array([4]), np.array([128]))[0])
    '0b111100'
    """
    first, end = 64 * starts // lengths, -(-64 * (starts + GRAM) // lengths)
    return np.asarray(~np.uint64(0) >> (64 - end + first).astype(np.uint64) << first.astype(np.uint64))


def _lists(grams: Ints, items: Ints, gram_count: int, lengths: Ints) -> tuple[Ints, Ints]:
    """Each 8-gram's items, the shortest first, and where each 8-gram's start."""
    shortest_first = np.argsort(lengths, kind="stable").astype(np.int32)
    pairs = distinct(grams.astype(np.int64) * len(lengths) + np.argsort(shortest_first)[items])
    counts = np.bincount(pairs // len(lengths), minlength=gram_count)
    return shortest_first[pairs % len(lengths)], offsets_of(counts).astype(np.int32)


def _commonest_needed(times: Ints, starts_gram: Bools, offsets: Ints) -> Ints:
    """For each item, a count such that its 8-grams that occur more often cover at most half of its words.

    `times` says how often each of the items' 8-grams occurs, and `starts_gram` at which words they start.
    """
    commonest = np.zeros(offsets[-1], np.int32)  # For each word, among the 8-grams that cover it.
    commonest[starts_gram] = times
    for width in (1, 2, 4):
        commonest[width:] = np.maximum(commonest[width:], commonest[:-width])
    sorted_in_items = owners_of(offsets) << 32 | commonest
    sorted_in_items.sort()
    middles = offsets[1:] - 1 - np.diff(offsets) // 2
    return np.asarray(sorted_in_items[middles] & 0xFFFFFFFF, np.int32)


def _stands_for_others(grams: Ints, items: Ints, common: Ints, lengths: Ints) -> Bools:
    """For each item, whether it is the shortest of those whose common 8-grams are the same and lie alike."""
    offsets = offsets_of(np.bincount(items[common], minlength=len(lengths)))
    steps = _steps(common, items[common])
    ordinals = np.arange(len(common)) - offsets[items[common]]
    described = (ordinals << 36 | steps << 32 | grams[common]).astype(np.uint64)
    patterns = row_sums(splitmix(described, 0).view(np.int64), offsets)
    shortest_first = np.argsort(lengths, kind="stable")
    stands = np.zeros(len(lengths), bool)
    stands[shortest_first[np.unique(patterns[shortest_first], return_index=True)[1]]] = True
    return stands
