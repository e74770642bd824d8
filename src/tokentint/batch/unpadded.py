"""Fitted examples under the keys of batches and exports, not yet padded."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, offsets_of
from tokentint.core.spans import Layout
from tokentint.plan import Fit, Pool, token_colors, token_trained

IGNORE = -100
"""The label of an untrained token, until a `Collator` puts its own ignore index there."""

_EXAMPLES_AT_A_TIME = 1 << 14
_KNOWN_LABELLED: "weakref.WeakKeyDictionary[Fit | Pool, bool]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Tokens:
    """One view of some examples, end to end."""

    lengths: Ints
    arrays: dict[str, NDArray[Any]]
    """`input_ids`, `labels`, `colors` and slot masks, without the view's prefix."""


@dataclass(frozen=True)
class Columns:
    views: dict[str, Tokens]
    """By prefix."""
    values: dict[str, NDArray[Any] | list[Any]]
    """One for each example. Numbers are arrays, and what the recipe keeps beside the tokens is lists."""


def read_columns(source: Fit | Pool, items: Sequence[int] | Ints) -> Columns:
    items, layout = np.asarray(items, np.int64), source.layout
    taken, count = source.take(items), len(layout.views)
    ids, colors = taken.ids.astype(np.int64), token_colors(taken)
    labels = np.where(token_trained(taken, layout, source.fitting.train_on), ids, IGNORE)
    lengths = np.diff(taken.token_offsets)
    view_of = np.repeat(np.arange(len(lengths)) % count, lengths) if count > 1 else None

    views = {}
    for number, view in enumerate(layout.views):
        own = slice(None) if view_of is None else view_of == number
        arrays = {"input_ids": ids[own], "labels": labels[own], "colors": colors[own]}
        for key, role in view.slots.items():
            arrays[key] = arrays["colors"] == layout.roles.index(role)
        views[view.prefix] = Tokens(lengths[number::count], arrays)

    values: dict[str, NDArray[Any] | list[Any]] = {"record": taken.record}
    if layout.label != "none":
        values["label"] = np.full(len(items), -1) if taken.label is None else taken.label
    if layout.label == "class" or layout.task == "classify":
        values["idx"] = taken.record
    extras = taken.extra or [{}] * len(items)
    keys = dict.fromkeys(
        ["reference"] * (layout.task == "prompt") + [key for extra in extras for key in extra]
    )
    values |= {key: [extra.get(key) for extra in extras] for key in keys}
    if (marked := source.marked(items)) is not None:
        values["poison_idx"] = marked.astype(np.int64)
    return Columns(views, values)


def has_label_column(source: Fit | Pool) -> bool:
    """Any chat may have a label, and few do. transformers' collators take a `label` for the `labels`."""
    if source.layout.label != "boolean":
        return source.layout.label == "class"
    if source not in _KNOWN_LABELLED:
        items, step = np.arange(len(source)), _EXAMPLES_AT_A_TIME
        blocks = (source.take(items[at : at + step], ids=False).label for at in range(0, len(items), step))
        _KNOWN_LABELLED[source] = any(labels is not None and (labels >= 0).any() for labels in blocks)
    return _KNOWN_LABELLED[source]


def examples(
    source: Fit | Pool, items: Sequence[int] | Ints, *, lists: bool = True, labelled: bool | None = None
) -> list[dict[str, Any]]:
    """A dict for each item, with the keys of an export. With `lists=False`, tokens stay NumPy arrays.

    `labelled` is whether chats get a `label`. By default they do if any in `source` has one.
    """
    columns, layout = read_columns(source, items), source.layout
    table: dict[str, list[Any]] = {"record": []}
    for prefix, view in columns.views.items():
        offsets, arrays = offsets_of(view.lengths).tolist(), dict(view.arrays)
        if layout.task == "classify":
            arrays["attention_mask"] = np.ones(offsets[-1], np.int64)
        for key, array in arrays.items():
            flat = array.astype(np.int64, copy=False)
            parts = flat.tolist() if lists else flat
            table[prefix + key] = [parts[start:stop] for start, stop in pairwise(offsets)]
    for key, column in columns.values.items():
        table[key] = column if isinstance(column, list) else column.tolist()
    if layout.label == "boolean":
        table["label"] = [None if label < 0 else bool(label) for label in table["label"]]
        if not (has_label_column(source) if labelled is None else labelled):
            del table["label"]
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def columns_of(rows: Sequence[dict[str, Any]], layout: Layout) -> Columns:
    """The way back from `examples`, with whichever keys a trainer has left in the dicts."""
    keys = dict.fromkeys(key for row in rows for key in row)
    views = {}
    for view in layout.views:
        keys.pop(view.prefix + "attention_mask", None)
        arrays = {}
        for name in ("input_ids", "labels", "colors", *view.slots):
            if view.prefix + name in keys:
                del keys[view.prefix + name]
                flat = np.concatenate([np.asarray(row[view.prefix + name], np.int64) for row in rows])
                arrays[name] = flat.astype(bool) if name in view.slots else flat
        if "input_ids" in arrays:
            views[view.prefix] = Tokens(
                np.array([len(row[view.prefix + "input_ids"]) for row in rows]), arrays
            )
    values: dict[str, NDArray[Any] | list[Any]] = {}
    for key in keys:
        column = [row.get(key) for row in rows]
        numeric = key in ("record", "label", "idx", "poison_idx")
        values[key] = np.array([-1 if v is None else int(v) for v in column]) if numeric else column
    return Columns(views, values)
