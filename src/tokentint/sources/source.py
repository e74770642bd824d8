"""Everything that the user named, as one sequence of records."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any, Self

from tokentint.config.preparing import BuildSettings, ReadSettings, RecipeSettings
from tokentint.core.progress import Progress
from tokentint.core.records import MISSING
from tokentint.errors import DataError
from tokentint.sources.chunks.chunk import (
    SAMPLE_ROWS,
    Chunk,
    Head,
    SampleRows,
    SourcePart,
    chunk_bytes,
    digest_of,
)
from tokentint.sources.chunks.class_labels import with_classes
from tokentint.sources.chunks.column_names import is_collection
from tokentint.sources.explaining import listed, quoted
from tokentint.sources.find.locate import locate
from tokentint.sources.formats.detect import open_file
from tokentint.sources.reshaping.linked_rows import with_linked_rows_joined
from tokentint.sources.splits import same_split, split_of
from tokentint.wording import option

_DIGEST_PREFIX = 1
"""Part of every old store's key, so it never changes. If bytes come to be read otherwise, raise `RULES`."""

_SAMPLE_FIELDS = 500


class Source:
    """Made by `open_source`. Close it, or use it in a `with` block, to free its temporary files."""

    def __init__(
        self,
        parts: list[SourcePart],
        warnings: list[str],
        stack: contextlib.ExitStack,
        samples: list[SampleRows] | None = None,
    ) -> None:
        self._parts, self._stack, self._samples = parts, stack, samples
        self.names = [part.name for part in parts]
        self.size = sum(part.size for part in parts)
        """The sum of its chunks' sizes."""
        self.digest = digest_of(_DIGEST_PREFIX, chunk_bytes(), [part.digest for part in parts])
        """Covers the content and all that decides how it is read: no name, path or time."""
        self.class_names = [part.class_names for part in parts]
        """What each file or object calls its classes. `digest` may not cover that."""
        self.warnings = warnings + [warning for part in parts for warning in part.warnings]
        """What was guessed or left out."""

    def samples(self) -> list[SampleRows]:
        """The first few readable records of each file."""
        return self._samples or [*map(_samples, self._parts)]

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
        """The number of records, the unreadable ones too. A text file is parsed to count them."""
        uncounted = (chunk for part in self._parts if part.count is None for chunk in part.chunks())
        return sum(part.count or 0 for part in self._parts) + sum(chunk.count() for chunk in uncounted)

    def check_unchanged(self) -> None:
        """Raise a `DataError` if a file has changed since it was hashed."""
        for part in self._parts:
            part.check()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _samples(part: SourcePart) -> list[dict[str, Any]]:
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


def _listed_sources(sources: Any) -> list[Any]:
    """`sources` as a list of paths and collections. Dicts, in a list or any iterable, are one collection."""
    if isinstance(sources, Iterator) and not hasattr(sources, "read"):
        first = list(itertools.islice(sources, 1))
        whole = itertools.chain(first, sources)
        return list(whole) if first and isinstance(first[0], os.PathLike) else [whole]
    is_list = isinstance(sources, list | tuple) and len(sources) > 0
    if is_list and all(isinstance(each, str | os.PathLike) or is_collection(each) for each in sources):
        return list(sources)
    return [sources]


def open_source(
    sources: Any, options: ReadSettings | None = None, progress: Progress | None = None
) -> Source:
    """Find, download and hash `sources`.

    They are a path, glob, URL, hub name or `flan:`, or a list of those; any iterable of dicts; or a data
    set or table in memory.

    >>> with open_source([{"Text ": "moss", "tag": None}, {"text": "fern"}]) as source:
    ...     [chunk.read(["text"]).columns for chunk in source.chunks()]
    [{'text': ['moss', 'fern']}]
    """
    options, size = options or ReadSettings(), chunk_bytes()
    parts: list[SourcePart] = []
    warnings: list[str] = []
    with contextlib.ExitStack() as stack:
        for source in _listed_sources(sources):
            if not isinstance(source, str | os.PathLike):
                from tokentint.sources.formats.in_memory import open_in_memory

                parts.append(open_in_memory(source, options, size, stack))
                continue
            located = locate(os.fsdecode(source), options, progress)
            warnings += located.warnings
            for name, path in located.files.items():
                part = open_file(os.path.abspath(path), name, options, size, stack)
                parts.append(replace(part, has_split=True) if located.has_splits else part)
        if options.split is not None:
            parts = _in_split(parts, options.split, warnings)
        if options.transform is not None:
            parts = _transformed(parts, options, size, stack)
        parts, samples = with_classes(parts), None
        if isinstance(options, RecipeSettings):
            parts, samples = _with_conversations(parts, options, size, stack)
        return Source(parts, warnings, stack.pop_all(), samples)


def _transformed(
    parts: list[SourcePart], options: ReadSettings, size: int, stack: contextlib.ExitStack
) -> list[SourcePart]:
    from tokentint.sources.reshaping.transform import Transformer, load_transform

    function = load_transform(options.transform) if isinstance(options.transform, str) else options.transform
    assert function is not None
    # With a fraction, it is not yet known whether a record that fails will be wanted.
    stops = isinstance(options, BuildSettings) and options.on_error == "stop" and options.fraction is None
    transformer = Transformer(function, options.limit, stops)
    parts = [transformer.transformed(part, size, stack) for part in parts]
    transformer.check_anything_is_left()
    return parts


def _with_conversations(
    parts: list[SourcePart], settings: RecipeSettings, size: int, stack: contextlib.ExitStack
) -> tuple[list[SourcePart], list[SampleRows]]:
    """The parts once any linked rows are joined, and a sample of each."""
    samples = [*map(_samples, parts)]
    joined = with_linked_rows_joined(parts, samples, settings, size, stack)
    return joined, [
        sample if after is before else _samples(after)
        for before, after, sample in zip(parts, joined, samples, strict=True)
    ]


def _split_of_file(path: PurePath, asked: str) -> str:
    """A folder that is called after a split beats a word in the file's name, but not the whole name.

    >>> paths = ("test/held_out_from_train.jsonl", "data/my_test.csv", "training/test.csv", "data/a.csv")
    >>> [_split_of_file(PurePath(path), "train") for path in paths]
    ['test', 'test', 'test', 'train']
    """
    for name in (path.name.partition(".")[0], path.parent.name):
        if same_split(name, asked) or same_split(name, split_of(name)):
            return name
    return split_of(path.name, asked) or "train"


def _in_split(parts: list[SourcePart], split: str, warnings: list[str]) -> list[SourcePart]:
    """Apply a split to files that were named one by one. One whose name gives none is for training."""
    kept, others = list[SourcePart](), list[SourcePart]()
    for part in parts:
        named = _split_of_file(PurePath(part.name), split)
        (kept if part.has_split or same_split(named, split) else others).append(part)
    names = listed([part.name for part in others], 5)
    if not kept:
        way_out = f"Leave out {option('split')} to read all of it, or name the folder that holds the splits."
        message = f"There is no split {quoted(split)} in {names}.\n{way_out}"
        raise DataError(message, code="unknown_split", source=others[0].name, name=split, choices=[])
    if others:
        warnings.append(f"Left out {names}, as not of the split {quoted(split)}.")
    return kept
