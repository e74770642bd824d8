"""Chunks of a source that can be read only once, kept in a temporary file that has no name."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator

import msgspec
import xxhash

from tokentint.core import limits
from tokentint.sources.chunks.chunk import Chunk, SourcePart, digest_of
from tokentint.sources.explaining import source_error, too_large


def packed_blocks(name: str, rows: Iterable[bytes], size: int) -> Iterator[tuple[bytes, int]]:
    """Encoded rows as MessagePack lists of about `size` bytes, each with its length."""
    held: list[bytes] = []
    filled = 0
    for number, data in enumerate(rows, 1):
        if len(data) > limits.RECORD_BYTES:
            raise too_large(name, f"record {number}")
        held.append(data)
        filled += len(data)
        if filled >= size:
            yield msgspec.msgpack.encode(held), len(held)
            held, filled = [], 0
    if held:
        yield msgspec.msgpack.encode(held), len(held)


def spool(
    name: str,
    blocks: Iterable[tuple[bytes, int]],
    chunk: Callable[[bytes, int], Chunk],
    stack: contextlib.ExitStack,
) -> SourcePart:
    """Keep `blocks`, each with its count of records, until `stack` closes or the process dies.

    `chunk` makes one from its bytes and the number of records before it.
    """
    file, lock = stack.enter_context(tempfile.TemporaryFile(buffering=0)), threading.Lock()  # noqa: SIM115
    index, hashed, size, count = [], xxhash.xxh3_128(), 0, 0
    for data, rows in blocks:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            fault = f"cannot be copied to {tempfile.gettempdir()}: {error.strerror}."
            way_out = "Make room there, or set TMPDIR to another folder."
            raise source_error("cannot_save", name, f"{fault}\n{way_out}") from None
        hashed.update(data)
        index.append((size, len(data), count))
        size, count = size + len(data), count + rows

    def chunks() -> Iterator[Chunk]:
        for start, length, before in index:
            with lock:
                file.seek(start)
                data = file.read(length)
            yield chunk(data, before)

    return SourcePart(name, size, digest_of(hashed.hexdigest(), index), chunks, count=count)
