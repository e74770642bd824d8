"""A source read record by record, and the chunks that hold what was made of those records."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from tokentint.core.positions import Positions, position_of
from tokentint.core.records import Problem, Records
from tokentint.sources.chunks.chunk import Chunk, SourcePart
from tokentint.sources.chunks.column_names import Places, records_from_objects
from tokentint.sources.chunks.spool import packed_blocks, spool
from tokentint.sources.formats.objects import pack_object, unpack_objects

Position = dict[str, int]
"""One row's number in each unit: `{"line": 57, "item": 12}`."""


class Row(NamedTuple):
    position: Position
    value: dict[str, Any] | Problem

    def where(self) -> str:
        return position_of({unit: [number] for unit, number in self.position.items()}, 0)


class PackedRow(msgspec.Struct, array_like=True):
    position: Position
    value: bytes
    problem: Problem | None

    @classmethod
    def of(cls, row: Row) -> "PackedRow":
        if isinstance(row.value, Problem):
            return cls(row.position, pack_object(None), row.value)
        return cls(row.position, pack_object(row.value), None)


def records_of(part: SourcePart) -> Iterator[list[Row]]:
    """Each record with all its fields. It is one row, unless an earlier step has made several of it."""
    for chunk in part.chunks():
        records = chunk.parse(())
        positions, rows = records.positions(), list[Row]()
        for row, fields in enumerate(records.whole_rows()[: records.count]):
            if rows and records.record_of(row) != records.record_of(row - 1):
                yield rows
                rows = []
            position = {unit: int(numbers[row]) for unit, numbers in positions.items()}
            rows.append(Row(position, records.problems.get(row, fields)))
        if rows:
            yield rows


@dataclass(frozen=True, repr=False)
class RemadeChunk(Chunk):
    def parse(self, columns: Sequence[str]) -> Records:
        decode = msgspec.msgpack.Decoder(list[PackedRow]).decode
        by_record = [decode(data) for data in msgspec.msgpack.decode(self.load())]
        rows = [row for record in by_record for row in record]
        objects, suspects = unpack_objects(row.value for row in rows)
        objects = [row.problem or value for row, value in zip(rows, objects, strict=True)]

        @functools.cache
        def positions() -> Positions:
            return {unit: [row.position[unit] for row in rows] for unit in rows[0].position}

        records = records_from_objects(objects, columns, Places(self.name, positions), suspects)
        return replace(records, origins=[at for at, record in enumerate(by_record) for _ in record])


def remade_part(
    part: SourcePart, records: Iterable[list[PackedRow]], size: int, stack: contextlib.ExitStack
) -> SourcePart:
    """`part` with other records, each of one row or more. Its digest covers them and their places."""
    blocks = packed_blocks(part.name, map(msgspec.msgpack.encode, records), size)
    made = spool(part.name, blocks, lambda data, _: RemadeChunk(part.name, len(data), data), stack)
    return replace(
        part,
        size=made.size,
        digest=made.digest,
        chunks=made.chunks,
        count=made.count,
        is_portable=False,
        samples=None,
    )
