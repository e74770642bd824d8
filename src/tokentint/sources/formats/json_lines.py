"""JSON Lines: one object on each line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from tokentint.core.records import Records
from tokentint.sources.chunks.chunk import SAMPLE_BYTES, SourcePart
from tokentint.sources.chunks.column_names import Places
from tokentint.sources.chunks.scan import Scan, TextChunk, cut_lines, line_feeds, scan
from tokentint.sources.chunks.text_file import TextFile
from tokentint.sources.formats.json_values import read_at_once, read_one_by_one


def _object_lines(data: bytes) -> int | None:
    """The number of lines, if each starts with `{` and ends with `}`.

    No JSON value has `}` and `{` with only space between, so none can then span two lines.
    """
    array = np.frombuffer(data, np.uint8)
    ends = line_feeds(data)
    if not data.endswith(b"\n"):
        ends = np.append(ends, len(data))
    if not data.startswith(b"{") or np.any(array[ends[:-1] + 1] != ord("{")):
        return None
    lasts = ends - 1 - (array[ends - 1] == 13)
    return len(ends) if np.all(array[lasts] == ord("}")) else None


@dataclass(frozen=True, repr=False)
class LinesChunk(TextChunk):
    def parse(self, columns: Sequence[str]) -> Records:
        data = self.utf8()
        if lines := _object_lines(data):
            records = read_at_once(
                lambda kind: msgspec.json.Decoder(kind).decode_lines(data),
                data[: data.find(b"\n") + 1 or None],
                columns,
                Places.consecutive(self.name, "line", self.line, lines),
            )
            if records and records.count == lines:
                return records
        numbered = enumerate(data.split(b"\n"), self.line)
        return read_one_by_one(((at, text) for at, text in numbered if text), columns, self.name)

    def opening(self) -> Self:
        data = self.load()
        return replace(self, data=data[: data.find(b"\n", SAMPLE_BYTES) + 1 or None])


def open_json_lines(file: TextFile, size: int) -> SourcePart:
    return lines_part(scan(file, lambda stream: cut_lines(stream, size)))


def lines_part(scanned: Scan) -> SourcePart:
    name, windows = scanned.file.name, scanned.windows
    return scanned.part(
        lambda _, cut, data: LinesChunk(name, cut.size, data, cut.line, windows), "json lines"
    )
