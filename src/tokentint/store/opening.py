"""Opening a store, and checking it."""

import os
import tempfile
from pathlib import Path

from tokentint.errors import StoreError
from tokentint.store.format.disk import checksum
from tokentint.store.format.manifest import BUILDS, Manifest, build_folder, read_manifest, shard_name
from tokentint.store.format.shard import Shard
from tokentint.store.store import Store


def is_remote(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a prepared store. One at a URL such as `s3://bucket/store` is first copied to the cache."""
    if is_remote(path):
        from tokentint.store.remote import RemoteStore

        return RemoteStore(str(path)).open()
    folder = Path(os.path.expanduser(path)).absolute()
    manifest = read_manifest(folder)
    while True:
        try:
            return Store(folder, manifest)
        except FileNotFoundError as error:
            # A rebuild may have replaced this build since we read the manifest.
            newer = read_manifest(folder)
            if newer.key == manifest.key:
                raise StoreError(
                    f"{folder} is damaged: {error.filename} is missing.\n"
                    "Run the same tokentint prepare command again to mend the store."
                ) from None
            manifest = newer


def damage(store: Path, manifest: Manifest) -> dict[str, str]:
    """What is wrong with each damaged file of a build. Reads every byte."""
    folder = build_folder(store, manifest.key)
    found = {}
    for name, expected in checksums(manifest).items():
        try:
            path = folder / name
            if (checksum(path) if name in manifest.files else Shard.read_checked(path).checksum) != expected:
                found[name] = "it is not the file that the manifest lists"
        except OSError as error:
            found[name] = "it is missing" if isinstance(error, FileNotFoundError) else str(error.strerror)
        except ValueError as error:
            found[name] = str(error)
    return found


def checksums(manifest: Manifest) -> dict[str, str]:
    """Every file of the build, by its name within it."""
    return {shard_name(n): entry.checksum for n, entry in enumerate(manifest.shards)} | manifest.files


def verify_store(path: str | os.PathLike[str]) -> Manifest:
    """The store's manifest, or a `StoreError` that lists every damaged file."""
    if is_remote(path):
        from tokentint.store.remote import RemoteStore

        with tempfile.TemporaryDirectory() as scratch:
            manifest, found = RemoteStore(str(path)).damage(Path(scratch))
    else:
        folder = Path(os.path.expanduser(path))
        manifest = read_manifest(folder)
        found = damage(folder, manifest)
    if found:
        listed = "".join(f"  {BUILDS}/{manifest.key}/{name}: {problem}\n" for name, problem in found.items())
        raise StoreError(
            f"{path} is damaged:\n{listed}Run the same tokentint prepare command again to remake these."
        )
    return manifest
