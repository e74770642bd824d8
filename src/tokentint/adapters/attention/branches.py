"""Which keys each token of a packed batch attends to. Places count along the rows, put end to end."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokentint.core.arrays import Bools, Ints
from tokentint.errors import SettingError


@dataclass(frozen=True)
class Branches:
    """Stretches of tokens, each of which attends to all of its ancestors, and causally to itself.

    An example in a plain packed row is a branch without ancestors. This row holds the examples ABCD, ABEF
    and GH as ABCD EF GH. So the branch EF has the ancestors A and B:

    >>> branches = Branches.of_forest(np.array([[6, 6, 4, 4, 6, 6, 8, 8]]))
    >>> branches.lengths.tolist(), [places.tolist() for places in branches.ancestors]
    ([4, 2, 2], [[], [0, 1], []])
    >>> branches.key_places().tolist()
    [0, 1, 2, 3, 0, 1, 4, 5, 6, 7]
    """

    starts: Ints
    lengths: Ints
    ancestors: list[Ints]
    """Their places, from the root down."""

    @classmethod
    def of_positions(cls, position_ids: Ints) -> Self:
        """As in transformers, an example starts wherever a position does not follow the one before it."""
        steps = np.diff(position_ids, axis=1)
        if not position_ids[:, 0].any() and position_ids[:, 1:][steps <= 0].any():
            raise SettingError(
                "These position_ids go back to the middle of an example, as with shared prefixes, but "
                "visible_until is missing.\nGive the model that key of the batch too."
            )
        starts, lengths = _split(steps != 1)
        return cls(starts, lengths, [np.zeros(0, np.int64)] * len(starts))

    @classmethod
    def of_forest(cls, visible_until: Ints) -> Self:
        """Token j of a row attends to token i when `i <= j < visible_until[i]`."""
        rows, width = visible_until.shape
        following = np.arange(1, width + 1)
        ends_branch = (visible_until == following)[:, :-1]
        outlasts_parent = ~ends_branch & (np.diff(visible_until, axis=1) > 0)
        if (visible_until < following).any() or (visible_until > width).any() or outlasts_parent.any():
            raise _no_forest()
        until = (visible_until + np.arange(rows)[:, None] * width).ravel()
        starts, lengths = _split(ends_branch)
        ancestors, path = [], np.zeros(0, np.int64)
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            # In depth-first order, a branch hangs from the path to the end of the branch before it.
            path = path[until[path] > start]
            if len(path) and until[start] > until[path[-1]]:
                raise _no_forest()
            ancestors.append(path)
            path = np.concatenate([path, np.arange(start, start + length)])
        return cls(starts, lengths, ancestors)

    @property
    def share_prefixes(self) -> bool:
        return any(map(len, self.ancestors))

    @property
    def key_lengths(self) -> Ints:
        depths: Ints = np.array([len(places) for places in self.ancestors])
        return self.lengths + depths

    def key_places(self) -> Ints:
        """For one branch after the other, its ancestors and then itself."""
        itself = map(np.arange, self.starts, self.starts + self.lengths)
        parts: list[Ints] = [places for pair in zip(self.ancestors, itself, strict=True) for places in pair]
        return np.concatenate(parts)

    def within(self, window: int | None) -> Self:
        """Without the ancestors that no token sees, if each sees `window` tokens, itself included."""
        if window is None:
            return self
        nearest = [places[max(len(places) - window + 1, 0) :] for places in self.ancestors]
        return type(self)(self.starts, self.lengths, nearest)

    def groups(self, keys: int) -> Iterator[Self]:
        """Consecutive branches that together attend to about this many keys."""
        group_numbers = (np.cumsum(self.key_lengths) - 1) // keys
        edges = [0, *(np.flatnonzero(np.diff(group_numbers)) + 1).tolist(), len(self.starts)]
        for first, end in itertools.pairwise(edges):
            yield type(self)(self.starts[first:end], self.lengths[first:end], self.ancestors[first:end])


def _split(is_cut_after: Bools) -> tuple[Ints, Ints]:
    """The starts and lengths of the pieces, from a flag for each token but a row's last."""
    is_start = np.pad(is_cut_after, ((0, 0), (1, 0)), constant_values=True)
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=is_start.size)


def _no_forest() -> SettingError:
    return SettingError(
        "visible_until does not describe a forest in depth-first order, with indices within each row.\n"
        "Give the model the batch as the loader made it: its rows cannot be cut, padded or joined."
    )
