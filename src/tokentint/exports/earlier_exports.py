"""Telling an earlier export from a user's own file, by its content.

A file is in doubt as soon as it departs from the exact form that we write: its columns and their order,
JSON without spaces, Parquet without statistics. Other programs seldom save a file in that form.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from tokentint.core.columns import COLORS, COLUMNS, IDX, INPUT_IDS, LABELS, RECORD


def are_our_columns(names: Sequence[str], expected: Collection[str]) -> bool:
    """A column that a recipe kept looks like one that the user added, unless it is `expected` again.

    >>> are_our_columns(["record", "input_ids", "labels", "colors", "id"], expected=["id"])
    True
    >>> are_our_columns(["record", "input_ids", "labels", "colors", "score"], expected=["id"])
    False
    >>> are_our_columns(["input_ids", "labels"], expected=[])
    False
    """
    if len(names) < 4 or names[0] != RECORD.name:
        return False
    first_prefix = names[1].removesuffix(INPUT_IDS.name)
    if list(names[1:4]) != [first_prefix + column.name for column in (INPUT_IDS, LABELS, COLORS)]:
        return False
    prefixes = [name.removesuffix(COLORS.name) for name in names if name.endswith(COLORS.name)]
    known = {"reference", *expected}
    for column in COLUMNS:
        if column.carried != "on request":
            known |= {column.name} if column.level == "example" else {p + column.name for p in prefixes}
    if IDX.name in names:
        # A recipe with classes names its own slot masks, which come before `idx`, and may keep its text.
        known |= {*names[: names.index(IDX.name)], *(prefix + "text" for prefix in prefixes)}
    return known.issuperset(names)


def is_jsonl_export(path: Path, expected: Collection[str]) -> bool:
    """Reads every line, since any of them may be the user's."""
    decoder, encoder = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Encoder()
    accepted = None
    with path.open("rb") as file:
        if not file.peek().startswith(b'{"record":'):
            return False
        for line in file:
            try:
                row = decoder.decode(line)
            except (ValueError, RecursionError):
                return False
            names = list(row)
            if names != accepted and not are_our_columns(names, expected):
                return False
            if encoder.encode(row) + b"\n" != line:
                return False
            accepted = names
    return True


def is_parquet_export(path: Path, expected: Collection[str]) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        try:
            table = pq.ParquetFile(file)
            schema, metadata = table.schema_arrow, table.metadata
        except (pa.ArrowException, ValueError):
            return False
    # pandas and datasets leave metadata of their own.
    if schema.metadata or not metadata.num_row_groups or not are_our_columns(schema.names, expected):
        return False
    first_column = metadata.row_group(0).column(0)
    return first_column.compression == "ZSTD" and not first_column.is_stats_set
