"""Stores on S3 or any fsspec file system. Each is made in, and read from, a copy in the local cache."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from tokentint.core.filesystems import advice_for, files_among, has_buckets, open_filesystem, version_of
from tokentint.core.user_cache import cache_folder
from tokentint.errors import StoreError, TokentintError
from tokentint.store import writing
from tokentint.store.checking import checksums, damage, damaged
from tokentint.store.format import disk
from tokentint.store.format.manifest import (
    BUILDS,
    MANIFEST,
    MARKER,
    Manifest,
    build_folder,
    decode_manifest,
    encode_manifest,
)
from tokentint.store.store import Store

_TRANSFERS = 8


class RemoteStore:
    """A store's URL, with its copy in the cache. A build is uploaded before the manifest that names it."""

    def __init__(self, url: str, progress: Callable[[str, int, int | None], None] = lambda *_: None) -> None:
        self.url, self._progress = url.rstrip("/"), progress
        with self._explained():
            self._files, self._root = open_filesystem(self.url)
        self.cache = (cache_folder("remote-stores") / xxhash.xxh3_64_hexdigest(self.url.encode())).absolute()

    def open(self) -> Store:
        manifest = self._manifest()
        while True:
            try:
                return self._cached(manifest)
            except StoreError:
                # A rebuild may have removed this build while we were copying it.
                newer = self._manifest()
                if newer.key == manifest.key:
                    raise
                manifest = newer

    def holds(self, key: str) -> bool:
        """Whether this build is there, whole, and now in the cache too. Refuses a foreign folder."""
        with self._explained():
            names = self._names()
            if not names:
                self._require_bucket()
            data = self._files.cat_file(f"{self._root}/{MANIFEST}") if MANIFEST in names else b""
        writing.refuse_foreign(self.url, names, data)
        try:
            manifest = decode_manifest(data, self.url)
            if manifest.key != key:
                return False
            self._cached(manifest)
        except StoreError:
            return False
        path, versions = self._stamp(manifest)
        return path.exists() and path.read_bytes() == versions

    def upload(self, manifest: Manifest) -> None:
        """Copy the cached build, then the manifest, then remove older builds."""
        files, root, folder = self._files, self._root, build_folder(self.cache, manifest.key)
        with self._explained():
            if not has_buckets(self.url):
                files.makedirs(f"{root}/{BUILDS}/{manifest.key}/tokenizer", exist_ok=True)
            files.pipe_file(f"{root}/{MARKER}", b"")
            self._each(
                "Uploading",
                list(checksums(manifest)),
                lambda name: files.put_file(str(folder / name), self._path(manifest, name)),
                folder,
            )
            self._note_copied(manifest)
            partial = f"{root}/{MANIFEST}.{os.getpid()}{disk.PARTIAL}"
            previous = self._published_key()
            files.pipe_file(partial, encode_manifest(manifest))
            files.mv(partial, f"{root}/{MANIFEST}")
            # There is no lock here, so another build may be one that is still on its way up.
            if previous not in (None, manifest.key) and self._published_key() == manifest.key:
                with contextlib.suppress(FileNotFoundError):
                    files.rm(f"{root}/{BUILDS}/{previous}", recursive=True)

    def damage(self, scratch: Path) -> tuple[Manifest, dict[str, str]]:
        """Check the remote files themselves, by copying them afresh into an empty folder."""
        manifest = self._manifest()
        self._download(manifest, scratch, list(checksums(manifest)))
        return manifest, damage(scratch, manifest)

    def _cached(self, manifest: Manifest) -> Store:
        with writing.claim(self.cache):
            if writing.finished_build(self.cache, manifest.key) is None:
                self._download(manifest, self.cache, list(damage(self.cache, manifest)))
                for name, problem in damage(self.cache, manifest).items():
                    raise damaged(self.url, f"{name}: {problem}")
                self._note_copied(manifest)
                writing.publish(self.cache, manifest)
            return Store(self.cache, manifest, url=self.url)

    def _download(self, manifest: Manifest, store: Path, names: list[str]) -> None:
        folder = writing.start_build(store, manifest.key)

        def fetch(name: str) -> None:
            with self._explained():
                try:
                    data = self._files.cat_file(self._path(manifest, name))
                except FileNotFoundError:
                    return
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            disk.write_atomically(folder / name, [data])

        self._each("Downloading the store", names, fetch, folder)

    def _each(self, label: str, names: list[str], transfer: Callable[[str], None], folder: Path) -> None:
        done = 0
        with ThreadPoolExecutor(_TRANSFERS) as threads:
            for name, _ in zip(names, threads.map(transfer, names), strict=True):
                done += (folder / name).stat().st_size if (folder / name).exists() else 0
                self._progress(label, done, None)

    def _stamp(self, manifest: Manifest) -> tuple[Path, bytes]:
        """Where to note how the remote build looked when it was copied, and how it looks now."""
        with self._explained():
            self._files.invalidate_cache()
            files = self._files.find(f"{self._root}/{BUILDS}/{manifest.key}", detail=True)
        versions = sorted((path, info.get("size"), version_of(info)) for path, info in files.items())
        return build_folder(self.cache, manifest.key) / "remote.json", msgspec.json.encode(versions)

    def _note_copied(self, manifest: Manifest) -> None:
        path, versions = self._stamp(manifest)
        disk.write_atomically(path, [versions])

    def _manifest(self) -> Manifest:
        with self._explained():
            self._files.invalidate_cache()
            try:
                data = self._files.cat_file(f"{self._root}/{MANIFEST}")
            except FileNotFoundError:
                raise StoreError(
                    f"There is no finished tokentint store at {self.url}.\n"
                    f"Check the address, or make one with: tokentint prepare DATA ... --out {self.url}",
                    code="store_not_found",
                    path=self.url,
                ) from None
        return decode_manifest(data, self.url)

    def _published_key(self) -> str | None:
        try:
            return self._manifest().key
        except StoreError:
            return None

    def _names(self) -> list[str]:
        """What the store's folder holds. Markers of empty folders are nothing."""
        self._files.invalidate_cache()
        try:
            entries = {entry["name"]: entry for entry in self._files.ls(self._root, detail=True)}
        except FileNotFoundError:
            return []
        folders = [path for path, entry in entries.items() if entry["type"] == "directory"]
        folders = [path for path in folders if path.strip("/") != self._root.strip("/")]
        names = [path.rstrip("/").rpartition("/")[2] for path in files_among(entries) + folders]
        if len(names) == len(folders) and not files_among(self._files.find(self._root, detail=True)):
            return []
        return names

    def _require_bucket(self) -> None:
        """Stop before the work is done, and not at the upload."""
        bucket = self._root.strip("/").partition("/")[0]
        if not has_buckets(self.url) or self._files.exists(bucket):
            return
        try:
            with contextlib.suppress(PermissionError):  # One may have rights to a part of a bucket only.
                self._files.ls(bucket)
        except FileNotFoundError:
            raise StoreError(
                f'Cannot write {self.url}: there is no bucket "{bucket}".\nCheck its name, or create it.',
                code="cannot_write",
                path=self.url,
            ) from None

    def _path(self, manifest: Manifest, name: str) -> str:
        return f"{self._root}/{BUILDS}/{manifest.key}/{name}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TokentintError:
            raise
        except Exception as error:
            raise StoreError(
                f"Cannot reach {self.url}: {error}\n{advice_for(self.url, error)}",
                code="store_unreadable",
                path=self.url,
            ) from error
