"""Opening a store, and checking it."""

import os
from pathlib import Path

from tokentint.errors import StoreError
from tokentint.store.checking import command_that_made, damage, damaged
from tokentint.store.format.manifest import BUILDS, Manifest, read_manifest
from tokentint.store.store import Store


def is_remote(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a prepared store. One at a URL such as `s3://bucket/store` is copied to the cache as it is read.

    For example::

        store = tokentint.open("prepared")
        print(len(store), store[0].text)
    """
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
                raise damaged(folder, f"{error.filename} is missing") from None
            manifest = newer


def verify_store(path: str | os.PathLike[str]) -> Manifest:
    """The store's manifest, or a `StoreError` that lists every damaged file."""
    if is_remote(path):
        from tokentint.store.remote import RemoteStore

        manifest, problems = RemoteStore(str(path)).damage()
        command = "tokentint prepare"
    else:
        folder = Path(os.path.expanduser(path))
        manifest = read_manifest(folder)
        problems, command = damage(folder, manifest), command_that_made(folder)
    if problems:
        listed = "".join(
            f"  {BUILDS}/{manifest.key}/{name}: {problem}\n" for name, problem in problems.items()
        )
        raise StoreError(
            f"{path} is damaged:\n{listed}Run the same {command} command again to remake these.",
            code="store_damaged",
            path=str(path),
        )
    return manifest
