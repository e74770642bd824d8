"""Knowing cheaply that a file is still the one that was hashed."""

import os
import time
from collections.abc import Callable

import xxhash

from tokentint.sources.explaining import changed, unreadable


def _hash_file(path: str, name: str) -> str:
    hashed, buffer = xxhash.xxh3_128(), bytearray(2**20)
    try:
        with open(path, "rb", buffering=0) as file:
            while size := file.readinto(buffer):
                hashed.update(memoryview(buffer)[:size])
    except OSError as error:
        raise unreadable(name, error) from None
    return hashed.hexdigest()


class Watch:
    """Start one before reading a file, and `check` it after. A file that is only touched passes."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name
        self._stamp, self._is_settled = self._stat()

    def _stat(self) -> tuple[tuple[int, ...], bool]:
        """The file's size, times and inode, and whether the last write was over a clock tick ago.

        A write within the same tick as the last one may leave all of these as they were.
        """
        try:
            stat = os.stat(self.path)
        except OSError:
            raise changed(self.name) from None
        tick = 2 * 10**9 if stat.st_mtime_ns % 10**9 == 0 else 5 * 10**7
        stamp = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        return stamp, time.time_ns() - stat.st_ctime_ns > tick

    def check(self, same_content: Callable[[], bool]) -> None:
        stamp, is_settled = self._stat()
        if stamp != self._stamp or not self._is_settled:
            if stamp[0] != self._stamp[0] or not same_content():
                raise changed(self.name)
            self._stamp, self._is_settled = stamp, is_settled


def hash_and_watch(path: str, name: str) -> tuple[str, Callable[[], None]]:
    """A file's hash, and a function that raises a `DataError` if the file no longer has it."""
    watch, content = Watch(path, name), _hash_file(path, name)
    return content, lambda: watch.check(lambda: _hash_file(path, name) == content)
