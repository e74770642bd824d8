"""What a reference gives: ids, and the bytes of text that each stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, offsets_of
from tokentint.core.texts import lengths_of


@dataclass(frozen=True)
class TokenSpans:
    """The tokens of some texts. Positions count UTF-8 bytes in all the texts joined."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    """Text t has tokens `offsets[t]` up to `offsets[t + 1]`."""
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    dropped: Bools
    """For each text, whether it has characters that no token stands for."""


def from_char_spans(
    texts: list[str], ids: list[list[int]], spans: list[list[tuple[int, int]]], dropped: list[bool]
) -> TokenSpans:
    """Convert each text's spans, which count its characters.

    >>> spans = from_char_spans(["é", "ab"], [[7], [8, 9]], [[(0, 1)], [(0, 1), (1, 2)]], [False] * 2)
    >>> spans.starts.tolist(), spans.ends.tolist()
    ([0, 2, 3], [2, 3, 4])
    """
    counts = lengths_of(ids)
    offsets = offsets_of(counts)
    total = int(offsets[-1])
    pairs = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64, 2 * total).reshape(-1, 2)
    # A prefix space, or the first bytes of a character, may be given no width. They go with what follows.
    chars = lengths_of(texts)
    starts = np.minimum(pairs[:, 0], np.repeat(chars - 1, counts))
    ends = np.maximum(pairs[:, 1], starts + 1)
    shift = np.repeat(offsets_of(chars)[:-1], counts)
    data = np.frombuffer("".join(texts).encode() + b" ", np.uint8)
    # Every byte but a continuation byte (10xxxxxx) starts a character. The space gives the end a place.
    byte_of = np.flatnonzero(data & 0xC0 != 0x80)
    flat = np.fromiter(chain.from_iterable(ids), np.uint32, total)
    return TokenSpans(flat, offsets, byte_of[starts + shift], byte_of[ends + shift], np.array(dropped, bool))


def spans_over(lengths: Ints, kept: Bools) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Starts and ends of tokens that cover exactly the kept bytes.

    >>> starts, ends = spans_over(np.array([1, 2]), np.array([False, True, True, False, True]))
    >>> starts.tolist(), ends.tolist()
    ([1, 2], [2, 5])
    """
    places, edges = np.flatnonzero(kept), offsets_of(lengths)
    return places[edges[:-1]], places[edges[1:] - 1] + 1


def drop_finder(encode: Callable[[str], list[int]]) -> Callable[[str], bool]:
    """A test of whether a text has a character, other than white space, for which `encode` gives no token."""
    is_dropped = cache(lambda char: not char.isspace() and not encode(char))
    return lambda text: any(map(is_dropped, set(text)))
