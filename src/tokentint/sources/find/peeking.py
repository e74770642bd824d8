"""A first look into files, to decide which others are worth reading or downloading."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from tokentint.config.preparing import ReadSettings
from tokentint.errors import DataError
from tokentint.sources.chunks.chunk import SAMPLE_ROWS, Chunk, chunk_bytes
from tokentint.sources.formats.detect import open_file


@contextlib.contextmanager
def _chunks(path: str, name: str, options: ReadSettings) -> Iterator[Iterator[Chunk]]:
    with contextlib.ExitStack() as stack:
        yield iter(open_file(os.path.abspath(path), name, options, chunk_bytes(), stack).chunks())


def columns_of(path: str, options: ReadSettings) -> set[str]:
    """The columns of a file's first records, in lower case. A file that cannot be read has none."""
    with contextlib.suppress(DataError), _chunks(path, path, options) as chunks:
        for chunk in itertools.islice(chunks, 100):
            records = chunk.read(())
            rows = [row for row in range(min(records.count, SAMPLE_ROWS)) if row not in records.problems]
            if rows:
                return {name.strip().lower() for row in rows for name in records.names(row)}
    return set()


def fetch_enough(
    names: Sequence[str], fetch: Callable[[str], str], is_here: Callable[[str], bool], options: ReadSettings
) -> dict[str, str]:
    """The local paths of as many of the first files as `options.limit` needs.

    Where all were downloaded before, all are given, so that a store made from them all is still reused.
    """
    if options.limit is None or len(names) == 1 or all(map(is_here, names)):
        return {name: fetch(name) for name in names}
    paths, wanted = {}, options.limit
    for name in names:
        paths[name] = fetch(name)
        with _chunks(paths[name], name, options) as chunks:
            for chunk in chunks:
                wanted -= chunk.count()
                if wanted <= 0:
                    return paths
    return paths
