"""The text of many spans at once, with no Python loop over their tokens."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, offsets_of, ranges
from tokentint.core.spans import Sequences

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer

Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class Vocabulary:
    """Each token's bytes, and after the last token a newline."""

    data: bytes
    offsets: NDArray[np.int64]

    def decode(self, batch: Sequences, spans: Ints, line_ends: Ints) -> tuple[bytes, Offsets, Offsets]:
        """The text of some spans, with a newline after each of `spans[line_ends]`.

        Also where each span starts in it, and where each token does.
        """
        import pyarrow as pa

        lengths = batch.spans["length"][spans].astype(np.int64)
        lengths[line_ends] += 1
        firsts = offsets_of(lengths)
        ids = batch.ids.take(ranges(offsets_of(batch.spans["length"])[spans], lengths), mode="clip")
        ids = ids.astype(np.uint32, copy=False)
        ids[firsts[line_ends + 1] - 1] = len(self.offsets) - 2
        if not len(ids):
            return b"", firsts, firsts
        # From buffers, since `pa.array` would import pandas.
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        tokens = pa.Array.from_buffers(pa.large_binary(), len(self.offsets) - 1, buffers)
        indices = pa.Array.from_buffers(pa.uint32(), len(ids), [None, pa.py_buffer(ids)])
        _, ends, data = tokens.take(indices).buffers()
        offsets = np.frombuffer(ends, np.int64, len(ids) + 1)
        return data[: offsets[-1]].to_pybytes(), offsets[firsts], offsets


@functools.lru_cache(maxsize=2)
def vocabulary_of(tokenizer: "Tokenizer") -> Vocabulary:
    tokens = [*map(tokenizer.token_bytes, range(tokenizer.vocab_size)), b"\n"]
    return Vocabulary(b"".join(tokens), offsets_of(np.fromiter(map(len, tokens), np.int64)))
