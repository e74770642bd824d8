"""A record's own text: what came from the record and not from a template, decoded from a store's ids.

It is a list of passages, each a message or a field. Each is there once, also where a chat template splits the
record into several examples, or a pair repeats its prompt.
"""

import functools
import json
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.fixed_words import fields_between, phrases_of, recipe_in, surroundings_of
from tokentint.clean.words import Words, words_in
from tokentint.core.arrays import Bools, Ints, offsets_of, ranges, row_sums
from tokentint.core.spans import DATA, FINAL, GENERATED, KEEP_HEAD, REPEATED, Layout, Sequences
from tokentint.store import Store

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer

CONTEXT_ROLES = ("system", "tool_definition")
"""The roles of a chat that stand before the conversation, and that many records often share."""

_ESCAPE = re.compile(rb'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


@dataclass(frozen=True)
class OwnText:
    """The passages of some records of one store, in flat arrays. No text is in two passages.

    Record n has the passages from `first_passages[n]` up to `first_passages[n + 1]`.
    """

    layout: Layout
    records: NDArray[np.int64]
    """For each record, its row number in the source."""
    labels: NDArray[np.int32]
    """For each record, its place in `layout.label_names`, or -1."""
    first_passages: NDArray[np.int64]
    utf8: bytes
    """All passages, each followed by a newline. One may have the template's white space at its ends."""
    offsets: NDArray[np.int64]
    """Where each passage starts in `utf8`, and where the last one ends."""
    role: NDArray[np.uint8]
    """For each passage, its place in `layout.roles`."""
    view: NDArray[np.uint8]
    """For each passage, the first view that has it: 1 for a pair's rejected answer."""
    is_prompt: Bools
    """For each passage, whether it comes before the first answer that the model would generate."""
    tokens: NDArray[np.int64]
    """For each passage, its tokens. Those of a message with several fields count for the first."""

    @functools.cached_property
    def owner(self) -> NDArray[np.int64]:
        """For each passage, its record's place in `records`."""
        return np.repeat(np.arange(len(self.records)), np.diff(self.first_passages))

    @functools.cached_property
    def words(self) -> Words:
        """Each passage's words. `words.joined(first_passages)` gives each record's."""
        return words_in(self.utf8, self.offsets)

    def has_role(self, *roles: str) -> Bools:
        """For each passage, whether it has one of these roles."""
        return _is_role(self.layout, *roles)[self.role]

    def encoded(self, passages: Ints) -> list[bytes]:
        """Some passages in UTF-8, without white space at their ends."""
        bounds = zip(self.offsets[passages].tolist(), self.offsets[passages + 1].tolist(), strict=True)
        return [self.utf8[start:end].strip() for start, end in bounds]

    def texts(self, passages: Ints) -> list[str]:
        """Some passages, without white space at their ends."""
        return list(map(bytes.decode, self.encoded(passages)))

    def only(self, is_kept: Bools) -> "OwnText":
        """The same records, with only some of their passages."""
        if is_kept.all():
            return self
        edges = self.offsets[np.flatnonzero(np.diff(is_kept, prepend=False, append=False))].tolist()
        return replace(
            self,
            first_passages=offsets_of(is_kept)[self.first_passages],
            utf8=b"".join([self.utf8[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]),
            offsets=offsets_of(np.diff(self.offsets)[is_kept]),
            role=self.role[is_kept],
            view=self.view[is_kept],
            is_prompt=self.is_prompt[is_kept],
            tokens=self.tokens[is_kept],
        )

    def first_of_each(self, passages: Ints) -> NDArray[np.int64]:
        """Like `first_passages`, for a list of only these passages, which are in rising order."""
        return np.searchsorted(passages, self.first_passages)


class OwnTextReader:
    """Reads the own text of a store's records. It is pickled without the tokenizer."""

    def __init__(self, store: Store) -> None:
        self._shards, self._layout = store._shards, store.layout
        self._vocabulary = _vocabulary_of(store.tokenizer)
        settings = store._manifest.settings
        recipe = recipe_in(settings)
        self._has_recipe = recipe is not None
        self._is_chat = recipe is None and "user" in store.roles
        self._phrases = phrases_of(settings)
        self._surroundings = surroundings_of(recipe) if recipe else {}

    def read(self, rows: Ints) -> OwnText:
        """The text of the records that have these rows of the shards: all of each one's, in rising order."""
        batch = self._shards.take(rows)
        self._shards.release()
        first_examples = np.flatnonzero(np.diff(batch.record, prepend=-1))
        spans, sequence = self._own_spans(batch)
        role, flags, lengths = (batch.spans[name][spans] for name in ("role", "flags", "length"))

        starts_passage = np.ones(len(spans), bool)
        if self._is_chat:  # The parts of one message are neighbours.
            starts_passage[1:] = (np.diff(spans) > 1) | (np.diff(sequence) > 0) | (role[1:] != role[:-1])
        firsts = np.flatnonzero(starts_passage)
        bounds = np.append(firsts, len(spans))
        utf8, span_offsets = self._vocabulary.decode(batch, spans, bounds[1:] - 1)

        example, view = np.divmod(sequence[firsts], len(self._layout.views))
        first_passages = np.append(np.searchsorted(example, first_examples), len(firsts))
        is_generated = row_sums(flags & GENERATED, bounds) > 0
        is_wording = _is_role(self._layout, "user")[role] & (flags & KEEP_HEAD == 0) & self._is_chat
        labels = np.full(len(batch.record), -1, np.int32) if batch.label is None else batch.label
        text = OwnText(
            self._layout,
            records=batch.record[first_examples],
            labels=labels[first_examples],
            first_passages=first_passages,
            utf8=utf8,
            offsets=span_offsets[bounds],
            role=role[firsts],
            view=view.astype(np.uint8),
            is_prompt=self._before_first_answer(role[firsts], is_generated, first_passages),
            tokens=row_sums(np.where(is_wording, 0, lengths), bounds),
        )
        if self._is_chat:
            changes = self._without_phrases(text, np.diff(span_offsets), is_wording, bounds)
            return _as_valid_utf8(_without_escapes(_changed(text, changes)))
        text = _changed(text, self._without_surroundings(text, batch, spans))
        return _as_valid_utf8(_without_repeated_fields(text))

    def _own_spans(self, batch: Sequences) -> tuple[Ints, Ints]:
        """The spans that hold the records' text, in the order of the passages, and each one's sequence."""
        flags, role, views = batch.spans["flags"], batch.spans["role"], len(self._layout.views)
        sequence = np.repeat(np.arange(len(batch.span_offsets) - 1), np.diff(batch.span_offsets))
        is_own = flags & DATA != 0
        if not self._is_chat:
            spans = np.flatnonzero(is_own)
            if self._has_recipe:
                # One may write the input before the instruction, and a chat has them the other way round.
                spans = spans[np.lexsort((role[spans], flags[spans] & GENERATED, sequence[spans]))]
            return spans, sequence[spans]

        # Without the history that an earlier view, or an earlier example of the conversation, has already.
        is_later = np.arange(len(batch.span_offsets) - 1) % views > 0
        if self._layout.task == "generate":
            is_open = row_sums(flags & FINAL, batch.span_offsets) == 0
            is_later[1:] = is_open[:-1] & (np.diff(batch.record) == 0)
        if is_later.any():
            is_before_answer = _earlier_in_row(flags & GENERATED != 0, batch.span_offsets) == 0
            is_history = is_before_answer & (flags & GENERATED == 0)
            if views == 1:
                is_repeated = is_history & (flags & REPEATED != 0)
                repeated = row_sums(is_repeated, batch.span_offsets)[sequence]
                is_history = _earlier_in_row(is_repeated, batch.span_offsets) < repeated
            is_own &= ~(is_later[sequence] & (is_history | _is_role(self._layout, *CONTEXT_ROLES)[role]))
        spans = np.flatnonzero(is_own)
        return spans, sequence[spans]

    def _before_first_answer(self, role: Ints, is_generated: Bools, first_passages: Ints) -> Bools:
        """A greeting with which the assistant opens a chat answers nothing, so the prompt goes on after it."""
        is_question = ~is_generated & ~_is_role(self._layout, *CONTEXT_ROLES)[role]
        is_answer = is_generated & (_earlier_in_row(is_question, first_passages) > 0)
        return np.asarray(~is_generated & (_earlier_in_row(is_answer, first_passages) == 0))

    def _without_phrases(
        self, text: OwnText, span_sizes: Ints, is_wording: Bools, first_spans: Ints
    ) -> dict[int, list[bytes]]:
        """For each passage that the user's settings worded, its fields."""
        changes = {}
        offsets, firsts = text.offsets.tolist(), first_spans.tolist()
        span_ends, is_field = np.cumsum(span_sizes).tolist(), (~is_wording).tolist()
        for key, phrases in self._phrases.items():
            is_worded = text.has_role("assistant" if key in ("chosen", "rejected") else key)
            for at in np.flatnonzero(is_worded & (text.view == (key == "rejected"))).tolist():
                start, spans = offsets[at], range(firsts[at], firsts[at + 1])
                ends = [span_ends[span] - start for span in spans if is_field[span]] if key == "user" else []
                changes[at] = fields_between(phrases, text.utf8[start : offsets[at + 1] - 1], ends)
        return changes

    def _without_surroundings(self, text: OwnText, batch: Sequences, spans: Ints) -> dict[int, list[bytes]]:
        """For each field that touches its recipe's text, the field alone."""
        changes = {}
        for role, surroundings in self._surroundings.items():
            passages = np.flatnonzero(text.has_role(role))
            around = (spans[passages, None] + np.array([-1, 0, 1])).clip(0, len(batch.spans) - 1).ravel()
            utf8, offsets = self._vocabulary.decode(batch, around, np.arange(len(around)))
            pieces = [utf8[start : end - 1] for start, end in pairwise(offsets.tolist())]
            fields = map(surroundings.trim, pieces[::3], pieces[1::3], pieces[2::3])
            changes |= {at: [field] for at, field in zip(passages.tolist(), fields, strict=True)}
        return changes


@dataclass(frozen=True)
class _Vocabulary:
    """Each token's bytes, and after the last token a newline."""

    data: bytes
    offsets: NDArray[np.int64]

    def decode(self, batch: Sequences, spans: Ints, line_ends: Ints) -> tuple[bytes, NDArray[np.int64]]:
        """The text of some spans, with a newline after each of `spans[line_ends]`, and where each starts."""
        import pyarrow as pa

        lengths = batch.spans["length"][spans].astype(np.int64)
        lengths[line_ends] += 1
        firsts = offsets_of(lengths)
        ids = batch.ids.take(ranges(offsets_of(batch.spans["length"])[spans], lengths), mode="clip")
        ids = ids.astype(np.uint32, copy=False)
        ids[firsts[line_ends + 1] - 1] = len(self.offsets) - 2
        if not len(ids):
            return b"", firsts
        # From buffers, since `pa.array` would import pandas.
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        tokens = pa.Array.from_buffers(pa.large_binary(), len(self.offsets) - 1, buffers)
        indices = pa.Array.from_buffers(pa.uint32(), len(ids), [None, pa.py_buffer(ids)])
        _, ends, data = tokens.take(indices).buffers()
        offsets = np.frombuffer(ends, np.int64)[firsts]
        return data[: offsets[-1]].to_pybytes(), offsets


@functools.lru_cache(maxsize=2)
def _vocabulary_of(tokenizer: "Tokenizer") -> _Vocabulary:
    tokens = [*map(tokenizer.token_bytes, range(tokenizer.vocab_size)), b"\n"]
    return _Vocabulary(b"".join(tokens), offsets_of(np.fromiter(map(len, tokens), np.int64)))


def _is_role(layout: Layout, *roles: str) -> Bools:
    return np.array([role in roles for role in layout.roles])


def _earlier_in_row(flags: Bools, offsets: Ints) -> NDArray[np.int64]:
    """For each entry of a ragged array, how many before it in its row are set.

    >>> _earlier_in_row(np.array([True, True, False, False, True]), np.array([0, 3, 5])).tolist()
    [0, 1, 2, 0, 0]
    """
    running = offsets_of(flags)
    return running[:-1] - np.repeat(running[offsets[:-1]], np.diff(offsets))


def _changed(text: OwnText, changes: dict[int, list[bytes]]) -> OwnText:
    """With some passages replaced, each by any number of new ones. Empty ones are left out."""
    if not changes:
        return text
    pieces: list[Any] = []
    counts, done, old = np.ones(len(text.role), np.int64), 0, memoryview(text.utf8)
    offsets, changed = text.offsets.tolist(), sorted(changes)
    new = [[field for field in changes[at] if field] for at in changed]
    for at, fields in zip(changed, new, strict=True):
        pieces += (old[done : offsets[at]], b"\n".join([*fields, b""]))
        done = offsets[at + 1]
    counts[changed] = list(map(len, new))
    source, firsts = np.repeat(np.arange(len(counts)), counts), offsets_of(counts)
    sizes = np.diff(text.offsets)[source]
    sizes[ranges(firsts[changed], counts[changed])] = [len(field) + 1 for fields in new for field in fields]
    return replace(
        text,
        first_passages=firsts[text.first_passages],
        utf8=b"".join([*pieces, old[done:]]),
        offsets=offsets_of(sizes),
        role=text.role[source],
        view=text.view[source],
        is_prompt=text.is_prompt[source],
        tokens=np.where(np.diff(source, prepend=-1) > 0, text.tokens[source], 0),
    )


def _without_escapes(text: OwnText) -> OwnText:
    """Most templates write a call's arguments as JSON, where a newline before `for` would make `nfor`."""
    passages = np.flatnonzero(text.has_role("tool_call"))
    calls = zip(passages.tolist(), text.encoded(passages), strict=True)
    return _changed(text, {at: [_ESCAPE.sub(_unescaped, call)] for at, call in calls if b"\\" in call})


def _unescaped(escape: re.Match[bytes]) -> bytes:
    character: str = json.loads(b'"' + escape[0] + b'"')
    return character.encode(errors="replace")


def _without_repeated_fields(text: OwnText) -> OwnText:
    """A recipe's later views mostly hold the same fields as its first."""
    if not text.view.any():
        return text
    passages = np.arange(len(text.role))
    keys = zip(text.owner.tolist(), text.role.tolist(), text.encoded(passages), strict=True)
    first_view: dict[tuple[int, int, bytes], int] = {}
    views = zip(keys, text.view.tolist(), strict=True)
    return text.only(np.array([first_view.setdefault(key, view) == view for key, view in views]))


def _as_valid_utf8(text: OwnText) -> OwnText:
    """Rows that came as ids can have any bytes."""
    try:
        text.utf8.decode()
    except UnicodeDecodeError:
        passages = enumerate(text.encoded(np.arange(len(text.role))))
        return _changed(text, {at: [passage.decode(errors="replace").encode()] for at, passage in passages})
    return text
