r"""Words and word n-grams as 64-bit hashes, in flat arrays.

A word is a match of `\w+` in the text in lower case. In scripts without spaces, each such character is one.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, offsets_of, ranges

Hashes = NDArray[np.uint64]

WITHOUT_SPACES = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"  # the Tai scripts
    "\u1b00-\u1b7f\ua980-\ua9df"  # Balinese and Javanese
    "\u3005-\u3007\u3021-\u303c\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f\U0001aff0-\U0001b16f"  # kana
    "\u3100-\u312f\u31a0-\u31bf"  # Bopomofo
    "\ua000-\ua4cf"  # Yi
)
"""The scripts in which a character is a word, as ranges for a regular expression."""

# What a character outside ASCII is to a word.
_UNKNOWN, _BETWEEN_WORDS, _IN_WORD, _WHOLE_WORD, _UPPER_CASE = range(5)
_KINDS = np.zeros(0x110000, np.uint8)
"""By code point, filled in as characters are met."""

_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_OTHER_ODD = np.uint64(0xBF58476D1CE4E5B9)


@dataclass(frozen=True)
class HashedWords:
    """The hashed words, or n-grams, of some texts. Text t has `hashes[offsets[t] : offsets[t + 1]]`."""

    hashes: Hashes
    offsets: NDArray[np.int64]

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def take(self, texts: Ints) -> "HashedWords":
        """Those of some of the texts."""
        counts = self.counts[texts]
        return HashedWords(self.hashes[ranges(self.offsets[texts], counts)], offsets_of(counts))

    def joined(self, first_texts: Ints) -> "HashedWords":
        """The same words in fewer texts: new text n is the old ones from `first_texts[n]` up to the next."""
        return HashedWords(self.hashes, self.offsets[first_texts])

    def ngrams(self, size: int, *, or_whole: bool = False) -> "HashedWords":
        """Each run of `size` words within a text, in order.

        A shorter text has none. With `or_whole` it has one, of all its words, unless it has no word.

        >>> words = words_of(["a b c a b", "a b", "a", "?"])
        >>> pairs = words.ngrams(2)
        >>> pairs.counts.tolist(), words.ngrams(2, or_whole=True).counts.tolist()
        ([4, 1, 0, 0], [4, 1, 1, 0])
        >>> (pairs.hashes == pairs.hashes[0]).tolist()
        [True, False, False, True, True]
        """
        starts, counts = self.offsets[:-1], self.counts
        from_each_word = self.hashes.copy()
        for step in range(1, size):
            from_each_word *= _ODD
            from_each_word[:-step] += self.hashes[step:]
        kept = np.maximum(counts - size + 1, 0)
        if or_whole:
            short = np.flatnonzero((counts > 0) & (counts < size))
            whole = self.hashes[starts[short]]
            for step in range(1, size):
                word = self.hashes.take(starts[short] + step, mode="clip")
                whole = whole * _ODD + np.where(step < counts[short], word, 0)
            from_each_word[starts[short]], kept[short] = whole, 1
        is_kept = np.ones(len(self.hashes), bool)
        is_kept[ranges(starts + kept, counts - kept)] = False
        return HashedWords(_mixed(from_each_word[is_kept]), offsets_of(kept))


def words_of(texts: Iterable[str]) -> HashedWords:
    """The words of each text.

    >>> words = words_of(["It's IT_2, it.", "猫と猫"])
    >>> words.counts.tolist(), (words.hashes == words.hashes[0]).tolist()[:4]
    ([4, 3], [True, False, False, True])
    """
    return words_in(*_one_after_another([text.encode(errors="replace") for text in texts]))


def words_in(utf8: bytes, offsets: Ints) -> HashedWords:
    """The words of texts in valid UTF-8. Text t starts at `offsets[t]`, and ends in a byte of white space."""
    places, sizes, kinds = _outside_ascii(utf8)
    if len(upper_case := places[kinds == _UPPER_CASE]):
        # In lower case a character can have another size, be two, or depend on its neighbours.
        texts = [utf8[start : end - 1] for start, end in pairwise(offsets.tolist())]
        for text in np.flatnonzero(np.diff(np.searchsorted(upper_case, offsets))).tolist():
            texts[text] = texts[text].decode().lower().encode()
        utf8, offsets = _one_after_another(texts)
        places, sizes, kinds = _outside_ascii(utf8)

    # A look-up table for the bytes takes several times as long as this arithmetic, which wraps around at 0.
    data = np.frombuffer(b" " + utf8 + bytes(8), np.uint8)
    data = data | (data - ord("A") < 26).view(np.uint8) * np.uint8(ord("a") - ord("A"))
    in_run = (data - ord("a") < 26) | (data - ord("0") < 10) | (data == ord("_")) | (data > 127)
    letters = data[1:]  # So `in_run[n]` is about the byte before `letters[n]`.
    is_apart = kinds != _IN_WORD
    _clear(in_run[1:], places[is_apart], sizes[is_apart])
    edges = np.flatnonzero(in_run[1:] != in_run[:-1])
    starts, lengths = edges[::2].copy(), edges[1::2] - edges[::2]
    if (is_word := kinds == _WHOLE_WORD).any():
        starts, lengths = np.append(starts, places[is_word]), np.append(lengths, sizes[is_word])
        order = np.argsort(starts, kind="stable")  # It merges two sorted runs in one pass.
        starts, lengths = starts[order], lengths[order]
    return HashedWords(_hashes(letters, starts, lengths), np.searchsorted(starts, offsets))


def _one_after_another(texts: list[bytes]) -> tuple[bytes, NDArray[np.int64]]:
    return b"\n".join([*texts, b""]), offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)


def _outside_ascii(utf8: bytes) -> tuple[Ints, Ints, Ints]:
    """For each character outside ASCII: its first byte's place, its size in bytes, and its kind."""
    data = np.frombuffer(utf8, np.uint8)
    places = np.flatnonzero(data >= 0xC0)
    first = data[places]
    sizes = np.uint8(2) + (first >= 0xE0) + (first >= 0xF0)
    # The code point as if the character had four bytes, less the bits of those that it lacks.
    points = (first & (np.uint8(0x7F) >> sizes)).astype(np.uint32)
    for step in (1, 2, 3):
        points <<= 6
        points |= data[step:].take(places, mode="clip") & 0x3F if len(data) > step else 0
    points >>= 6 * (4 - sizes)
    kinds = _KINDS.take(points)
    if len(new_points := np.unique(points[kinds == _UNKNOWN])):
        _KINDS[new_points] = [_kind_of(chr(point)) for point in new_points.tolist()]
        kinds = _KINDS.take(points)
    return places, sizes, kinds


