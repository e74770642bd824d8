"""Sources that are Python objects. Those of other libraries are known by their methods alone."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokentint.config.preparing import ReadSettings
from tokentint.errors import DataError
from tokentint.sources.chunks.chunk import SourcePart
from tokentint.sources.chunks.class_labels import names_in_object
from tokentint.sources.chunks.column_names import is_collection
from tokentint.sources.formats.documents import rows_from_columns
from tokentint.sources.formats.objects import open_objects
from tokentint.sources.splits import choose_split, split_of

_NAME = "the records"


def open_in_memory(source: Any, options: ReadSettings, size: int, stack: contextlib.ExitStack) -> SourcePart:
    if isinstance(source, Mapping):
        return _open_mapping(source, options, size, stack)
    is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if isinstance(source, bytes) or hasattr(source, "read") or not is_iterable:
        fault = f"A {type(source).__name__} object is not a source."
        raise DataError(f"{fault}\nPass a path, a list of paths, or dicts.", code="not_a_source")
    return replace(_open_rows(source, options, size, stack), class_names=names_in_object(source))


def _open_rows(source: Any, options: ReadSettings, size: int, stack: contextlib.ExitStack) -> SourcePart:
    """Arrow has `to_batches`, `datasets` has `with_format`, pandas `itertuples` and Polars `iter_rows`."""
    stored = hasattr(source, "with_format") and hasattr(source, "num_rows")
    if hasattr(source, "to_batches") or (stored and source.format["type"] != "custom"):
        from tokentint.sources.formats.arrow import BATCH_ROWS, open_tables

        count = len(source) if options.limit is None else min(len(source), options.limit)
        rows = source.with_format("arrow", columns=_shown_columns(source)) if stored else source
        tables = (rows[start : min(start + BATCH_ROWS, count)] for start in range(0, count, BATCH_ROWS))
        return open_tables(_NAME, tables, size, stack)
    if hasattr(source, "itertuples"):
        names = list(source.columns)
        tuples = source.itertuples(index=False, name=None)
        source = (dict(zip(names, map(_nan_to_null, row), strict=True)) for row in tuples)
    elif hasattr(source, "iter_rows"):
        source = source.iter_rows(named=True)
    elif hasattr(source, "with_format") and source.features is not None:
        source = ({key: _without_nulls(value) for key, value in row.items()} for row in source)
    return open_objects(_NAME, itertools.islice(source, options.limit), size, stack)


def _shown_columns(dataset: Any) -> Any:
    return None if dataset.format["output_all_columns"] else dataset.format["columns"]


def _nan_to_null(value: Any) -> Any:
    """pandas marks a missing cell with NaN, in a column of text too."""
    return None if isinstance(value, float) and value != value else value


def _without_nulls(value: Any) -> Any:
    """Take out the keys that a data set's schema added to nested objects."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _open_mapping(
    source: Mapping[Any, Any], options: ReadSettings, size: int, stack: contextlib.ExitStack
) -> SourcePart:
    """Named splits, as in a `DatasetDict`, or columns."""
    values = list(source.values())
    splits = {str(key): value for key, value in source.items()}
    lists_by_split = all(split_of(key) and isinstance(value, list) for key, value in splits.items())
    if values and (all(map(is_collection, values)) or lists_by_split):
        split, warnings = choose_split(list(splits), options.split, "The data set")
        return replace(open_in_memory(splits[split], options, size, stack), warnings=warnings, has_split=True)
    if (rows := rows_from_columns(dict(source))) is not None:
        return open_objects(_NAME, rows, size, stack)
    way_out = "Pass a list of dicts, or a dict of lists that are of one length."
    raise DataError(f"One dict is not a source.\n{way_out}", code="not_a_source")
