"""Finding the examples of one store whose own text another store has, whatever template wraps it.

An example's own text is what came from its record: without the template, the system message, the tools and
the reasoning, which differ from one way of preparing to the next. White space does not count.

A token at the edge of a field can hold some of the template too: GPT-2 has one token for `?"`, and the
quote may be the template's. So texts with the same letters and digits are compared once more, and may then
differ in the punctuation of such tokens.
"""

import functools
import string
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, offsets_of, ranges
from tokentint.core.spans import DATA, FINAL, GENERATED, Sequences
from tokentint.errors import SettingError
from tokentint.store.passes.duplicates import blocks
from tokentint.store.table import Shards

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer

_NOT_COMPARED = ("system", "tool_definition", "reasoning")
_PUNCTUATION = string.punctuation.encode()
_DIGEST = np.dtype("V16")


@dataclass(frozen=True)
class Texts:
    """Some examples of a build, and which part of each is compared."""

    shards: Shards
    rows: Ints
    tokenizer: "Tokenizer"
    views: int
    """Only so many views count, from the first."""
    with_answer: bool

    @functools.cached_property
    def _spellings(self) -> NDArray[np.object_]:
        """Each token's bytes, without white space."""
        every = map(self.tokenizer.token_bytes, range(self.tokenizer.vocab_size))
        return np.fromiter((b"".join(token.split()) for token in every), object)

    def fields(self, rows: Ints) -> Iterator[list[list[bytes]]]:
        """For each example, the bytes of each token of each of its fields."""
        for batch in blocks(self.shards, rows):
            spans, example = self._compared_spans(batch)
            lengths = batch.spans["length"][spans]
            starts = offsets_of(batch.spans["length"])[spans]
            tokens = self._spellings[batch.ids[ranges(starts, lengths)]].tolist()
            fields = [tokens[start:end] for start, end in pairwise(offsets_of(lengths).tolist())]
            bounds = offsets_of(np.bincount(example, minlength=len(batch.record))).tolist()
            yield from (fields[start:end] for start, end in pairwise(bounds))

    def _compared_spans(self, batch: Sequences) -> tuple[Ints, Ints]:
        """The spans that hold the examples' own text, in the order of comparing, and each one's example."""
        layout, flags, role = self.shards.layout, batch.spans["flags"], batch.spans["role"]
        sequence = np.repeat(np.arange(len(batch.span_offsets) - 1), np.diff(batch.span_offsets))
        example, view = np.divmod(sequence, len(layout.views))
        compared = np.array([name not in _NOT_COMPARED for name in layout.roles])[role]
        compared &= (flags & DATA != 0) & (view < self.views)
        if not self.with_answer:
            compared &= flags & FINAL == 0
        spans = np.flatnonzero(compared)
        if "user" not in layout.roles:
            # A recipe may write the input before the instruction, and a chat has them the other way round.
            spans = spans[np.lexsort((role[spans], flags[spans] & GENERATED, sequence[spans]))]
        return spans, example[spans]


def shared_examples(ours: Texts, theirs: Texts) -> Bools:
    """For each of our examples, whether one of theirs has the same own text."""
    if ours.tokenizer.spec.model.content != theirs.tokenizer.spec.model.content:
        raise SettingError(
            "The stores have different tokenizers, which may change or drop different characters, so equal "
            "records might not be found.\nPrepare both with the same tokenizer.",
            code="different_tokenizers",
        )
    our_exact, our_rough = _digests(ours)
    their_exact, their_rough = _digests(theirs)
    shared = np.isin(our_exact, their_exact)

    doubtful = np.flatnonzero(~shared & np.isin(our_rough, their_rough))
    alike = np.flatnonzero(np.isin(their_rough, our_rough[doubtful]))
    candidates = defaultdict(set)
    for digest, fields in zip(their_rough[alike], theirs.fields(theirs.rows[alike]), strict=True):
        candidates[digest.tobytes()].add(_surely_and_perhaps(fields))
    for number, fields in zip(doubtful, ours.fields(ours.rows[doubtful]), strict=True):
        surely, perhaps = _surely_and_perhaps(fields)
        shared[number] = any(
            _is_subsequence(surely, their_perhaps) and _is_subsequence(their_surely, perhaps)
            for their_surely, their_perhaps in candidates[our_rough[number].tobytes()]
        )
    return shared


def _digests(texts: Texts) -> tuple[NDArray[np.void], NDArray[np.void]]:
    """For each example, a digest of its text, and one of that text without punctuation."""
    exact, rough = bytearray(), bytearray()
    for fields in texts.fields(texts.rows):
        text = b"".join(map(b"".join, fields))
        exact += xxhash.xxh3_128_digest(text)
        rough += xxhash.xxh3_128_digest(text.translate(None, _PUNCTUATION))
    return np.frombuffer(exact, _DIGEST), np.frombuffer(rough, _DIGEST)


def _surely_and_perhaps(fields: list[list[bytes]]) -> tuple[bytes, bytes]:
    """The text that surely came from the record, and all that may have.

    A token at a field's edge has at least one character of that field.

    >>> _surely_and_perhaps([[b'"(', b"2", b">", b"3", b')?"'], [b"-", b"1", b"."]])
    (b'(2>3)-1.', b'"(2>3)?"-1.')
    """
    surely = []
    for tokens in fields:
        if len(tokens) == 1:
            surely.append(tokens[0].strip(_PUNCTUATION))
        else:
            first = tokens[0].lstrip(_PUNCTUATION) or tokens[0][-1:]
            last = tokens[-1].rstrip(_PUNCTUATION) or tokens[-1][:1]
            surely += [first, *tokens[1:-1], last]
    return b"".join(surely), b"".join(map(b"".join, fields))


def _is_subsequence(part: bytes, whole: bytes) -> bool:
    remaining = iter(whole)
    return all(byte in remaining for byte in part)