def _kind_of(character: str) -> int:
    if character.lower() != character:
        return _UPPER_CASE
    if not character.isalnum():  # That is `\w`, outside ASCII.
        return _BETWEEN_WORDS
    return _WHOLE_WORD if re.match(f"[{WITHOUT_SPACES}]", character) else _IN_WORD


def _clear(flags: Bools, places: Ints, sizes: Ints) -> None:
    """Clear the flag of each byte of some characters, which have two to four."""
    flags[places] = flags[1:][places] = False
    flags[2:][places[sizes > 2]] = flags[3:][places[sizes > 3]] = False


def _hashes(letters: NDArray[np.uint8], starts: Ints, lengths: Ints) -> Hashes:
    """Reads each word as numbers of eight bytes, and adds up a hash of each number with its place."""
    number_at = np.ndarray(len(letters) - 7, "<u8", letters, strides=(1,))
    hashes = _mixed(number_at[starts] & _FIRST_BYTES.take(lengths, mode="clip"))
    if len(long := np.flatnonzero(lengths > 8)):
        counts = (lengths[long] - 1) >> 3
        steps = 8 * ranges(np.ones_like(counts), counts)
        numbers = number_at[starts[long].repeat(counts) + steps]
        numbers &= _FIRST_BYTES.take(lengths[long].repeat(counts) - steps, mode="clip")
        numbers += steps.view(np.uint64) * _OTHER_ODD
        hashes[long] += np.add.reduceat(_mixed(numbers), offsets_of(counts)[:-1])
    return hashes


def _mixed(numbers: Hashes) -> Hashes:
    """Scrambles the numbers in place. Different ones stay different."""
    numbers *= _ODD
    numbers ^= numbers >> np.uint64(32)
    numbers *= _OTHER_ODD
    numbers ^= numbers >> np.uint64(29)
    return numbers
