"""Parquet files, cut into chunks by their footer, so that workers decode their own row groups."""

import contextlib
import copy
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from tokentint.sources.chunks.chunk import SAMPLE_ROWS, Chunk, Extract, SourcePart, digest_of
from tokentint.sources.chunks.class_labels import names_in_schema
from tokentint.sources.chunks.cursor import CURSOR, Decoder
from tokentint.sources.chunks.fingerprint import Watch, hash_stretches
from tokentint.sources.chunks.raw_file import RawFile, open_raw, size_of
from tokentint.sources.explaining import changed
from tokentint.sources.formats.arrow import (
    BATCH_ROWS,
    DAMAGE,
    ArrowChunk,
    check_row_sizes,
    damaged,
    file_digest,
    serialised,
)

_PROBED_BYTES = 2**20
_SMALL_ROW = 64
"""Rows that take fewer bytes in the file may be long texts that a dictionary holds only once."""


@contextlib.contextmanager
def _opened(file: RawFile) -> Iterator[Any]:
    with pa.OSFile(os.fsencode(file)) if isinstance(file, str) else open_raw(file) as stream:
        yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _batches(reader: Any, groups: range) -> Iterator[Any]:
    # One row group at a time: a reader of several holds on to all that it has read.
    for group in groups:
        yield from reader.iter_batches(BATCH_ROWS, [group], use_threads=False)


@dataclass(frozen=True)
class RowGroups:
    """Neighbouring row groups, which are decoded from their start: several small ones, or a large one."""

    file: RawFile
    numbers: range
    rows_before: int
    stretch: tuple[int, int]
    """The bytes of the file at which they start and stop."""
    checksum: str
    """Of those bytes."""
    schema: str
    """A digest of all else that decides what those bytes mean."""
    watch: Watch

    def check(self) -> None:
        name = self.watch.name
        self.watch.check(
            lambda: hash_stretches(self.file, name, [self.stretch], whole=False)[1] == [self.checksum]
        )

    def decode(self) -> Decoder:
        name, (start, size) = self.watch.name, (yield b"")
        try:
            with _opened(self.file) as reader:
                # The same bytes under another footer are other records.
                if _types_digest(reader) + _layout(reader, self.numbers)[1] != self.schema:
                    raise changed(name)
                first, held = 0, []
                for batch in _batches(reader, self.numbers):
                    while (skip := max(start - first, 0)) < len(batch):
                        held.append(batch.slice(skip, start + size - first - skip))
                        check_row_sizes(name, held[-1], self.rows_before + first + skip)
                        if start + size > first + len(batch):
                            break
                        self.check()
                        start, size = yield serialised(held)
                        held = []
                    first += len(batch)
                raise ValueError(f"it claims more rows than the {self.rows_before + first} that it holds")
        except DAMAGE as error:
            self.check()
            raise damaged(name, error) from None


@dataclass(frozen=True)
class RowRange(Extract):
    groups: RowGroups
    start: int
    rows: int

    @property
    def identity(self) -> object:
        return self.groups.schema, self.groups.checksum, self.start, self.rows

    @property
    def stream(self) -> tuple[object, ...]:
        return self.groups.file, self.groups.numbers, self.groups.schema, self.groups.checksum

    def load(self, name: str) -> bytes:
        return CURSOR.read(self.stream, self.start, self.rows, self.groups.decode)


@dataclass(frozen=True, repr=False)
class ParquetChunk(ArrowChunk):
    def count(self) -> int:
        return self.data.rows if isinstance(self.data, RowRange) else super().count()

    def opening(self) -> Self:
        if not isinstance(self.data, RowRange):
            return super().opening()
        return replace(self, data=replace(self.data, rows=min(self.data.rows, SAMPLE_ROWS))).detached()


def _growth(reader: Any, number: int, size: int) -> float:
    """How many times larger a row group gets when it is decoded, going by its first rows. At least 1."""
    group, rows, decoded = reader.metadata.row_group(number), 0, 0
    for batch in _batches(reader, range(number, number + 1)):
        rows, decoded = rows + len(batch), decoded + batch.nbytes
        if decoded >= min(size, _PROBED_BYTES):
            break
    return max(1.0, float(decoded * group.num_rows / max(rows * group.total_byte_size, 1)))


def _gathered(reader: Any, size: int) -> Iterator[tuple[range, int, int]]:
    """Runs of row groups of at least about `size` decoded bytes, each with its rows and those bytes."""
    first = rows = filled = 0
    growth = None
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        if group.num_rows > 0:
            if growth is None or group.total_byte_size < _SMALL_ROW * group.num_rows or growth > 2:
                growth = _growth(reader, number, size)
            rows, filled = rows + group.num_rows, filled + int(group.total_byte_size * growth)
        if rows and (filled >= size or number == reader.num_row_groups - 1):
            yield range(first, number + 1), rows, filled
            first, rows, filled = number + 1, 0, 0


def _types_digest(reader: Any) -> str:
    """The text of a schema cuts long names short, and its metadata may count the file's rows."""
    arrow = reader.schema_arrow.remove_metadata().serialize().to_pybytes()
    return digest_of(pa.__version__, (arrow, str(reader.schema).partition("\n")[2]))


def _layout(reader: Any, numbers: range) -> tuple[tuple[int, int], str]:
    """Where some row groups lie in the file, and a digest of what the footer says about reading them."""
    columns = []
    for group in map(reader.metadata.row_group, numbers):
        for column in map(group.column, range(group.num_columns)) if group.num_rows > 0 else ():
            start = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
            columns.append((start, column.total_compressed_size, column.compression, group.num_rows))
    first = min((start for start, *_ in columns), default=0)
    last = max((start + size for start, size, *_ in columns), default=0)
    return (first, last), digest_of([(start - first, *rest) for start, *rest in columns])


def open_parquet(file: RawFile, name: str, size: int) -> SourcePart:
    watch = Watch(file, name)
    try:
        with _opened(file) as reader:
            schema, count = reader.schema_arrow, reader.metadata.num_rows
            runs = list(_gathered(reader, size))
            layouts = [_layout(reader, numbers) for numbers, _, _ in runs]
            types_digest = _types_digest(reader)
        if (held := sum(rows for _, rows, _ in runs)) != count:
            raise ValueError(f"it claims {count} rows, and holds {held}")
        total = size_of(file) if count else 0
    except DAMAGE as error:
        raise damaged(name, error) from None
    content, checksums = hash_stretches(file, name, [stretch for stretch, _ in layouts])

    chunks: list[Chunk] = []
    done = 0
    for (numbers, rows, decoded), (stretch, layout), checksum in zip(runs, layouts, checksums, strict=True):
        groups = RowGroups(file, numbers, done, stretch, checksum, types_digest + layout, copy.copy(watch))
        pieces = min(rows, max(1, round(decoded / size)))
        for start, stop in itertools.pairwise(rows * piece // pieces for piece in range(pieces + 1)):
            share = total * (done + stop) // count - total * (done + start) // count
            chunks.append(
                ParquetChunk(name, share, RowRange(groups, start, stop - start), done + start + 1, "row")
            )
        done += rows
    return SourcePart(
        name,
        total,
        file_digest(content),
        lambda: iter(chunks),
        count=count,
        check=lambda: watch.check(lambda: hash_stretches(file, name, [])[0] == content),
        class_names=names_in_schema(schema),
        is_portable=True,
    )
