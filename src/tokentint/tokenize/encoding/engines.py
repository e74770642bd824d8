"""The two ways to encode runs: fastokens with byte counts, and the reference with its own offsets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, offsets_of, ranges, row_sums
from tokentint.errors import TokenizerError, TokentintError
from tokentint.tokenize.backends.spec import Added, Native, NoFastPath, Reference, Spec
from tokentint.tokenize.backends.token_spans import Located
from tokentint.tokenize.encoding.segments import STAND_IN, Runs, Tokens, not_ascii

_BATCH_BYTES = 2**18
"""Text that an engine takes at once. The reference's offsets need some hundred times that memory, and the
fast path's arrays stay in the processor's cache."""


def left_to_engine(spec: Spec, markers: frozenset[str]) -> frozenset[str]:
    """The added tokens that only the library can match, since it looks for them in normalised text."""
    if not spec.model.normalizes:
        return frozenset()
    return frozenset(each.content for each in spec.added if each.normalized and not each.special) - markers


def _flagged(spec: Spec, left: frozenset[str]) -> list[Added]:
    """The libraries can be told to take special tokens as text, so flag all that are matched here."""
    return [replace(token, special=token.content not in left) for token in spec.added]


def reference_of(spec: Spec, markers: frozenset[str]) -> Reference:
    key = ("reference", left_to_engine(spec, markers))
    if key not in spec.backends:
        spec.backends[key] = spec.model.reference(_flagged(spec, key[1]))
    reference: Reference = spec.backends[key]
    return reference


@contextmanager
def failures_as(kind: type[Exception], message: str) -> Iterator[None]:
    """Convert whatever a native library raises. A Rust panic is not an `Exception`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, TokentintError, NoFastPath):
        raise
    except BaseException as error:
        raise kind(message.format(error)) from error


def _batches(sizes: Ints) -> list[tuple[int, int]]:
    """Where each batch of texts starts and stops. There is always at least one."""
    batch = offsets_of(sizes)[:-1] // _BATCH_BYTES
    return list(pairwise([0, *(np.flatnonzero(np.diff(batch)) + 1).tolist(), len(sizes)]))


def _marks_of(runs: Runs, which: Ints) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The marks in some runs, and for each the place of its run in `which`."""
    first = np.searchsorted(runs.mark_run, which)
    counts = np.searchsorted(runs.mark_run, which, "right") - first
    return ranges(first, counts), np.repeat(np.arange(len(which)), counts)


@dataclass(frozen=True)
class Checked:
    """The reference's tokens for some runs."""

    tokens: Tokens
    marks: NDArray[np.int64]
    """The marks that `tokens` speaks of."""
    lossy: Bools
    quoted: Bools
    """For each run, whether the vocabulary itself turned its text into a guarded token."""


