"""A build's folder that workers on other machines may be able to write to."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokentint.core.filesystems import holds_in_time
from tokentint.errors import StoreError
from tokentint.store.format import disk
from tokentint.store.format.remote_build import RemoteBuild, claim_remote


@dataclass(frozen=True)
class SharedFolder:
    folder: Path
    remote: RemoteBuild | None
    """If there is one, shards go there and not to `folder`."""
    probe: str
    """A file that the caller has just put there. Whoever sees it has the same folder, and no namesake."""

    def is_reachable(self) -> bool:
        return _sees_probe(self)

    def write(self, name: str, data: bytes) -> None:
        if self.remote:
            self.remote.write(name, data)
        else:
            disk.write_atomically(self.folder / name, [data])


@functools.lru_cache(maxsize=4)
def _sees_probe(shared: SharedFolder) -> bool:
    if remote := shared.remote:
        with contextlib.suppress(Exception):
            remote.store.open()  # Its imports may be slow, which says nothing about the server.
        return holds_in_time(lambda: remote.read(shared.probe) is not None)
    return holds_in_time((shared.folder / shared.probe).exists)


@contextlib.contextmanager
def offered(folder: Path, remote: RemoteBuild | None) -> Iterator[SharedFolder]:
    shared = SharedFolder(folder, remote, f"probe.{uuid.uuid4().hex}{disk.PARTIAL}")
    if remote:
        claim_remote(remote.store)
    shared.write(shared.probe, b"probe")
    try:
        yield shared
    finally:
        if remote:
            with contextlib.suppress(StoreError):
                remote.remove(shared.probe)
        for leftover in folder.glob(f"*{disk.PARTIAL}"):  # The probe, and what a killed worker was writing.
            if leftover.is_file():
                leftover.unlink(missing_ok=True)
