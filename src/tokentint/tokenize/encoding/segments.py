"""From pieces to runs, which are encoded one by one, and from the runs' tokens back to pieces."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokentint.config.preparing import SplitAt
from tokentint.core.arrays import Bools, Ints, offsets_of, ranges
from tokentint.core.pieces import Pieces
from tokentint.core.spans import DATA, GENERATED
from tokentint.errors import DataError
from tokentint.tokenize.backends.spec import Prefix
from tokentint.tokenize.backends.token_spans import lengths_of
from tokentint.tokenize.encoding.added_tokens import Matcher, Part
from tokentint.tokenize.encoding.long_text import LONG

STAND_IN = "a"
"""The text of a run that is one given id. It gives one token, which is then overwritten."""


@dataclass(frozen=True)
class Runs:
    """Stretches that no token crosses, and a mark at the start of each piece that is not empty."""

    text: list[str]
    token: NDArray[np.int32]
    """The id that a run is, or -1 for text."""
    size: NDArray[np.int64]
    """In bytes."""
    prefixed: Bools
    """Whether it gets the model's prefix space."""
    offsets: NDArray[np.int64]
    """Sequence s is runs `offsets[s]` up to `offsets[s + 1]`."""
    piece: NDArray[np.int64]
    """For each mark, its piece."""
    mark_run: NDArray[np.int64]
    mark_at: NDArray[np.int64]
    """Bytes from the start of the mark's run."""