class ReferenceEngine:
    def __init__(self, spec: Spec, markers: frozenset[str], guarded: frozenset[str]) -> None:
        self._spec = spec
        self._reference = reference_of(spec, markers)
        self._unknown = spec.model.unknown
        self._guarded = np.zeros(spec.size, bool)
        self._guarded[[spec.added_ids[spelling] for spelling in guarded]] = True
        self._failure = f"{spec.model.engine} failed on a text: {{}}.\nCheck the files given to --tokenizer."

    def continuation(self, text: str) -> list[int]:
        with failures_as(TokenizerError, self._failure):
            return self._reference.ids(text, False)

    def encode(self, runs: Runs, which: Ints) -> Checked:
        """Encode the runs `which`, of which there is at least one and all are text."""
        parts = [self._encode(runs, which[start:stop]) for start, stop in _batches(runs.size[which])]
        if len(parts) == 1:
            return parts[0]
        tokens = Tokens(
            np.concatenate([part.tokens.ids for part in parts]),
            offsets_of(np.concatenate([np.diff(part.tokens.offsets) for part in parts])),
            np.concatenate([part.tokens.before for part in parts]),
            np.concatenate([part.tokens.inside for part in parts]),
        )
        return Checked(
            tokens,
            np.concatenate([part.marks for part in parts]),
            np.concatenate([part.lossy for part in parts]),
            np.concatenate([part.quoted for part in parts]),
        )

    def _encode(self, runs: Runs, which: Ints) -> Checked:
        texts = list(map(runs.text.__getitem__, which.tolist()))
        with failures_as(TokenizerError, self._failure):
            found = self._reference.locate(texts, runs.prefixed[which].tolist())
        quoted = np.zeros(len(which), bool)
        if self._guarded[found.ids].any():
            found, quoted = self._spell_out(found, "".join(texts).encode())
        lossy = found.dropped
        if self._unknown is not None:
            lossy = lossy | (row_sums(found.ids == self._unknown, found.offsets) > 0)

        marks, row = _marks_of(runs, which)
        at = offsets_of(runs.size[which])[row] + np.minimum(runs.mark_at[marks], runs.size[which][row])
        index = np.searchsorted(np.maximum.accumulate(found.ends), at, "right")
        inside = np.append(found.starts, np.iinfo(np.int64).max)[index] < at
        return Checked(
            Tokens(found.ids, found.offsets, index - found.offsets[row], inside), marks, lossy, quoted
        )

    def _spell_out(self, found: Located, data: bytes) -> tuple[Located, Bools]:
        """Replace guarded ids that came from the vocabulary, as T5's `</s>` does, by their characters."""
        spellings: dict[int, list[int]] = {}
        for index in np.flatnonzero(self._guarded[found.ids]).tolist():
            id = int(found.ids[index])
            text = (
                self._spec.model.piece_bytes(id).decode(errors="replace")
                if id < self._spec.model.size
                else ""
            )
            if id == self._unknown:
                surface = data[found.starts[index] : found.ends[index]].decode(errors="replace")
                text = surface.strip() if self._spec.added_by_id[id].content in surface else ""
            if len(text) > 1:
                spellings[index] = [each for char in text for each in self._char_ids(char)]
        counts = np.ones(len(found.ids), np.int64)
        counts[list(spellings)] = [len(each) for each in spellings.values()]
        changed = np.zeros(len(found.ids), bool)
        changed[list(spellings)] = True
        ids, starts, ends = found.ids.repeat(counts), found.starts.repeat(counts), found.ends.repeat(counts)
        ids[np.repeat(changed, counts)] = [id for each in spellings.values() for id in each]
        spelt = Located(ids, offsets_of(counts)[found.offsets], starts, ends, found.dropped)
        return spelt, row_sums(changed, found.offsets) > 0

    def _char_ids(self, char: str) -> list[int]:
        id = self._spec.model.find_text(char)
        if id is not None:
            return [id]
        ids = self.continuation(char)
        return ids[1:] if len(ids) > 1 and ids[0] == self._spec.model.find_text(" ") else ids


class _Batch(NamedTuple):
    """What fastokens made of some texts."""

    ids: NDArray[np.uint32]
    counts: Ints
    found: Ints
    """For each text, the bytes that its tokens stand for."""
    doubted: Bools
    before: Ints
    inside: Bools
    """For each mark, as in `Tokens`."""


