"""Pieces to ids, with the number of tokens that each piece gets.

There are two routes, which give the same result. The careful one cuts the text at added tokens itself,
and encodes what lies between. The direct one hands whole runs to fastokens, looks at the ids for anything
that needed care, and sends only those sequences the careful way.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokentint.config.preparing import EncodeSettings
from tokentint.core.arrays import Ints, offsets_of, ranges
from tokentint.core.notes import note
from tokentint.core.pieces import Pieces
from tokentint.core.spans import DATA
from tokentint.tokenize.backends.spec import NoFastPath
from tokentint.tokenize.encoding.added_tokens import Matcher
from tokentint.tokenize.encoding.engines import FastEngine, ReferenceEngine, left_to_engine
from tokentint.tokenize.encoding.long_text import LONG, long_cuts
from tokentint.tokenize.encoding.probes import probe_pieces, sample
from tokentint.tokenize.encoding.segments import (
    Runs,
    Tokens,
    count_tokens,
    cut_runs,
    join_pieces,
    splice,
    take_sequences,
)

if TYPE_CHECKING:
    from tokentint.tokenize.tokenizer import Tokenizer

QUOTED, STRADDLED, LOSSY = map(note, ("special_token_as_text", "token_straddles", "characters_lost"))
_DEFAULTS = EncodeSettings()


@dataclass(frozen=True)
class Encoded:
    ids: NDArray[np.uint32]
    """All sequences, flat."""
    counts: NDArray[np.int64]
    """The tokens of each piece, which may be none."""
    notes: dict[str, list[int]]
    """Sequence numbers, by note."""
    engine: str
    """fastokens, tokenizers, tiktoken or sentencepiece."""
    fallback: str | None
    """Why the fast path was not used, or was given up."""
    caught: bool
    """Whether the fast path was given up for wrong ids after it had passed its probes."""


@dataclass(frozen=True)
class _Result:
    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    """Where each sequence's ids start."""
    counts: NDArray[np.int64]
    noted: NDArray[np.bool_]
    """For each sequence, whether each of `_NOTES` holds."""


_NOTES = (QUOTED, STRADDLED, LOSSY)


