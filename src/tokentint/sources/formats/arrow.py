"""Arrow files, and tables in memory, as chunks of Arrow's stream format."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import pyarrow as pa

from tokentint.core import limits
from tokentint.core.records import MISSING, Records
from tokentint.errors import DataError
from tokentint.sources.chunks.chunk import SAMPLE_ROWS, Chunk, SourcePart, digest_of
from tokentint.sources.chunks.class_labels import names_in_schema
from tokentint.sources.chunks.column_names import Places, Unusable, checked_records, find_column, first_filled
from tokentint.sources.chunks.fingerprint import hash_and_watch
from tokentint.sources.chunks.spool import spool
from tokentint.sources.explaining import quoted, source_error, too_large

BATCH_ROWS = 256
"""Rows decoded at a time: few, since a row may be large."""

DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError, LookupError, RecursionError)


def damaged(name: str, error: Exception) -> DataError:
    predicate = f"is damaged or cut off: {quoted(error, 200)}.\nCopy or download it again."
    return source_error("source_damaged", name, predicate)


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """What turns a value back into what it was before Arrow gave all objects in its column the same keys."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return msgspec.json.decode
    if pa.types.is_struct(kind):
        inner = {field.name: _restorer(field.type) for field in kind}
        return lambda value: {
            key: each(item) if (each := inner[key]) else item
            for key, item in value.items()
            if item is not None
        }
    if pa.types.is_map(kind):
        each = _restorer(kind.item_type)
        return lambda pairs: {key: each(item) if each and item is not None else item for key, item in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (each := _restorer(kind.value_type)):
        return lambda items: [None if item is None else each(item) for item in items]
    return None


def _unusable(error: Exception) -> Unusable:
    if isinstance(error, UnicodeError):
        return Unusable("invalid Unicode", "holds bytes that are not valid UTF-8.")
    return Unusable("unusable value", f"holds a value that cannot be read: {quoted(error, 200)}.")


def _values(column: Any, suspects: set[int]) -> list[Any]:
    """A column as Python values. Rows with one that cannot be had are added to `suspects`."""
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        # Some writers do not mark their text as text.
        suspects.update(range(len(column)))
        cells = column.to_pylist()
        return [data if data is None else data.decode("utf-8", "surrogateescape") for data in cells]
    restore = _restorer(column.type)

    def convert(part: Any) -> list[Any]:
        values: list[Any] = part.to_pylist()
        return [value if value is None else restore(value) for value in values] if restore else values

    with contextlib.suppress(*DAMAGE):
        return convert(column)
    values = []
    for row in range(len(column)):
        try:
            values += convert(column.slice(row, 1))
        except DAMAGE as error:
            suspects.add(row)
            values.append(_unusable(error))
    return values


def _lazy_values(column: Any) -> Iterator[Any]:
    """A column's values in ever larger slices, for a reader that will most likely want only the first."""
    start = 0
    while start < len(column) and column.null_count < len(column):
        yield from _values(column.slice(start, start + 1), set())
        start += start + 1


def _whole_rows(table: Any) -> list[dict[str, Any]]:
    columns = {name: _values(table.column(at), set()) for at, name in enumerate(table.column_names)}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(table))]


@dataclass(frozen=True, repr=False)
class ArrowChunk(Chunk):
    first: int
    """The number of its first row."""
    unit: str
    rows: int | None = None
    """Read no more than these."""

    def parse(self, columns: Sequence[str]) -> Records:
        try:
            table = pa.ipc.open_stream(self.load()).read_all().slice(0, self.rows)
            names = table.column_names
        except DAMAGE as error:
            raise damaged(self.name, error) from None
        values, suspects = {}, set[int]()
        positions = {column: find_column(column, names, self.name) for column in columns}
        for column, at in positions.items():
            values[column] = [MISSING] * len(table) if at is None else _values(table.column(at), suspects)
        unasked = [at for at in range(len(names)) if at not in positions.values()]
        return checked_records(
            len(table),
            values,
            Places.consecutive(self.name, self.unit, self.first, len(table)),
            lambda _: list(names),
            suspects=suspects,
            unread=lambda: first_filled((names[at], _lazy_values(table.column(at))) for at in unasked),
            whole_rows=lambda: _whole_rows(table),
        )

    def opening(self) -> Self:
        return replace(self, rows=SAMPLE_ROWS)


