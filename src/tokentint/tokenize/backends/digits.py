"""A way round fastokens' slow path for a `Digits` step before GPT-2's pattern (SmolLM2, StarCoder2).

Where no token holds a digit and anything else, the step changes just one thing: it keeps white space
before a digit whole, where the pattern alone would part its last_cut character. So the step is left out,
and the few texts with such a place are cut there.
"""

import re
import unicodedata
from typing import Any

import numpy as np

from tokentint.core.arrays import offsets_of
from tokentint.core.texts import lengths_of

_PLACE = re.compile(r"\s\s[0-9]")
_DIGIT = re.compile("[0-9]")


def digits_stand_alone(pieces: list[str]) -> bool:
    return all(len(piece) == 1 for piece in filter(_DIGIT.search, pieces))


def has_other_numerals(text: str) -> bool:
    """Numerals outside ASCII take several bytes, which may merge with their neighbours'."""
    numerals = filter(str.isnumeric, set(text))
    return any(not char.isascii() and unicodedata.category(char)[0] == "N" for char in numerals)


class CutBeforeDigits:
    """Wraps a fastokens tokenizer that lacks the step.

    It encodes "a  1" as "a  " and "1", and gives their ids as those of one text.
    """

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def encode_batch_flat(self, texts: list[str], *options: bool) -> tuple[bytes, bytes]:
        # One byte for each character, so that places carry over. "?" may be white space outside ASCII.
        chars = np.frombuffer(b"".join([text.encode("ascii", "replace") for text in texts]), np.uint8)
        # Narrow down with arrays to the digits that may follow two spaces. `_PLACE` then decides.
        places = np.flatnonzero(chars[2:] - ord("0") < 10) + 2
        for back in (1, 2):
            places = places[(chars[places - back] <= ord(" ")) | (chars[places - back] == ord("?"))]
        starts = offsets_of(lengths_of(texts))
        rows = np.searchsorted(starts, places, "right") - 1
        parts: list[str] = []
        counts = np.ones(len(texts), np.int64)
        texts_done, last_cut = 0, 0
        for row, at in zip(rows.tolist(), (places - starts[rows]).tolist(), strict=True):
            if at < 2 or not _PLACE.match(texts[row], at - 2):
                continue
            if row >= texts_done:
                parts += texts[texts_done : row + 1]
                texts_done, last_cut = row + 1, 0
            parts[-1:] = texts[row][last_cut:at], texts[row][at:]
            counts[row] += 1
            last_cut = at
        ids, offsets = self._inner.encode_batch_flat(parts + texts[texts_done:], *options)
        return ids, np.frombuffer(offsets, np.uint64)[offsets_of(counts)].tobytes()
