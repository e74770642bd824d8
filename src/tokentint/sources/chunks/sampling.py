"""A file's first few records, from which the recipe is chosen."""

import contextlib
import itertools
from typing import Any

from tokentint.core.records import MISSING
from tokentint.errors import DataError
from tokentint.sources.chunks.chunk import SAMPLE_ROWS, Chunk, SampleRows, SourcePart

_SAMPLE_FIELDS = 500


def samples_of(part: SourcePart) -> SampleRows:
    if part.samples is not None:
        return part.samples
    for chunk in itertools.islice(part.chunks(), 100):
        if samples := _dicts(chunk.opening()) or _dicts(chunk):
            return samples
    return []


def _dicts(chunk: Chunk) -> list[dict[str, Any]]:
    """A chunk's first readable records.

    A field that cannot be read is null. Its name still picks the recipe, and the run then says what is wrong.
    """
    bare = chunk.read(())
    rows = list(itertools.islice((row for row in range(bare.count) if row not in bare.problems), SAMPLE_ROWS))
    names = {row: bare.names(row)[:_SAMPLE_FIELDS] for row in rows}
    every = list(dict.fromkeys(itertools.chain(*names.values())))
    columns: dict[str, list[Any]] = {}
    with contextlib.suppress(DataError):
        records = chunk.parse(every)
        columns = records.columns if records.problems.keys().isdisjoint(rows) else {}
    for name in [name for name in every[:100] if name not in columns]:
        with contextlib.suppress(DataError):
            columns |= chunk.parse([name]).columns

    def value(name: str, row: int) -> Any:
        return None if columns[name][row] is MISSING else columns[name][row]

    return [{name: value(name, row) for name in names[row] if name in columns} for row in rows if names[row]]
