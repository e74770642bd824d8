"""Going through the records in order, and removing each that matches an earlier one that stays."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.duplicates.buckets import Candidates
from tokentint.clean.duplicates.comparing import Comparer
from tokentint.clean.duplicates.crowds import Crowd
from tokentint.clean.duplicates.sketches import differing_bins, most_differing_bins
from tokentint.clean.words import Hashes
from tokentint.core.arrays import Ints

_TRIED_FROM_CROWD = 16
"""Those with the most alike signatures. The limit keeps the time linear."""
_COUNTED_AT_ONCE = 256


def near_duplicates(
    candidates: Candidates,
    comparer: Comparer,
    signatures: Hashes,
    threshold: float,
    progress: Callable[[int], None],
) -> tuple[Ints, NDArray[np.float64]]:
    """For each record, the one that stays in its place, which may be itself, and their similarity."""
    count = len(signatures)
    stays, similarities = np.arange(count), np.ones(count)
    first_pairs = np.searchsorted(candidates.later, np.arange(count + 1))
    crowd = _crowd_of(np.flatnonzero(candidates.is_crowded), comparer, threshold)

    def is_removed(record: int, ngrams: Hashes, others: Iterable[int]) -> bool:
        for other in others:
            if (similarity := comparer.similarity(record, ngrams, other, threshold)) is not None:
                stays[record], similarities[record] = other, similarity
                return True
        return False

    for done, record in enumerate(np.flatnonzero(candidates.is_crowded | (np.diff(first_pairs) > 0)).data):
        if done % 1024 == 0:
            progress(record)
        ngrams = comparer.ngrams(record)
        # A partner that was removed is no match, but the record that stays in its place may be.
        partners = dict.fromkeys(
            stays[candidates.earlier[first_pairs[record] : first_pairs[record + 1]]].tolist()
        )
        if not is_removed(record, ngrams, partners) and candidates.is_crowded[record]:
            rarest = crowd.rarest(ngrams)
            if not len(rarest.rows):
                continue
            others = _most_alike(crowd.may_match(rarest), record, signatures, threshold)
            if not is_removed(record, ngrams, (other for other in others if other not in partners)):
                crowd.add(record, rarest)
    return stays, similarities


def _crowd_of(records: Ints, comparer: Comparer, threshold: float) -> Crowd:
    ngrams = (
        np.concatenate([*map(comparer.ngrams, records[start : start + _COUNTED_AT_ONCE].tolist())])
        for start in range(0, len(records), _COUNTED_AT_ONCE)
    )
    return Crowd(ngrams, int(comparer.sizes[records].sum()), comparer.sizes, threshold)


def _most_alike(others: Ints, record: int, signatures: Hashes, threshold: float) -> list[int]:
    if not len(others):
        return []
    distance = differing_bins(signatures.take(others, axis=0), signatures[record])
    ranked = (distance << 32 | others)[distance <= most_differing_bins(threshold)]
    return [entry & 0xFFFFFFFF for entry in sorted(set(ranked.tolist()))[:_TRIED_FROM_CROWD]]
