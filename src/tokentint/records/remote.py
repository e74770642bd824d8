"""Files on S3 or any other fsspec file system, copied here and kept while they are current."""

import functools
import glob
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tokentint.errors import DataError
from tokentint.filesystems import advice_for, open_filesystem, version_of
from tokentint.records.chunk import changed, digest_of
from tokentint.records.columns import quoted
from tokentint.records.download import Interrupted, fetch_once, shown, target_for, with_retries
from tokentint.records.folders import read_card, without_stores
from tokentint.records.options import Progress, ReadOptions
from tokentint.records.splits import choose_files

_BLOCK = 8 * 2**20


def remote_files(
    url: str, options: ReadOptions, progress: Progress | None
) -> tuple[dict[str, str], list[str], bool]:
    """Local copies by display name, warnings, and whether `url` is a folder."""
    try:
        try:
            return _copies(url, options, progress)
        except Exception as error:
            if type(error).__name__ != "NoCredentialsError":
                raise
            return _copies(url, options, progress, anon=True)
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{shown(url)} does not exist.\nCheck the address.") from None
    except Exception as error:
        raise DataError(
            f"{shown(url)} cannot be read: {quoted(error, 200)}.\n{advice_for(url, error)}"
        ) from None


def _copies(
    url: str, options: ReadOptions, progress: Progress | None, **settings: Any
) -> tuple[dict[str, str], list[str], bool]:
    system, root = open_filesystem(url, **settings)
    system.invalidate_cache()
    warnings: list[str] = []
    folder = not glob.has_magic(root) and system.isdir(root)
    if folder:
        root = root.rstrip("/")
        found = {
            posixpath.relpath(f"/{path}", f"/{root}".replace("//", "/")): path for path in system.find(root)
        }
        names, warnings = without_stores(
            list(found), lambda name: system.head(found[name], 2**16), shown(url)
        )
        card = read_card(system.cat_file(found["README.md"])) if "README.md" in found else None
        names, more = choose_files(names, card, options, shown(url))
        paths, warnings = [found[name] for name in names], warnings + more
    elif glob.has_magic(root):
        paths = sorted(
            path for path, info in system.glob(root, detail=True).items() if info["type"] == "file"
        )
        if not paths:
            raise DataError(f"No file matches {url}.\nCheck the pattern.")
    else:
        paths = [root]
    copies = {
        system.unstrip_protocol(path): str(_copy(system, path, url, options, progress)) for path in paths
    }
    return copies, warnings, folder


def _version(system: Any, path: str) -> tuple[int | None, str]:
    system.invalidate_cache()
    info = system.info(path)
    return info.get("size"), version_of(info)


def _copy(system: Any, path: str, url: str, options: ReadOptions, progress: Progress | None) -> Path:
    name, (size, version) = system.unstrip_protocol(path), _version(system, path)

    def attempt(file: IO[bytes]) -> None:
        file.seek(0)
        file.truncate()
        for data in _blocks(system, path):
            file.write(data)
            if progress:
                progress(posixpath.basename(path), file.tell(), size)
        if _version(system, path) != (size, version):
            raise changed(name)
        if size is not None and file.tell() != size:
            raise Interrupted(f"{file.tell():,} of {size:,} bytes arrived")

    # A file system that tells no version gives no grounds to trust an earlier copy.
    origin = (name, size, version or os.urandom(8))
    # The host is part of the address in some URLs, and no part of the path.
    target = target_for(f"{digest_of(shown(url).split('/')[:3])}/{name}", options)
    return fetch_once(target, origin, lambda file: with_retries(functools.partial(attempt, file), name))


def _blocks(system: Any, path: str) -> Iterator[bytes]:
    try:
        with system.open(path, "rb") as stream:
            while data := stream.read(_BLOCK):
                yield data
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"{path} cannot be read: {quoted(error, 200)}.\nCheck your credentials.") from None
    except Exception as error:
        raise Interrupted(quoted(error, 200)) from None
