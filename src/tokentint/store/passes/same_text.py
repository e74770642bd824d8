"""Finding the examples of one store whose own text another store has, whatever template wraps it.

An example's own text is what came from its record: without the template, the system message, the tools and
the reasoning, which differ from one way of preparing to the next. White space does not count. But a system
message can hold the very passage that is asked about, so two examples differ if each has its record's own,
and those differ.

A token at the edge of a field can hold some of the template too: GPT-2 has one token for `?"`, and the
quote may be the template's. So texts with the same letters and digits are compared once more, and may then
differ in the punctuation of such tokens, unless both were prepared in the same way.
"""

import functools
import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, offsets_of, owners_of, ranges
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
    settings: Mapping[str, Any]
    """The manifest's."""
    views: int
    """Only so many views count, from the first."""
    with_answer: bool

    @property
    def wrapping(self) -> tuple[Any, ...]:
        """Where this is equal, equal records have equal tokens."""
        return self.settings.get("renderer"), self.settings.get("split_at")

    @functools.cached_property
    def _spellings(self) -> NDArray[np.object_]:
        """Each token's bytes, without white space."""
        every = map(self.tokenizer.token_bytes, range(self.tokenizer.vocab_size))
        return np.fromiter((b"".join(token.split()) for token in every), object)

    def own_system_messages(self, rows: Ints) -> Iterator[int | None]:
        """For each example, a digest of its system message. None if its record brought none."""
        setting = self.settings.get("renderer", {}).get("system") or ""
        given = b"".join(self._spellings[self.tokenizer.encode(setting)]).translate(None, _PUNCTUATION)
        for fields in self.fields(rows, system=True):
            text = b"".join(map(b"".join, fields)).translate(None, _PUNCTUATION)
            yield None if text in (b"", given) else xxhash.xxh3_64_intdigest(text)

    def fields(self, rows: Ints, *, system: bool = False) -> Iterator[list[list[bytes]]]:
        """For each example, the bytes of each token of each of its fields, or of its system messages."""
        for batch in blocks(self.shards, rows):
            spans, example = self._compared_spans(batch, system)
            lengths = batch.spans["length"][spans]
            starts = offsets_of(batch.spans["length"])[spans]
            tokens = self._spellings[batch.ids[ranges(starts, lengths)]].tolist()
            fields = [tokens[start:end] for start, end in pairwise(offsets_of(lengths).tolist())]
            bounds = offsets_of(np.bincount(example, minlength=len(batch.record))).tolist()
            yield from (fields[start:end] for start, end in pairwise(bounds))

    def _compared_spans(self, batch: Sequences, system: bool) -> tuple[Ints, Ints]:
        """The spans that hold the examples' own text, in the order of comparing, and each one's example."""
        layout, flags, role = self.shards.layout, batch.spans["flags"], batch.spans["role"]
        sequence = owners_of(batch.span_offsets)
        example, view = np.divmod(sequence, len(layout.views))
        is_compared = [name == "system" if system else name not in _NOT_COMPARED for name in layout.roles]
        compared = np.array(is_compared)[role]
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
    our_keys, their_keys = (
        (our_exact, their_exact) if ours.wrapping == theirs.wrapping else (our_rough, their_rough)
    )

    # For each key, their texts that have it, and the system messages that each comes with.
    candidates: dict[bytes, dict[_Text, set[int | None]]] = defaultdict(lambda: defaultdict(set))
    for number, text, system in _read_again(theirs, np.isin(their_keys, our_keys)):
        candidates[their_keys[number].tobytes()][text].add(system)
    shared = np.zeros(len(ours.rows), bool)
    for number, text, system in _read_again(ours, np.isin(our_keys, their_keys)):
        shared[number] = any(
            (system is None or None in their_systems or system in their_systems) and text.may_be(their_text)
            for their_text, their_systems in candidates[our_keys[number].tobytes()].items()
        )
    return shared


def _read_again(texts: Texts, chosen: Bools) -> Iterator[tuple[int, "_Text", int | None]]:
    """Each chosen example's number, text and own system message."""
    rows = texts.rows[chosen]
    closer = map(_Text.of, texts.fields(rows))
    return zip(np.flatnonzero(chosen).tolist(), closer, texts.own_system_messages(rows), strict=True)


def _digests(texts: Texts) -> tuple[NDArray[np.void], NDArray[np.void]]:
    """For each example, a digest of its text, and one of that text without punctuation."""
    exact, rough = bytearray(), bytearray()
    for fields in texts.fields(texts.rows):
        text = b"".join(map(b"".join, fields))
        exact += xxhash.xxh3_128_digest(text)
        rough += xxhash.xxh3_128_digest(text.translate(None, _PUNCTUATION))
    return np.frombuffer(exact, _DIGEST), np.frombuffer(rough, _DIGEST)


class _Text(NamedTuple):
    """A token at a field's edge has at least one character of that field, and may have some of the template.

    >>> _Text.of([[b'"(', b"2", b">", b"3", b')?"'], [b"-", b"1", b"."], [b'+"']])
    _Text(surely=b'(2>3)-1.', signs=(b'+"',), perhaps=b'"(2>3)?"-1.+"')
    """

    surely: bytes
    """What surely came from the record."""
    signs: tuple[bytes, ...]
    """The fields that are one token of punctuation. Some character of each came from the record."""
    perhaps: bytes
    """All that may have."""

    @classmethod
    def of(cls, fields: list[list[bytes]]) -> "_Text":
        surely, signs = [], []
        for tokens in fields:
            if len(tokens) > 1:
                first = tokens[0].lstrip(_PUNCTUATION) or tokens[0][-1:]
                last = tokens[-1].rstrip(_PUNCTUATION) or tokens[-1][:1]
                surely += [first, *tokens[1:-1], last]
            elif word := tokens[0].strip(_PUNCTUATION):
                surely.append(word)
            elif tokens[0]:
                signs.append(tokens[0])
        return cls(b"".join(surely), tuple(signs), b"".join(map(b"".join, fields)))

    def may_be(self, other: "_Text") -> bool:
        return self.perhaps == other.perhaps or (self._fits_in(other) and other._fits_in(self))

    def _fits_in(self, other: "_Text") -> bool:
        remaining = iter(other.perhaps)
        if not all(byte in remaining for byte in self.surely):
            return False
        spare = Counter(other.perhaps) - Counter(self.surely)
        return all(any(byte in spare for byte in sign) for sign in self.signs)
