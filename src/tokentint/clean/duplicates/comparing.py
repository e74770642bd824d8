"""The true similarity of two records, from the sets of their 5-grams."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokentint.clean.duplicates.fingerprints import compared_text, ngrams_of
from tokentint.clean.duplicates.spill import Spill
from tokentint.clean.own_text import CONTEXT_ROLES, OwnText
from tokentint.clean.words import Hashes, Words
from tokentint.core.arrays import Bools, Ints, offsets_of


class NgramSets(NamedTuple):
    """For each record of a block, the sorted and distinct 5-grams of some parts of its text."""

    whole: Words
    conversation: Words
    """Only for a record whose system message counts."""
    chosen: Words
    rejected: Words
    """Only for a preference pair, as is `chosen`."""


_WHOLE, _CONVERSATION, _CHOSEN, _REJECTED = range(4)


def ngram_sets_of(text: OwnText, system_counts: Bools) -> NgramSets:
    is_conversation = ~text.has_role(*CONTEXT_ROLES)
    is_compared_answer = is_conversation & ~text.is_prompt & (text.layout.task == "preference")
    parts = (
        is_conversation & system_counts[text.owner],
        is_compared_answer & (text.view == 0),
        is_compared_answer & (text.view == 1),
    )
    whole = _as_sets(ngrams_of(compared_text(text, system_counts)))
    return NgramSets(whole, *(_as_sets(ngrams_of(text.only(part), or_whole=True)) for part in parts))


def _as_sets(ngrams: Words) -> Words:
    hashes, filled = ngrams.hashes, np.unique(ngrams.offsets)
    for start, end in pairwise(filled.tolist()):
        hashes[start:end].sort()
    is_new = np.ones(len(hashes), bool)
    is_new[1:] = hashes[1:] != hashes[:-1]
    is_new[filled[:-1]] = True
    return Words(hashes[is_new], offsets_of(is_new)[ngrams.offsets])


class Comparer:
    """Keeps the sets of some records, which are numbered from 0 in the order in which they come."""

    def __init__(self, blocks: Iterator[NgramSets], count: int) -> None:
        self._spills = [Spill(np.uint64) for _ in NgramSets._fields]
        self._offsets = np.zeros((len(self._spills), count + 1), np.int64)
        done = 0
        for block in blocks:
            end = done + len(block.whole.counts)
            for spill, offsets, sets in zip(self._spills, self._offsets, block, strict=True):
                offsets[done : end + 1] = spill.append(sets.hashes) + sets.offsets
            done = end
        self.sizes: Ints = np.diff(self._offsets[_WHOLE])

    def ngrams(self, record: int, part: int = _WHOLE) -> Hashes:
        return self._spills[part].read(self._offsets.item(part, record), self._offsets.item(part, record + 1))

    def similarity(self, record: int, ngrams: Hashes, other: int, threshold: float) -> float | None:
        """None unless the records are duplicates. `ngrams` are the first one's."""
        similarity = jaccard(ngrams, self.ngrams(other))
        if similarity >= threshold and self._both_have(record, other, _CONVERSATION):
            # Two questions about one passage are not duplicates, however long the passage is.
            conversations = self.ngrams(record, _CONVERSATION), self.ngrams(other, _CONVERSATION)
            similarity = min(similarity, jaccard(*conversations))
        return similarity if similarity >= threshold and not self._are_swapped(record, other) else None

    def _are_swapped(self, record: int, other: int) -> bool:
        """Whether one pair prefers what the other rejects. They have the same words, and opposite lessons."""
        if not self._both_have(record, other, _CHOSEN):
            return False
        chosen, rejected = self.ngrams(record, _CHOSEN), self.ngrams(record, _REJECTED)
        other_chosen, other_rejected = self.ngrams(other, _CHOSEN), self.ngrams(other, _REJECTED)
        straight = jaccard(chosen, other_chosen) + jaccard(rejected, other_rejected)
        return jaccard(chosen, other_rejected) + jaccard(rejected, other_chosen) > straight

    def _both_have(self, record: int, other: int, part: int) -> bool:
        offset = self._offsets.item
        return offset(part, record) < offset(part, record + 1) and offset(part, other) < offset(
            part, other + 1
        )


def jaccard(ours: Hashes, theirs: Hashes) -> float:
    """Of two sorted sets.

    >>> jaccard(np.array([1, 2, 3, 9]), np.array([2, 3, 4]))
    0.4
    """
    if not len(theirs):
        return 0.0
    shared = int(np.count_nonzero(theirs.take(theirs.searchsorted(ours), mode="clip") == ours))
    return shared / (len(ours) + len(theirs) - shared)
