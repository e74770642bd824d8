"""Chunks of a source that can be read only once, kept in a temporary file that has no name."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator

import xxhash

from tokentint.errors import DataError
from tokentint.records.chunk import Chunk, Part, digest_of


def spool(
    name: str,
    blocks: Iterable[tuple[bytes, int]],
    chunk: Callable[[str, int, bytes, int], Chunk],
    stack: contextlib.ExitStack,
) -> Part:
    """Keep `blocks`, each with its count of records, until `stack` closes or the process dies.

    `chunk` makes one from its source's name, its size, its bytes and the number of records before it.
    """
    file, lock = stack.enter_context(tempfile.TemporaryFile(buffering=0)), threading.Lock()  # noqa: SIM115
    index, hashed, size, count = [], xxhash.xxh3_128(), 0, 0
    for data, rows in blocks:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            raise DataError(
                f"{name} cannot be copied to {tempfile.gettempdir()}: {error.strerror}.\n"
                "Make room there, or set TMPDIR to another folder."
            ) from None
        hashed.update(data)
        index.append((size, len(data), count))
        size, count = size + len(data), count + rows

    def chunks() -> Iterator[Chunk]:
        for start, length, before in index:
            with lock:
                file.seek(start)
                data = file.read(length)
            yield chunk(name, length, data, before)

    return Part(name, size, digest_of(hashed.hexdigest(), index), chunks, count=count)
