"""Exact duplicates: examples with the same ids, generated tokens, label and reference.

Kept columns do not count: an id would make every example unlike the others.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokentint.arrays import Ints, offsets_of
from tokentint.spans import GENERATED, Sequences
from tokentint.store.shards import Shards

_BLOCK_TOKENS = 2**22
_DIGEST = np.dtype("V16")


def blocks(shards: Shards, rows: Ints) -> Iterator[Sequences]:
    """The examples, a few MB at a time."""
    block = offsets_of(shards.lengths[rows].sum(axis=1))[:-1] // _BLOCK_TOKENS
    for part in np.split(rows, np.flatnonzero(np.diff(block)) + 1):
        yield shards.take(part)
        shards.release()


def digests(shards: Shards, rows: Ints, *, tokens_only: bool = False) -> NDArray[np.void]:
    """128 bits for each example. With `tokens_only`, its label and reference are left out."""
    views, names = len(shards.layout.views), (*shards.layout.label_names, None)
    found = bytearray()
    for batch in blocks(shards, rows):
        generated = np.repeat((batch.spans["flags"] & GENERATED) != 0, batch.spans["length"])
        tokens = batch.ids.astype(np.uint32) | (generated.astype(np.uint32) << 31)
        at = batch.token_offsets.tolist()
        labels = [-1] * len(batch.record) if batch.label is None else batch.label.tolist()
        for example, label in enumerate(labels):
            bounds = at[example * views : (example + 1) * views + 1]
            lengths = [end - bounds[0] for end in bounds]
            reference = batch.extra[example].get("reference") if batch.extra else None
            beside = lengths if tokens_only else (lengths, names[label], reference)
            seed = xxhash.xxh3_64_intdigest(msgspec.json.encode(beside))
            found += xxhash.xxh3_128_digest(tokens[bounds[0] : bounds[-1]].data, seed)
    return np.frombuffer(found, _DIGEST)


def repeats(shards: Shards) -> NDArray[np.int64]:
    """The examples that equal an earlier one."""
    rows = np.arange(len(shards))
    _, firsts = np.unique(digests(shards, rows), return_index=True)
    return np.delete(rows, firsts)
