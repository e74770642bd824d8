"""Which tokens are trained. Labels, `Example.trained` and every count of trained tokens come from here.

`train_on` is the setting of that name, and `roles` are the layout's. The examples below share one sequence:
a generated span of 2 tokens, a prompt of 1, and a generated span of 2.

>>> from tokentint.core.spans import SPAN
>>> spans = np.array([(2, 0, 1, GENERATED), (1, 0, 0, 0), (2, 0, 1, GENERATED)], SPAN)
>>> one = Sequences(np.arange(5), np.array([0, 5]), spans, np.array([0, 3]), record=np.array([0]))
>>> trained_per_span(one).tolist(), trained_per_sequence(one).tolist(), trained_total(one)
([1, 0, 2], [3], 3)
>>> token_trained(one).tolist()
[False, True, False, True, True]
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Bools, Ints, row_sums
from tokentint.core.spans import FINAL, GENERATED, MUTED, REPEATED, Sequences

_TrainOn = str | Sequence[str] | None


def chosen_spans(sequences: Sequences, roles: Sequence[str] = (), train_on: _TrainOn = None) -> Bools:
    """Whether `train_on` chooses each span."""
    flags = sequences.spans["flags"]
    if train_on is None:
        chosen = (flags & GENERATED) != 0
    elif train_on == "last":
        chosen = (flags & FINAL) != 0
    elif train_on == "all":
        chosen = (flags & MUTED) == 0
    else:
        is_named = np.array([role in train_on for role in roles])
        chosen = is_named[sequences.spans["role"]] & ((flags & (MUTED | REPEATED)) == 0)
    return np.asarray(chosen)


def trained_per_span(sequences: Sequences, roles: Sequence[str] = (), train_on: _TrainOn = None) -> Ints:
    """A chosen span's tokens are trained, but for a sequence's first: nothing predicts it."""
    chosen, offsets = chosen_spans(sequences, roles, train_on), sequences.span_offsets
    counts: Ints = np.where(chosen, sequences.spans["length"], 0)
    first_spans = offsets[:-1][offsets[1:] > offsets[:-1]]
    counts[first_spans[chosen[first_spans]]] -= 1
    return counts


def token_trained(sequences: Sequences, roles: Sequence[str] = (), train_on: _TrainOn = None) -> Bools:
    """Whether each token is trained."""
    trained = trained_per_span(sequences, roles, train_on)
    # Each span is a run of untrained tokens and then a run of trained ones. Either may be empty.
    runs = np.empty(2 * len(trained), np.int64)
    runs[::2], runs[1::2] = sequences.spans["length"] - trained, trained
    is_trained = np.zeros(len(runs), bool)
    is_trained[1::2] = True
    return is_trained.repeat(runs)


def trained_per_sequence(
    sequences: Sequences, roles: Sequence[str] = (), train_on: _TrainOn = None
) -> NDArray[np.int64]:
    return row_sums(trained_per_span(sequences, roles, train_on), sequences.span_offsets)


def trained_total(sequences: Sequences) -> int:
    """The tokens that are trained by default."""
    return int(trained_per_span(sequences).sum(dtype=np.int64))
