"""How many tokens at the start of two sequences can be held once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokentint.config.batching import TrainOn
from tokentint.core.arrays import Ints, offsets_of
from tokentint.core.columns import declared
from tokentint.core.spans import Layout, Sequences
from tokentint.core.trained import trained_per_span

_TOKENS_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class Contexts:
    """The starts of some sequences, as far as they may be shared.

    Here the first target of each sequence is its last token, so the token before that is not context:

    >>> ids = np.array([1, 2, 3, 4, 5] + [1, 2, 3, 4, 6] + [1, 7, 3, 4, 5])
    >>> contexts = Contexts.before([ids], offsets=np.array([0, 5, 10, 15]), targets=np.array([4, 9, 14]))
    >>> contexts.in_common(np.array([0, 0]), np.array([1, 2])).tolist()
    [3, 1]
    """

    columns: Sequence[NDArray[Any]]
    """The ids, and then what else a batch says of each token. Shared tokens agree in all of them."""
    starts: Ints
    lengths: Ints

    @classmethod
    def before(cls, columns: Sequence[NDArray[Any]], offsets: Ints, targets: Ints) -> Self:
        """`targets` are places in the columns, in rising order. Each sequence's first must be among them."""
        starts, ends = offsets[:-1], offsets[1:]
        first_targets = np.append(targets, offsets[-1])[np.searchsorted(targets, starts)]
        return cls(columns, starts, np.maximum(np.minimum(first_targets, ends) - starts - 1, 0))

    @classmethod
    def of(cls, taken: Sequences, layout: Layout, train_on: TrainOn) -> Self:
        trained = trained_per_span(taken, layout.roles, train_on)
        targets = (offsets_of(taken.spans["length"])[1:] - trained)[trained > 0]
        columns = [taken.ids, taken.colors]
        for name, values in taken.columns.items():
            column = declared(name)
            if column.level != "example" and column.carried == "everywhere" and not column.like_labels:
                columns.append(taken.per_token(values) if column.level == "span" else values)
        return cls.before(columns, taken.token_offsets, targets)

    def in_common(self, first: Ints, second: Ints) -> NDArray[np.int64]:
        """For each n, the tokens that contexts `first[n]` and `second[n]` both start with."""
        common = np.minimum(self.lengths[first], self.lengths[second]).astype(np.int64)
        for values in self.columns:
            common = _equal_lengths(values, self.starts[first], self.starts[second], common)
        return common

    def of_examples(self, views: int) -> "Contexts":
        """For each example, the context that all its views have."""
        if views == 1:
            return self
        first = np.arange(0, len(self.starts), views)
        lengths = np.min([self.in_common(first, first + view) for view in range(1, views)], axis=0)
        return Contexts(self.columns, self.starts[first], lengths)


def in_blocks(lengths: Ints) -> list[slice]:
    """Runs of sequences with these lengths, each few enough to read at once."""
    block = np.cumsum(lengths, dtype=np.int64) // _TOKENS_AT_A_TIME
    starts = np.flatnonzero(np.diff(block, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(lengths)])]


def _equal_lengths(values: NDArray[Any], first: Ints, second: Ints, limits: Ints) -> NDArray[np.int64]:
    """How far the values from two places agree, up to a limit.

    Stretches of doubling length are compared, so an early difference costs little.

    >>> values = np.array([1, 2, 3, 1, 2, 4])
    >>> _equal_lengths(values, np.array([0, 0]), np.array([3, 3]), np.array([3, 1])).tolist()
    [2, 1]
    """
    lengths, agreeing = limits.astype(np.int64), np.flatnonzero(limits)
    padded = np.concatenate([values, np.zeros(int(limits.max(initial=0)) + 32, values.dtype)])
    compared, stretch = 0, 32
    while len(agreeing):
        stretches = sliding_window_view(padded, stretch)
        differs = stretches[first[agreeing] + compared] != stretches[second[agreeing] + compared]
        has_difference = differs.any(axis=1)
        lengths[agreeing[has_difference]] = compared + differs[has_difference].argmax(axis=1)
        compared += stretch
        stretch = compared
        agreeing = agreeing[~has_difference & (limits[agreeing] > compared)]
    return np.minimum(lengths, limits, dtype=np.int64)
