"""Knowing cheaply that a file is still the one that was hashed."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence

import xxhash

from tokentint.sources.chunks.raw_file import RawFile, open_raw, stamp_of
from tokentint.sources.explaining import changed, unreadable


def hash_stretches(
    file: RawFile, name: str, stretches: Sequence[tuple[int, int]], *, whole: bool = True
) -> tuple[str, list[str]]:
    """In one pass, the hash of a file and of each stretch. Without `whole`, only the stretches are read."""
    hashed, hashes = xxhash.xxh3_128(), [xxhash.xxh3_128() for _ in stretches]
    waiting = deque(sorted(range(len(stretches)), key=stretches.__getitem__))
    begun: list[int] = []
    at = 0 if whole else min(stretches)[0]
    try:
        with open_raw(file) as stream:
            stream.seek(at)
            while (whole or waiting or begun) and (data := memoryview(stream.read(2**20))):
                hashed.update(data)
                while waiting and stretches[waiting[0]][0] < at + len(data):
                    begun.append(waiting.popleft())
                for number in begun:
                    start, stop = stretches[number]
                    hashes[number].update(data[max(start - at, 0) : max(stop - at, 0)])
                at += len(data)
                begun = [number for number in begun if stretches[number][1] > at]
    except OSError as error:
        raise unreadable(name, error) from None
    return hashed.hexdigest(), [each.hexdigest() for each in hashes]


class Watch:
    """Start one before reading a file, and `check` it after. A file that is only touched passes."""

    def __init__(self, path: RawFile, name: str) -> None:
        self.path, self.name = path, name
        self._stamp, self._is_settled = self._stat()

    def _stat(self) -> tuple[tuple[object, ...], bool]:
        """The file's size, times and inode, and whether the last write was over a clock tick ago.

        A write within the same tick as the last one may leave all of these as they were.
        A remote file has a version, which must stay the same.
        """
        if not isinstance(self.path, str):
            return stamp_of(self.path, self.name), True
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
    watch, content = Watch(path, name), hash_stretches(path, name, [])[0]
    return content, lambda: watch.check(lambda: hash_stretches(path, name, [])[0] == content)
