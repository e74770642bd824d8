"""A source's bytes, on this machine or in object storage."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from tokentint.core.filesystems import Address, holds_in_time, version_of
from tokentint.sources.explaining import changed


@dataclass(frozen=True)
class RemoteFile:
    """One version of a file on an fsspec file system, read where it lies and not from a copy."""

    address: Address
    """What the user named, which says how to reach the file system."""
    path: str
    size: int
    version: str

    @contextlib.contextmanager
    def system(self) -> Iterator[Any]:
        """The file system. Each has classes of error of its own, and here they become `OSError`."""
        try:
            yield self.address.open()[0]
        except OSError:
            raise
        except Exception as error:
            raise OSError(0, str(error)) from None

    def is_reachable(self) -> bool:
        self.address.open()  # Its imports may be slow, which says nothing about the server.
        return holds_in_time(self.is_current)

    def is_current(self) -> bool:
        with self.system() as system:
            system.invalidate_cache()
            info = system.info(self.path)
        return (info.get("size"), version_of(info)) == (self.size, self.version)


RawFile = str | RemoteFile
"""A local path, or a remote file."""


def open_raw(file: RawFile) -> IO[bytes]:
    if isinstance(file, str):
        return open(file, "rb")
    with file.system() as system:
        # fsspec's own `readline` takes no limit.
        return io.BufferedReader(system.open(file.path, "rb", block_size=2**20))


def read_range(file: RawFile, start: int, size: int) -> bytes:
    """Fewer bytes than `size` only at the file's end."""
    if isinstance(file, str):
        with open(file, "rb") as stream:
            stream.seek(start)
            return stream.read(size)
    stop = min(start + size, file.size)
    with file.system() as system:
        return bytes(system.cat_file(file.path, start=start, end=stop)) if start < stop else b""


def size_of(file: RawFile) -> int:
    return os.path.getsize(file) if isinstance(file, str) else file.size


def stamp_of(file: RawFile, name: str) -> tuple[object, ...]:
    """What two machines see alike only if the same name leads both to the same file. No copy has it."""
    try:
        if isinstance(file, str):
            stat = os.stat(file)
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if file.is_current():
            return file.size, file.version
    except OSError:
        pass
    raise changed(name)