class FastEngine:
    """fastokens gives no offsets. A token's place is the sum of the byte lengths before it."""

    def __init__(self, spec: Spec, markers: frozenset[str], guarded: frozenset[str]) -> None:
        left = left_to_engine(spec, markers)
        if ("native", left) not in spec.backends:
            with failures_as(NoFastPath, "fastokens cannot load it: {}"):
                spec.backends["native", left] = spec.model.native(_flagged(spec, left))
        self._native: Native = spec.backends["native", left]
        self._has_prefix = spec.model.prefix != "never"
        self.tricky = frozenset(
            each.content
            for each in spec.added
            if self._has_prefix or each.lstrip or each.rstrip or each.single_word
        )
        """Added tokens that change the text around them, so that text must be cut at them beforehand."""

        # A negative length marks the few ids that need a second look.
        self._lengths = np.zeros(spec.size + 1, np.int32)
        self._lengths[: spec.model.size] = self._native.lengths
        self._guarded = np.zeros(spec.size, bool)
        self._doubtful = np.zeros(spec.size, bool)
        for token in spec.added:
            self._lengths[token.id] = -len(token.content.encode())
            self._guarded[token.id] = token.content in guarded
            self._doubtful[token.id] = token.content in self.tricky
        if (unknown := spec.model.unknown) is not None:
            self._lengths[unknown], self._doubtful[unknown] = -1, True

    def encode(self, runs: Runs, is_data: Bools | None) -> tuple[Tokens, Bools]:
        """The tokens, and for each run whether it must be encoded again in a more careful way.

        Given `is_data` for each mark, added tokens are matched here. Given None, they have been cut out.
        """
        texts, prefix = self._prefixed(runs)
        run, given = runs.mark_run, runs.token >= 0
        at = runs.mark_at + prefix[run] * (runs.mark_at > 0)
        parts = []
        for start, stop in _batches(runs.size):
            marks = slice(*run.searchsorted((start, stop)))
            own_data = None if is_data is None else is_data[marks]
            parts.append(self._encode(texts[start:stop], run[marks] - start, at[marks], own_data))
        ids, counts, found, doubted, before, inside = map(np.concatenate, zip(*parts, strict=True))

        again = doubted | (found != runs.size + prefix)
        if (counts[given] != 1).any():
            raise NoFastPath(f"it has no token for the letter {STAND_IN}")
        offsets = offsets_of(counts)
        ids[offsets[:-1][given]] = runs.token[given]
        return Tokens(ids, offsets, before, inside), again & ~given

    def _encode(self, texts: list[str], run: Ints, at: Ints, is_data: Bools | None) -> _Batch:
        """Each mark is `at` bytes into the text `run`."""
        with failures_as(NoFastPath, "fastokens failed on a text: {}"):
            raw_ids, raw_offsets = self._native.tokenizer.encode_batch_flat(texts, False, is_data is None)
        ids, offsets = np.frombuffer(raw_ids, np.uint32), np.frombuffer(raw_offsets, np.int64)
        # The last length is 0, so a run with an id that is out of range is encoded again.
        edges = np.zeros(len(ids) + 1, np.int32)
        lengths = self._lengths.take(ids, mode="clip", out=edges[1:])
        added = np.flatnonzero(lengths < 0)
        lengths[added] *= -1
        edges.cumsum(out=edges, dtype=np.int32)

        base = edges[offsets]
        found, first = base[1:] - base[:-1], offsets[run]
        places = base[run] + np.minimum(at, found[run]).astype(np.int32)
        index, inner = first.copy(), at.nonzero()[0]
        index[inner] = np.minimum(edges.searchsorted(places[inner], "right") - 1, offsets[run[inner] + 1])

        doubted = np.zeros(len(texts), bool)
        if len(added):
            suspect = self._guarded[ids[added]]
            if is_data is not None:
                opening = places.searchsorted(edges[added], "right") - 1
                closing = places.searchsorted(edges[added + 1], "left")
                data_before = offsets_of(is_data.view(np.uint8))
                suspect &= data_before[closing] > data_before[opening]
            doubted[offsets.searchsorted(added[suspect | self._doubtful[ids[added]]], "right") - 1] = True
        if unsafe := self._native.unsafe:
            wide = not_ascii(texts)
            doubted[wide] |= np.array([unsafe(texts[n]) for n in wide.tolist()], bool)
        return _Batch(ids, offsets[1:] - offsets[:-1], found, doubted, index - first, edges[index] < places)

    def _prefixed(self, runs: Runs) -> tuple[list[str], Bools]:
        if not self._has_prefix:
            return runs.text, runs.prefixed
        texts, prefix = list(runs.text), runs.prefixed.copy()
        for n in np.flatnonzero(prefix).tolist():
            if texts[n].startswith(self._native.no_prefix_before):
                prefix[n] = False
            else:
                texts[n] = " " + texts[n]
        return texts, prefix
