"""Knowing cheaply that a file is still the one that was hashed."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import xxhash

from tokentint.errors import DataError
from tokentint.sources.chunks.chunk import changed


def hash_file(path: str, name: str) -> str:
    hashed, buffer = xxhash.xxh3_128(), bytearray(2**20)
    try:
        with open(path, "rb", buffering=0) as file:
            while size := file.readinto(buffer):
                hashed.update(memoryview(buffer)[:size])
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}.") from None
    return hashed.hexdigest()


@dataclass(frozen=True)
class Stamp:
    """What the file system says of a file, which any write alters unless it comes in the same clock tick."""

    facts: tuple[int, ...]
    settled: bool
    """The last write was over a tick ago."""

    @classmethod
    def of(cls, path: str, name: str) -> "Stamp":
        try:
            stat = os.stat(path)
        except OSError:
            raise changed(name) from None
        tick = 2 * 10**9 if stat.st_mtime_ns % 10**9 == 0 else 5 * 10**7
        facts = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        return cls(facts, time.time_ns() - stat.st_ctime_ns > tick)


class Watch:
    """Start one before reading a file, and `check` it after. A file that is only touched passes."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name
        self._stamp = Stamp.of(path, name)

    def check(self, same_content: Callable[[], bool]) -> None:
        now = Stamp.of(self.path, self.name)
        if now.facts != self._stamp.facts or not self._stamp.settled:
            if now.facts[0] != self._stamp.facts[0] or not same_content():
                raise changed(self.name)
            self._stamp = now
