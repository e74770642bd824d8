"""Reading on where the last chunk ended, in a source that can only be decoded from its start."""

import os
import threading
from collections.abc import Callable, Generator, Hashable

Decoder = Generator[bytes, tuple[int, int], None]
"""It is sent the start and the size of each stretch, in rising order, and yields that stretch."""


class _Cursor(threading.local):
    """One open decoder for each thread, so that chunks in order take one pass, and any order is right."""

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        self._decoder: Decoder | None = None
        self._stream: Hashable = None
        self._start, self._size, self._data = 0, 0, b""

    def read(self, stream: Hashable, start: int, size: int, decode: Callable[[], Decoder]) -> bytes:
        stream = os.getpid(), stream  # A forked process shares its parent's offset in an open file.
        if (stream, start, size) == (self._stream, self._start, self._size):
            return self._data
        decoder = self._decoder if stream == self._stream and start >= self._start + self._size else None
        self.close()
        if decoder is None:
            decoder = decode()
            next(decoder)
        data = decoder.send((start, size))
        self._decoder, self._stream, self._start, self._size, self._data = decoder, stream, start, size, data
        return data


CURSOR = _Cursor()
