"""Fitted examples as Arrow tables, with the keys and values of a JSON Lines export."""

from typing import Any

import numpy as np
import pyarrow as pa

from tokentint.arrays import Ints, offsets_of
from tokentint.batch import examples, read_columns
from tokentint.plan import Pool

_NUMBERS = ("record", "label", "idx", "poison_idx")


def schema_of(pool: Pool) -> pa.Schema:
    """Declared, never inferred, so that every run of examples has the same one."""
    firsts = [start for start, own in zip(pool.offsets, pool.fits, strict=False) if len(own)]
    fields = {}
    for key, value in examples(pool, firsts)[0].items():
        if isinstance(value, list):
            fields[key] = pa.list_(pa.int32())
        elif key == "label" and pool.layout.label == "boolean":
            fields[key] = pa.bool_()
        else:
            fields[key] = pa.int64() if key in _NUMBERS else pa.string()
    return pa.schema(fields)


def table_of(pool: Pool, items: Ints, schema: pa.Schema) -> pa.Table:
    columns, table = read_columns(pool, items), {}
    for prefix, view in columns.views.items():
        arrays = {"attention_mask": np.ones(view.lengths.sum(), np.int32)} | view.arrays
        table |= {prefix + key: lists(flat, view.lengths) for key, flat in arrays.items()}
    table |= columns.values
    if pool.layout.label == "boolean":
        label = np.asarray(table["label"])
        table["label"] = pa.array(label > 0, mask=label < 0)
    return pa.table({key: table.get(key, [None] * len(items)) for key in schema.names}, schema)


def lists(flat: Any, lengths: Ints) -> pa.ListArray:
    """
    >>> lists(np.array([7, 8, 9]), np.array([2, 1])).to_pylist()
    [[7, 8], [9]]
    """
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), flat.astype(np.int32))
