"""What fastokens is checked on: fixed awkward texts at the start, and a sample of every chunk."""

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints
from tokentint.core.pieces import Pieces
from tokentint.core.spans import DATA, GENERATED
from tokentint.tokenize.backends.spec import Spec

_TEXTS = (
    "Hello, world! It's 12345.678 o'clock; WE'RE sure they'LL've gone.",
    "  two  spaces   three\t\ttabs \n\n\n lines\r\n\r\nend  ",
    "steps:\n\n1. one  2. two\n    10) x=1e-9; y_2 = 0x1F ½ ² ٣٤٥ Ⅷ",
    "naïve café Ångström e\u0301 ﬁ ǅ İı ſ'ſ ß",
    "中文，没有空格。日本語のテキスト、한국어 ไทย हिन्दी العربية",
    "👩‍👩‍👧 🇫🇷 ✈️ \U0010fffd \ufffd \ufeff\u200b\u00ad",
    "a\u00a0b\u2003c\u3000d\u2028e\x85f\x1cg\u180eh \x0b\x0c",
    "def f(x):\n\treturn {'a': [x**2]}  # ...---===>>> http://a.b/c?d=e&f",
    " " * 70 + "x" + "-" * 70 + "\n" * 9 + "a" * 70,
    "▁marked ▁▁twice",
)

SAMPLE_BYTES = 2000
"""About how much of a chunk is encoded twice. The reference is up to a hundred times slower."""


def probe_pieces(spec: Spec) -> Pieces:
    """Each text as a prompt and as an answer, and a few added tokens in templates and in data."""
    rows = [[(text, DATA), (text, DATA | GENERATED)] for text in _TEXTS]
    for token in dict.fromkeys((*spec.added[:2], *spec.added[-2:])):
        rows.append([(f"a {token.content} b{token.content}\n", 0), ("c", DATA | GENERATED)])
        rows.append([("a", 0), (f" {token.content} b", DATA)])
    text = [text for row in rows for text, _ in row]
    flags = np.array([flags for row in rows for _, flags in row], np.uint8)
    zeros = np.zeros(len(text), np.uint8)
    offsets = np.arange(0, len(text) + 1, 2)
    return Pieces(text, np.full(len(text), -1, np.int32), zeros, zeros.astype(np.uint32), flags, offsets)


def sample(sizes: Ints, tokens: Ints) -> NDArray[np.int64]:
    """Which sequences to check, from their bytes and their tokens alone, so that every run picks the same.

    One is drawn at random, and one has the most tokens to the byte, which means unusual text. A long
    sequence is taken only now and then, which keeps the average cost down.
    """
    if not sizes.any():
        return np.zeros(0, np.int64)
    # A hash of the chunk stands in for a random number. `chance` is from 1 to 1009.
    draw = int(sizes.sum()) * 2654435761 + int(tokens.sum()) * 40503
    picks = {draw % len(sizes), int(np.argmax(tokens / (sizes + 50)))}
    chance = (draw >> 8) % 1009 + 1
    return np.array(sorted(n for n in picks if int(sizes[n]) * chance <= SAMPLE_BYTES * 1009), np.int64)
