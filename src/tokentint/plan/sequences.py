"""Picking, joining and shortening examples in flat arrays. All of it also works without the ids."""

from dataclasses import replace

import numpy as np

from tokentint.core.arrays import Ints, offsets_of, ranges, row_sums
from tokentint.core.spans import SPAN, Sequences


def sequences_of(examples: Ints, views: int) -> Ints:
    """
    >>> sequences_of(np.array([3, 0]), 2).tolist()
    [6, 7, 0, 1]
    """
    return (examples.astype(np.int64)[:, None] * views + np.arange(views)).ravel()


def select(source: Sequences, examples: Ints, views: int) -> Sequences:
    """Some of the examples, in the order given."""
    chosen = sequences_of(examples, views)
    tokens, spans = np.diff(source.token_offsets)[chosen], np.diff(source.span_offsets)[chosen]
    return Sequences(
        ids=source.ids[ranges(source.token_offsets[chosen], tokens)] if len(source.ids) else source.ids,
        token_offsets=offsets_of(tokens),
        spans=source.spans.take(ranges(source.span_offsets[chosen], spans)),
        span_offsets=offsets_of(spans),
        record=source.record[examples],
        label=None if source.label is None else source.label[examples],
        extra=None if source.extra is None else [source.extra[example] for example in examples.tolist()],
    )


def join(parts: list[Sequences]) -> Sequences:
    """One after another. Where only some have labels or extras, the others get -1 and `{}`."""
    labels = [np.full(len(p.record), -1, np.int32) if p.label is None else p.label for p in parts]
    extras = [extra for p in parts for extra in p.extra or [{} for _ in p.record]]
    return Sequences(
        ids=np.concatenate([part.ids for part in parts]),
        token_offsets=offsets_of(np.concatenate([np.diff(part.token_offsets) for part in parts])),
        spans=np.concatenate([part.spans for part in parts], dtype=SPAN),
        span_offsets=offsets_of(np.concatenate([np.diff(part.span_offsets) for part in parts])),
        record=np.concatenate([part.record for part in parts]),
        label=np.concatenate(labels) if any(part.label is not None for part in parts) else None,
        extra=extras if any(part.extra is not None for part in parts) else None,
    )


def shorten(source: Sequences, heads: Ints, tails: Ints) -> Sequences:
    """Each span with only so many tokens from its start, and so many from its end."""
    ids = source.ids
    if len(ids):
        offsets = offsets_of(source.spans["length"])
        starts = np.stack([offsets[:-1], offsets[1:] - tails], axis=1).ravel()
        ids = ids[ranges(starts, np.stack([heads, tails], axis=1).ravel())]
    return _resized(replace(source, ids=ids), heads + tails)


def windows(source: Sequences, examples: Ints, starts: Ints, lengths: Ints) -> Sequences:
    """A run of tokens from each of `examples`, which have one view and may repeat."""
    whole = select(replace(source, ids=source.ids[:0]), examples, 1)
    counts, offsets = np.diff(whole.span_offsets), offsets_of(whole.spans["length"])
    first = np.repeat(whole.token_offsets[:-1] + starts, counts)
    last = first + np.repeat(lengths, counts)
    kept = np.maximum(np.minimum(offsets[1:], last) - np.maximum(offsets[:-1], first), 0)
    if len(source.ids):
        whole = replace(whole, ids=source.ids[ranges(source.token_offsets[examples] + starts, lengths)])
    return _resized(whole, kept)


def _resized(source: Sequences, kept: Ints) -> Sequences:
    left = kept > 0
    spans = source.spans.compress(left)
    spans["length"] = kept[left]
    return replace(
        source,
        token_offsets=offsets_of(row_sums(kept, source.span_offsets)),
        spans=spans,
        span_offsets=offsets_of(row_sums(left, source.span_offsets)),
    )
