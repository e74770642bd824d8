"""Many short texts, held so that each Python string is touched as seldom as possible.

A chunk's strings do not fit in the processor's cache, so any pass over them is slow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, overload

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, offsets_of

Objects = NDArray[np.object_]


def lengths_of(items: Sequence[Sequence[object]]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def as_objects(items: Sequence[object]) -> Objects:
    """An array of the items themselves. `np.array` would look inside each."""
    return np.fromiter(items, object, len(items))


class _SlicedTexts(Sequence[str]):
    """Texts that are listed only when a slice of them is asked for."""

    def _between(self, start: int, stop: int) -> list[str]:
        raise NotImplementedError

    @overload
    def __getitem__(self, at: int) -> str: ...
    @overload
    def __getitem__(self, at: slice) -> list[str]: ...
    def __getitem__(self, at: int | slice) -> str | list[str]:
        chosen = range(len(self))[at]
        if isinstance(chosen, int):
            return self._between(chosen, chosen + 1)[0]
        if chosen.step != 1:
            return [self[each] for each in chosen]
        return self._between(chosen.start, chosen.start + len(chosen))

    def __iter__(self) -> Iterator[str]:
        return iter(self[:])


@dataclass(frozen=True, eq=False)
class PooledTexts(_SlicedTexts):
    """Texts as places in a pool, which holds a template's words once for all records.

    >>> list(PooledTexts(as_objects(["Q: ", "a", "b"]), picks=np.array([0, 1, 0, 2])))
    ['Q: ', 'a', 'Q: ', 'b']
    """

    pool: Objects
    picks: Ints

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        return texts if isinstance(texts, cls) else cls(as_objects(texts), np.arange(len(texts)))

    @classmethod
    def concatenated(cls, parts: Sequence[Self]) -> Self:
        firsts = offsets_of(lengths_of([part.pool for part in parts]))  # type: ignore[misc]
        picks = [part.picks + first for part, first in zip(parts, firsts, strict=False)]
        return cls(np.concatenate([part.pool for part in parts]), np.concatenate(picks))

    def take(self, places: Ints) -> Self:
        return type(self)(self.pool, self.picks[places])

    def __len__(self) -> int:
        return len(self.picks)

    def _between(self, start: int, stop: int) -> list[str]:
        texts: list[str] = self.pool.take(self.picks[start:stop]).tolist()
        return texts


@dataclass(frozen=True, eq=False)
class JoinedTexts(_SlicedTexts):
    """Runs of texts, joined when they are asked for, so that a reader finds them still in the cache.

    >>> JoinedTexts(PooledTexts.of(["a", "b", "c", "d"]), offsets=np.array([0, 1, 3, 4]))[1:]
    ['bc', 'd']
    """

    parts: PooledTexts
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _between(self, start: int, stop: int) -> list[str]:
        offsets, join = self.offsets[start : stop + 1], "".join
        parts = self.parts[offsets[0] : offsets[-1]]
        return [
            parts[first] if end - first == 1 else join(parts[first:end])
            for first, end in pairwise((offsets - offsets[0]).tolist())
        ]
