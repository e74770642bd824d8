"""The true similarity of two records, from the sets of their 5-grams."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.duplicates.fingerprints import compared_text, ngrams_of
from tokentint.clean.duplicates.spill import Spill
from tokentint.clean.own_text import CONTEXT_ROLES, OwnText
from tokentint.clean.word_hashes import HashedWords, Hashes
from tokentint.core.arrays import Bools, Ints, offsets_of


class NgramSets(NamedTuple):
    """For each record of a block, the sorted and distinct 5-grams of some parts of its text."""

    whole: HashedWords
    conversation: HashedWords
    """Only for a record whose system message counts."""
    chosen: HashedWords
    rejected: HashedWords
    """Only for a preference pair, as is `chosen`."""
    parities: Hashes
    """A row of bits for each record. Each n-gram of `whole` flips one, so shared n-grams cancel out."""


_WHOLE, _CONVERSATION, _CHOSEN, _REJECTED = _PARTS = range(4)
_PARITY_BITS = 1024


def ngram_sets_of(text: OwnText, system_counts: Bools) -> NgramSets:
    is_conversation = ~text.has_role(*CONTEXT_ROLES)
    is_compared_answer = is_conversation & ~text.is_prompt & (text.layout.task == "preference")
    parts = (
        is_conversation & system_counts[text.owner],
        is_compared_answer & (text.view == 0),
        is_compared_answer & (text.view == 1),
    )
    whole = _as_sets(ngrams_of(compared_text(text, system_counts)))
    conversation, chosen, rejected = (_as_sets(ngrams_of(text.only(part), or_whole=True)) for part in parts)
    return NgramSets(whole, conversation, chosen, rejected, _parities(whole))


def _parities(sets: HashedWords) -> Hashes:
    flips = np.zeros((len(sets.counts), _PARITY_BITS), np.uint8)
    first_bits = np.repeat(np.arange(len(flips)) * _PARITY_BITS, sets.counts)
    np.add.at(flips.ravel(), first_bits + (sets.hashes.view(np.int64) & (_PARITY_BITS - 1)), np.uint8(1))
    return np.packbits(flips & 1, axis=1).view(np.uint64)


def _as_sets(ngrams: HashedWords) -> HashedWords:
    hashes, filled = ngrams.hashes, np.unique(ngrams.offsets)
    for start, end in pairwise(filled.tolist()):
        hashes[start:end].sort()
    is_new = np.ones(len(hashes), bool)
    is_new[1:] = hashes[1:] != hashes[:-1]
    is_new[filled[:-1]] = True
    return HashedWords(hashes[is_new], offsets_of(is_new)[ngrams.offsets])


class Comparer:
    """Keeps the sets of some records, which are numbered from 0 in the order in which they come."""

    def __init__(self, blocks: Iterator[NgramSets], count: int, threshold: float) -> None:
        self.threshold = threshold
        self._spills = [Spill(np.uint64) for _ in _PARTS]
        self._offsets = np.zeros((len(_PARTS), count + 1), np.int64)
        self._parities = np.empty((count, _PARITY_BITS // 64), np.uint64)
        done = 0
        for block in blocks:
            end = done + len(block.parities)
            for part, sets in enumerate(block[:4]):
                self._offsets[part, done : end + 1] = self._spills[part].append(sets.hashes) + sets.offsets
            self._parities[done:end], done = block.parities, end
        self.sizes: Ints = np.diff(self._offsets[_WHOLE])

    def leeway(self, records: Ints | int, others: Ints) -> NDArray[np.float64]:
        """How many n-grams each pair may differ in, less the fewest that it does. Below 0 it cannot match.

        That is nearly exact for records that differ in up to a hundred, and says little beyond a thousand.
        """
        flipped = self._parities.take(others, axis=0)
        flipped ^= self._parities[records]
        fewest = np.bitwise_count(flipped).astype(np.float32) @ np.ones(flipped.shape[1], np.float32)
        allowed = (self.sizes[records] + self.sizes[others]) * ((1 - self.threshold) / (1 + self.threshold))
        return np.asarray(allowed - fewest + 1e-6)

    def ngrams(self, record: int, part: int = _WHOLE) -> Hashes:
        return self._spills[part].read(self._offsets.item(part, record), self._offsets.item(part, record + 1))

    def similarity(self, record: int, ngrams: Hashes, other: int) -> float | None:
        """None unless the records are duplicates. `ngrams` are the first one's."""
        similarity = jaccard(ngrams, self.ngrams(other))
        if similarity >= self.threshold and self._both_have(record, other, _CONVERSATION):
            # Two questions about one passage are not duplicates, however long the passage is.
            conversations = self.ngrams(record, _CONVERSATION), self.ngrams(other, _CONVERSATION)
            similarity = min(similarity, jaccard(*conversations))
        return similarity if similarity >= self.threshold and not self._are_swapped(record, other) else None

    def _are_swapped(self, record: int, other: int) -> bool:
        """Whether one pair prefers what the other rejects. They have the same words, and opposite lessons."""
        if not self._both_have(record, other, _CHOSEN):
            return False
        chosen, rejected = self.ngrams(record, _CHOSEN), self.ngrams(record, _REJECTED)
        other_chosen, other_rejected = self.ngrams(other, _CHOSEN), self.ngrams(other, _REJECTED)
        straight = jaccard(chosen, other_chosen) + jaccard(rejected, other_rejected)
        return jaccard(chosen, other_rejected) + jaccard(rejected, other_chosen) > straight

    def _both_have(self, record: int, other: int, part: int) -> bool:
        return self._has(record, part) and self._has(other, part)

    def _has(self, record: int, part: int) -> bool:
        return bool(self._offsets.item(part, record) < self._offsets.item(part, record + 1))


def jaccard(ours: Hashes, theirs: Hashes) -> float:
    """Of two sorted sets.

    >>> jaccard(np.array([1, 2, 3, 9]), np.array([2, 3, 4]))
    0.4
    """
    if not len(theirs):
        return 0.0
    shared = int(np.count_nonzero(theirs.take(theirs.searchsorted(ours), mode="clip") == ours))
    return shared / (len(ours) + len(theirs) - shared)
