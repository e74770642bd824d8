"""Fitted examples as Arrow tables, with the keys and values of a JSON Lines export."""

from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokentint.batch import read_columns
from tokentint.core.arrays import Ints, offsets_of
from tokentint.plan import Pool

_PLAIN = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_JSON = object()
_AS_JSON = {b"encoding": b"json"}
"""Marks a kept column that is nested or of mixed types. Each of its values is written as JSON text."""


def schema_of(pool: Pool, items: Ints, *, labelled: bool) -> pa.Schema:
    """One for all runs of examples. Kept columns can hold anything, so every value has a say in theirs."""
    columns, fields = read_columns(pool, items[:1]), {"record": pa.int64()}
    for prefix, view in columns.views.items():
        keys = [*view.arrays, *["attention_mask"] * (pool.layout.task == "classify")]
        fields |= {prefix + key: pa.list_(pa.int32()) for key in keys}
    for key, column in columns.values.items():
        fields[key] = pa.null() if isinstance(column, list) else pa.int64()
    if pool.layout.label == "boolean":
        fields["label"] = pa.bool_()
        if not labelled:
            del fields["label"]

    kinds: dict[str, set[type]] = defaultdict(set)
    for block in pool.blocks(items):
        for extra in pool.take(block, ids=False).extra or ():
            for key, value in extra.items():
                wide = type(value) is int and not -(2**63) <= value < 2**63
                kinds[key].add(object if wide else type(value))
    for key, found in kinds.items():
        found.discard(type(None))
        fields[key] = _PLAIN.get(found.pop(), _JSON) if len(found) == 1 else _JSON if found else pa.null()
    return pa.schema(
        pa.field(key, pa.string(), metadata=_AS_JSON) if kind is _JSON else pa.field(key, kind)
        for key, kind in fields.items()
    )


def table_of(pool: Pool, items: Ints, schema: pa.Schema) -> pa.Table:
    columns = read_columns(pool, items)
    table: dict[str, Any] = {}
    for prefix, view in columns.views.items():
        arrays = {"attention_mask": np.ones(view.lengths.sum(), np.int32)} | view.arrays
        table |= {prefix + key: lists(flat, view.lengths) for key, flat in arrays.items()}
    table |= columns.values
    if pool.layout.label == "boolean":
        label = np.asarray(table["label"])
        table["label"] = pa.array(label > 0, mask=label < 0)
    for field in schema:
        if field.metadata == _AS_JSON and field.name in table:
            values = table[field.name]
            table[field.name] = [None if v is None else msgspec.json.encode(v).decode() for v in values]
    return pa.table({key: table.get(key, [None] * len(items)) for key in schema.names}, schema)


def lists(flat: Any, lengths: Ints) -> pa.ListArray:
    """
    >>> lists(np.array([7, 8, 9]), np.array([2, 1])).to_pylist()
    [[7, 8], [9]]
    """
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), flat.astype(np.int32))
