"""Everything that the user named, as one sequence of records."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, Self

from tokentint.records.chunk import Chunk, Head, Part, digest_of
from tokentint.records.formats import open_file
from tokentint.records.objects import open_objects
from tokentint.records.options import Progress, ReadOptions, chunk_bytes
from tokentint.rows import MISSING

_SAMPLES = 20


class Source:
    """Made by `open_source`. Close it, or use it in a `with` block, to free its temporary files."""

    def __init__(self, parts: list[Part], warnings: list[str], stack: contextlib.ExitStack) -> None:
        self._parts, self._stack = parts, stack
        self.names = [part.name for part in parts]
        self.size = sum(part.size for part in parts)
        self.digest = digest_of(1, chunk_bytes(), [part.digest for part in parts])
        self.warnings = warnings + [warning for part in parts for warning in part.warnings]

    def samples(self) -> list[list[dict[str, Any]]]:
        """The first few readable records of each file."""
        return [list(itertools.islice(_dicts(part), _SAMPLES)) for part in self._parts]

    def chunks(self, limit: int | None = None) -> Iterator[Chunk]:
        """The chunks in order, or those that hold exactly the first `limit` records."""
        chunks = (chunk for part in self._parts for chunk in part.chunks())
        if limit is None:
            yield from chunks
            return
        while limit > 0 and (chunk := next(chunks, None)):
            count = chunk.count()
            yield chunk if count <= limit else Head(chunk.name, chunk.size, b"", chunk, limit)
            limit -= count

    def count(self) -> int:
        """The number of records, the unreadable ones too."""
        return sum(chunk.count() for chunk in self.chunks())

    def check_unchanged(self) -> None:
        """Raise a `DataError` if a file has changed since it was hashed."""
        for chunk in self.chunks():
            chunk.load()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _dicts(part: Part) -> Iterator[dict[str, Any]]:
    for chunk in part.chunks():
        bare = chunk.read(())
        rows = [row for row in range(bare.count) if row not in bare.problems][:_SAMPLES]
        records = chunk.read(list({name: None for row in rows for name in bare.names(row)}))
        for row in rows:
            if row not in records.problems:
                yield {
                    name: values[row]
                    for name, values in records.columns.items()
                    if values[row] is not MISSING
                }


def open_source(
    sources: Any, options: ReadOptions = ReadOptions(), progress: Progress | None = None
) -> Source:  # noqa: B008
    """Find and hash `sources`."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    with contextlib.ExitStack() as stack:
        if isinstance(sources, list | tuple) and all(isinstance(s, str | os.PathLike) for s in sources):
            parts = [open_file(os.path.abspath(s), str(s), options, chunk_bytes(), stack) for s in sources]
        else:
            parts = [open_objects("the records", sources, chunk_bytes(), stack)]
        return Source(parts, [], stack.pop_all())
