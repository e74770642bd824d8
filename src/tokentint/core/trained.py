"""What spans say about each token: its colour, and whether it is trained."""

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools
from tokentint.core.spans import FINAL, GENERATED, MUTED, REPEATED, Layout, Sequences


def token_colors(sequences: Sequences) -> NDArray[np.uint8]:
    """The role number of each of `sequences.ids`."""
    return np.repeat(sequences.spans["role"], sequences.spans["length"])


def token_trained(sequences: Sequences, layout: Layout, train_on: str | tuple[str, ...] | None) -> Bools:
    """Whether each of `sequences.ids` is trained. A first token never is: nothing predicts it.

    `train_on` is a `Fitting`'s.
    """
    trained = np.repeat(span_trained(sequences, layout, train_on), sequences.spans["length"])
    starts = sequences.token_offsets[:-1]
    trained[starts[starts < len(trained)]] = False
    return trained


def span_trained(sequences: Sequences, layout: Layout, train_on: str | tuple[str, ...] | None) -> Bools:
    flags = sequences.spans["flags"]
    if train_on is None:
        trained = (flags & GENERATED) != 0
    elif train_on == "last":
        trained = (flags & FINAL) != 0
    elif train_on == "all":
        trained = (flags & MUTED) == 0
    else:
        chosen = np.array([role in train_on for role in layout.roles])
        trained = chosen[sequences.spans["role"]] & ((flags & (MUTED | REPEATED)) == 0)
    return np.asarray(trained)


def trained_counts(sequences: Sequences, layout: Layout, train_on: str | tuple[str, ...] | None) -> NDArray[np.int64]:
    """The trained tokens of each sequence, from its spans alone."""
    trained, offsets = span_trained(sequences, layout, train_on), sequences.span_offsets
    filled, counts = offsets[1:] > offsets[:-1], np.zeros(len(offsets) - 1, np.int64)
    firsts = offsets[:-1][filled]
    counts[filled] = np.add.reduceat(sequences.spans["length"] * trained, firsts) - trained[firsts]
    return counts