@dataclass(frozen=True)
class Tokens:
    """The ids of some runs, and where each mark falls among them."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    before: NDArray[np.int64]
    """For each mark, how many tokens of its run end at or before it."""
    inside: Bools
    """For each mark, whether it lies inside the next token."""


def not_ascii(texts: list[str]) -> NDArray[np.int64]:
    return np.flatnonzero(~np.frombuffer(bytes(map(str.isascii, texts)), bool))


def byte_sizes(texts: list[str]) -> NDArray[np.int64]:
    return _in_bytes(lengths_of(texts), texts, not_ascii(texts))


def _in_bytes(sizes: NDArray[np.int64], texts: list[str], wide: Ints) -> NDArray[np.int64]:
    """Turn lengths in characters into bytes. Only the texts `wide` can differ."""
    try:
        sizes[wide] = [len(texts[n].encode()) for n in wide.tolist()]
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 20, 0) : error.end + 20]
        raise DataError(
            f"The text {around!a} holds half of a surrogate pair: it is not valid Unicode.\n"
            "Remove or replace it."
        ) from None
    return sizes


def join_pieces(pieces: Pieces, split_at: SplitAt, prefix: Prefix, bos_id: int | None) -> Runs:
    """Join the pieces that are encoded together. Added tokens are still spelt out in the runs."""
    sizes = lengths_of(pieces.text)
    sizes[pieces.token >= 0] = len(STAND_IN)
    piece = np.flatnonzero(sizes)
    token = pieces.token[piece]
    marks = np.searchsorted(piece, pieces.offsets)
    first = np.zeros(len(piece) + 1, bool)
    first[marks] = True
    first = first[:-1]

    given = token >= 0
    generated = (pieces.flags[piece] & GENERATED) != 0
    continues = generated & ~_previous(generated) & (split_at == "generation")
    opens = first | given | _previous(given) | continues | (split_at == "pieces")
    starts_text = first | _previous(first & given & (token == bos_id)) | (split_at == "pieces")
    prefixed = (starts_text | (~continues & (prefix == "always"))) & ~given & (prefix != "never")

    heads = np.flatnonzero(opens)
    bounds = np.append(heads, len(piece))
    text = _run_texts(pieces.text, piece[heads], piece[bounds[1:] - 1] + 1, given[heads])
    wide = not_ascii(text)
    edges = offsets_of(
        _in_bytes(sizes, pieces.text, piece[ranges(heads[wide], np.diff(bounds)[wide])])[piece]
    )
    run_edges = edges[bounds]
    mark_run = np.cumsum(opens) - 1
    return Runs(
        text=text,
        token=token[heads],
        size=np.diff(run_edges),
        prefixed=prefixed[heads],
        offsets=np.searchsorted(heads, marks),
        piece=piece,
        mark_run=mark_run,
        mark_at=edges[:-1] - run_edges[mark_run],
    )


def _run_texts(texts: list[str], starts: Ints, stops: Ints, given: Bools) -> list[str]:
    join = "".join
    sizes = np.where(given, 0, stops - starts)
    return [
        texts[at] if size == 1 else join(texts[at : at + size]) if size else STAND_IN
        for at, size in zip(starts.data, sizes.data, strict=True)
    ]


def _previous(flags: Bools) -> Bools:
    shifted = np.zeros_like(flags)
    shifted[1:] = flags[:-1]
    return shifted


def cut_runs(
    runs: Runs, pieces: Pieces, matcher: Matcher, prefix: Prefix, long_cuts: Callable[[str], list[int]]
) -> tuple[Runs, Bools]:
    """Cut runs at added tokens, and long ones into parts. Also says which of `runs` quote a guarded token."""
    text: list[str] = []
    token: list[int] = []
    prefixed: list[bool] = []
    spelt: dict[int, int] = {}
    mark_run: list[int] = []
    mark_at: list[int] = []
    firsts: list[int] = []
    quoted = np.zeros(len(runs.text), bool)
    chars = lengths_of(pieces.text)[runs.piece].tolist()
    is_data = (pieces.flags[runs.piece] & DATA).tolist()
    mark_edges = pairwise(np.searchsorted(runs.mark_run, np.arange(len(runs.text) + 1)).tolist())
    rows = zip(runs.text, runs.token.tolist(), runs.prefixed.tolist(), mark_edges, strict=True)

    for run, (whole, given, has_prefix, (first_mark, last_mark)) in enumerate(rows):
        base = len(text)
        firsts.append(base)
        starts, at = [], 0
        data: list[int] = []
        for mark in range(first_mark, last_mark):
            starts.append(at)
            if is_data[mark]:
                data += (at, at + chars[mark])
            at += chars[mark]
        if given >= 0:
            parts = [(0, len(whole), given)]
        else:
            split = matcher.split(whole, data)
            parts = split.parts if len(whole) <= LONG else _cut_long(whole, split.parts, long_cuts)
            if split.quoted:
                quoted[run] = True
        for start, end, id in parts:
            if id >= 0:
                spelt[len(text)] = len(whole[start:end].encode())
            text.append(STAND_IN if id >= 0 else whole[start:end])
            token.append(id)
            prefixed.append(has_prefix and id < 0)
            has_prefix = id >= 0 and prefix == "always"
        part = 0
        for at in starts:
            while parts[part][1] <= at and part + 1 < len(parts):
                part += 1
            mark_run.append(base + part)
            mark_at.append(len(whole[parts[part][0] : at].encode()))

    size = byte_sizes(text)
    size[list(spelt)] = list(spelt.values())
    offsets = np.array([*firsts, len(text)], np.int64)[runs.offsets]
    marks = (np.array(mark_run, np.int64), np.array(mark_at, np.int64))
    return Runs(
        text, np.array(token, np.int32), size, np.array(prefixed, bool), offsets, runs.piece, *marks
    ), quoted


def _cut_long(text: str, parts: list[Part], long_cuts: Callable[[str], list[int]]) -> list[Part]:
    shorter = []
    for start, end, id in parts:
        cuts = long_cuts(text[start:end]) if end - start > LONG else []
        shorter += [(start + a, start + b, id) for a, b in pairwise([0, *cuts, end - start])]
    return shorter


def count_tokens(runs: Runs, tokens: Tokens, flags: NDArray[np.uint8]) -> tuple[NDArray[np.int64], Ints]:
    """The tokens of each piece, and the runs in which a token straddles prompt and answer.

    A token that lies in several pieces goes to a generated one, then to data, then to the first.
    """
    cut = tokens.offsets[runs.mark_run] + tokens.before
    inside = np.flatnonzero(tokens.inside)
    own = flags[runs.piece]
    straddles = inside[((own[inside] ^ own[inside - 1]) & GENERATED) != 0]
    if len(inside):
        # The marks inside one token are a group. Each brings its own piece; the first, the one before too.
        opens = np.append(True, np.diff(cut[inside]) != 0)
        heads = np.flatnonzero(opens)
        rank = ((own & GENERATED) != 0) * 2 + ((own & DATA) != 0)
        score = rank * len(own) + np.arange(len(own))[::-1]
        best = np.maximum(np.maximum.reduceat(score[inside], heads), score[inside[heads] - 1])
        owner = len(own) - 1 - best % len(own)
        cut[inside] += inside > owner[np.cumsum(opens) - 1]
    counts = np.zeros(len(flags), np.int64)
    counts[runs.piece] = np.diff(cut, append=len(tokens.ids))
    return counts, runs.mark_run[straddles]


def take_sequences(pieces: Pieces, sequences: Ints) -> tuple[Pieces, NDArray[np.int64]]:
    """Some of the sequences, and the numbers that their pieces had."""
    starts = pieces.offsets[sequences]
    lengths = pieces.offsets[sequences + 1] - starts
    at = ranges(starts, lengths)
    text = list(map(pieces.text.__getitem__, at.tolist()))
    return Pieces(
        text, pieces.token[at], pieces.role[at], pieces.turn[at], pieces.flags[at], offsets_of(lengths)
    ), at


def splice(
    ids: NDArray[np.uint32], offsets: Ints, rows: Ints, new_ids: NDArray[np.uint32], new_offsets: Ints
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """Replace some rows, given in rising order, of a ragged array.

    >>> ids, offsets = splice(np.arange(4), np.array([0, 1, 3, 4]), np.r_[1], np.r_[9], np.arange(2))
    >>> ids.tolist(), offsets.tolist()
    ([0, 9, 3], [0, 1, 2, 3])
    """
    parts: list[NDArray[np.uint32]] = []
    done = 0
    places = zip(
        offsets[rows].tolist(), offsets[rows + 1].tolist(), pairwise(new_offsets.tolist()), strict=True
    )
    for start, end, (new_start, new_end) in places:
        parts += (ids[done:start], new_ids[new_start:new_end])
        done = end
    lengths = np.diff(offsets)
    lengths[rows] = np.diff(new_offsets)
    return np.concatenate([*parts, ids[done:]]), offsets_of(lengths)