class Encoder:
    """Encodes chunks with one tokenizer. Data may always spell the special tokens in `allowed`."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        settings: EncodeSettings = _DEFAULTS,
        *,
        allowed: frozenset[str] = frozenset(),
        markers: frozenset[str] = frozenset(),
        fast: bool = True,
    ) -> None:
        spec = tokenizer.spec
        self._model = spec.model
        self._settings, self._caught = settings, False
        self._bos_id = tokenizer.bos_id
        guarded = frozenset(each.content for each in spec.added if each.special or each.content in markers)
        guarded = frozenset() if settings.allow_special else guarded - allowed
        left = left_to_engine(spec, markers)
        self._matcher = Matcher((token for token in spec.added if token.content not in left), guarded)
        self._reference = ReferenceEngine(spec, markers, guarded)
        self._fast: FastEngine | None = None
        self._fallback = None if fast else "the fast path is switched off"
        if fast:
            try:
                self._fast = FastEngine(spec, markers, guarded)
                probes = probe_pieces(spec)
                everything = np.arange(len(probes.offsets) - 1)
                self._compare(
                    probes, self._quickly(probes, self._join(probes), self._fast), everything, "a probe"
                )
            except NoFastPath as reason:
                self._fast, self._fallback = None, str(reason)

    def encode(self, pieces: Pieces) -> Encoded:
        runs = self._join(pieces)
        result = None
        if self._fast is not None:
            try:
                result = self._quickly(pieces, runs, self._fast)
                chosen = sample(np.diff(offsets_of(runs.size)[runs.offsets]), np.diff(result.offsets))
                self._compare(pieces, result, chosen, "a sampled record")
            except NoFastPath as reason:
                result, self._fast, self._fallback, self._caught = None, None, str(reason), True
        if result is None:
            result = self._carefully(pieces, runs, None)
        notes = {
            key: np.flatnonzero(holds).tolist()
            for key, holds in zip(_NOTES, result.noted.T, strict=True)
            if holds.any()
        }
        engine = self._model.engine if self._fast is None else "fastokens"
        return Encoded(result.ids, result.counts, notes, engine, self._fallback, self._caught)

    def _join(self, pieces: Pieces) -> Runs:
        return join_pieces(pieces, self._settings.split_at, self._model.prefix, self._bos_id)

    def _quickly(self, pieces: Pieces, runs: Runs, fast: FastEngine) -> _Result:
        if runs.size.max(initial=0) > LONG or self._starts_tricky(runs, fast):
            return self._carefully(pieces, runs, fast)
        try:
            tokens, again = fast.encode(runs, (pieces.flags[runs.piece] & DATA) != 0)
        except NoFastPath:
            return self._carefully(pieces, runs, fast)
        result = _result(pieces, runs, tokens)
        if not again.any():
            return result
        sequences = np.unique(_sequence_of(runs, np.flatnonzero(again)))
        some, places = take_sequences(pieces, sequences)
        redone = self._carefully(some, self._join(some), fast)
        result.counts[places], result.noted[sequences] = redone.counts, redone.noted
        ids, offsets = splice(result.ids, result.offsets, sequences, redone.ids, redone.offsets)
        return replace(result, ids=ids, offsets=offsets)

    @staticmethod
    def _starts_tricky(runs: Runs, fast: FastEngine) -> bool:
        """Guess from the first runs whether the direct route would be wasted, as on Phi-3's chats."""
        if not fast.tricky or len(runs.text) < 64:
            return False
        head = "".join(text[:200] for text in runs.text[:8])
        return any(spelling in head for spelling in fast.tricky)

    def _carefully(self, pieces: Pieces, joined: Runs, fast: FastEngine | None) -> _Result:
        runs, quoted = cut_runs(joined, pieces, self._matcher, self._model.prefix, self._long_cuts)
        given = runs.token >= 0
        tokens = None
        if fast is not None:
            # It refuses some extreme texts, such as a million spaces. That says nothing about the others.
            with suppress(NoFastPath):
                tokens, again = fast.encode(runs, None)
        if tokens is None:
            before = np.zeros(len(runs.piece), np.int64)
            ids = runs.token[given].astype(np.uint32)
            tokens, again = Tokens(ids, offsets_of(given.view(np.uint8)), before, before > 0), ~given

        on_given = given[runs.mark_run]
        at, size = runs.mark_at[on_given], runs.size[runs.mark_run[on_given]]
        tokens.before[on_given], tokens.inside[on_given] = at >= size, (at > 0) & (at < size)
        which = np.flatnonzero(again)
        if len(which):
            checked = self._reference.encode(runs, which)
            tokens.before[checked.marks], tokens.inside[checked.marks] = (
                checked.tokens.before,
                checked.tokens.inside,
            )
            ids, offsets = splice(
                tokens.ids, tokens.offsets, which, checked.tokens.ids, checked.tokens.offsets
            )
            result = _result(pieces, runs, replace(tokens, ids=ids, offsets=offsets))
            result.noted[_sequence_of(runs, which[checked.quoted]), _NOTES.index(QUOTED)] = True
            result.noted[_sequence_of(runs, which[checked.lossy]), _NOTES.index(LOSSY)] = True
        else:
            result = _result(pieces, runs, tokens)
        result.noted[_sequence_of(joined, np.flatnonzero(quoted)), _NOTES.index(QUOTED)] = True
        return result

    def _long_cuts(self, text: str) -> list[int]:
        return long_cuts(text, self._reference.continuation, self._model.longest_run)

    def _compare(self, pieces: Pieces, result: _Result, sequences: Ints, what: str) -> None:
        """Raise `NoFastPath` unless the reference agrees with `result` on these sequences."""
        if not len(sequences):
            return
        some, places = take_sequences(pieces, sequences)
        right = self._carefully(some, self._join(some), None)
        starts = result.offsets[sequences]
        ids = result.ids[ranges(starts, result.offsets[sequences + 1] - starts)]
        if not (np.array_equal(ids, right.ids) and np.array_equal(result.counts[places], right.counts)):
            raise NoFastPath(f"fastokens and {self._model.engine} disagreed on {what}")


def _sequence_of(runs: Runs, which: Ints) -> NDArray[np.int64]:
    return np.searchsorted(runs.offsets, which, "right") - 1


def _result(pieces: Pieces, runs: Runs, tokens: Tokens) -> _Result:
    counts, straddled = count_tokens(runs, tokens, pieces.flags)
    noted = np.zeros((len(runs.offsets) - 1, len(_NOTES)), bool)
    noted[_sequence_of(runs, straddled), _NOTES.index(STRADDLED)] = True
    return _Result(tokens.ids, tokens.offsets[runs.offsets], counts, noted)