def serialised(batches: Sequence[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def check_row_sizes(name: str, batch: Any, rows_before: int) -> None:
    if batch.nbytes > limits.RECORD_BYTES:
        for row in range(len(batch)):
            if batch.slice(row, 1).nbytes > limits.RECORD_BYTES:
                raise too_large(name, f"row {rows_before + row + 1}")


def file_digest(content: str) -> str:
    """Where a chunk ends rests on Arrow's count of bytes, which a release may change."""
    return digest_of("arrow", pa.__version__, content)


def _blocks(name: str, batches: Iterable[Any], size: int) -> Iterator[tuple[bytes, int]]:
    """`batches`, regrouped and serialised in blocks of about `size` bytes, each with its count of rows."""
    held: list[Any] = []
    filled = before = 0
    for batch in batches:
        step = max(1, len(batch) * size // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            piece = batch.slice(start, step)
            check_row_sizes(name, piece, before)
            held.append(piece)
            filled, before = filled + piece.nbytes, before + len(piece)
            if filled >= size:
                yield serialised(held), sum(map(len, held))
                held, filled = [], 0
    if held:
        yield serialised(held), sum(map(len, held))


def _ipc_reader(file: Any) -> Any:
    random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    return pa.ipc.open_file(file) if random_access else pa.ipc.open_stream(file)


def _file_batches(path: str, parquet: bool) -> Iterator[Any]:
    with pa.OSFile(os.fsencode(path)) as file:
        if parquet:
            import pyarrow.parquet as pq

            reader = pq.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            # One row group at a time: a reader of several holds on to all that it has read.
            for group in range(reader.num_row_groups):
                yield from reader.iter_batches(BATCH_ROWS, [group], use_threads=False)
            return
        reader = _ipc_reader(file)
        random_access = hasattr(reader, "get_batch")
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if random_access else reader:
            _check_layout(batch)
            yield batch


def _check_layout(batch: Any) -> None:
    """Arrow trusts a file's offsets unless asked. Invalid text is left for the row's reader to name."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):
                raise


def _schema_and_count(path: str, parquet: bool) -> tuple[Any, int]:
    with pa.OSFile(os.fsencode(path)) as file:
        if parquet:
            import pyarrow.parquet as pq

            return pq.read_schema(file), pq.read_metadata(file).num_rows
        return _ipc_reader(file).schema, sum(map(len, _file_batches(path, parquet)))


def open_arrow_file(path: str, name: str, size: int, parquet: bool) -> SourcePart:
    """The file is decoded by whoever iterates over the chunks.

    Parquet comes here only to be read again for a store of format 2, whose shards were cut in this way.
    """
    content, check = hash_and_watch(path, name)
    try:
        schema, count = _schema_and_count(path, parquet)
        total = os.path.getsize(path) if count else 0
        class_names = names_in_schema(schema)
    except DAMAGE as error:
        raise damaged(name, error) from None

    def chunks() -> Iterator[Chunk]:
        done = 0
        try:
            for data, rows in _blocks(name, _file_batches(path, parquet), size):
                check()
                share = total * (done + rows) // max(count, 1) - total * done // max(count, 1)
                yield ArrowChunk(name, share, data, done + 1, "row")
                done += rows
            if done != count:
                raise ValueError(f"it claims {count} rows, and holds {done}")
        except DAMAGE as error:
            check()
            raise damaged(name, error) from None

    return SourcePart(
        name, total, file_digest(content), chunks, count=count, check=check, class_names=class_names
    )


def open_tables(name: str, tables: Iterable[Any], size: int, stack: contextlib.ExitStack) -> SourcePart:
    """Arrow tables that share a schema."""
    batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    blocks = _blocks(name, batches, size)
    return spool(name, blocks, lambda data, before: ArrowChunk(name, len(data), data, before, "index"), stack)
