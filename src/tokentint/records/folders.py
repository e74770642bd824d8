"""Listing a folder of data, without the stores in it."""

import functools
import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokentint.errors import DataError
from tokentint.records.columns import listed, quoted
from tokentint.records.options import ReadOptions
from tokentint.records.splits import choose_files

_MARKER = ".tokentint"
"""The file that a store has even before it has a manifest."""


def _is_manifest(head: bytes) -> bool:
    return b'"format"' in head and b"tokentint" in head


def _head(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(2**16)
    except OSError:
        return b""


def outside_stores(paths: list[str]) -> list[str]:
    """The local files that lie in no store."""

    @functools.cache
    def is_store(folder: Path) -> bool:
        return os.path.isfile(folder / _MARKER) or _is_manifest(_head(folder / "manifest.json"))

    return [path for path in paths if not any(map(is_store, Path(os.path.abspath(path)).parents))]


def without_stores(paths: list[str], head: Callable[[str], bytes], where: str) -> tuple[list[str], list[str]]:
    """The relative `paths` that lie in no store, and a warning. `head` gives a file's first bytes."""
    manifests = [path for path in paths if posixpath.basename(path) == "manifest.json"]
    signs = [path for path in paths if posixpath.basename(path) == _MARKER]
    signs += [path for path in manifests if _is_manifest(head(path))]
    stores = sorted(set(map(posixpath.dirname, signs)))
    if "" in stores:
        raise DataError(
            f"{where} is a prepared store, not data to prepare.\nUse it with show, stats or tt.open."
        )
    inside = tuple(f"{store}/" for store in stores)
    warnings = [f"{where}: left out the prepared store {listed(stores)}."] if stores else []
    return [path for path in paths if not path.startswith(inside)], warnings


def read_card(readme: bytes) -> Any:
    """The YAML at the top of a data set's README, if it declares configurations."""
    top = re.match(rb"(?s)(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---", readme)
    if not top or b"configs" not in top[1]:
        return None
    import yaml

    try:
        return yaml.safe_load(top[1])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DataError(
            f"The YAML in the data set's README.md is not valid: {quoted(error, 200)}.\nMend it."
        ) from None


def folder_files(folder: str, options: ReadOptions) -> tuple[list[str], list[str]]:
    """The paths to read in a local folder and below it, and warnings."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.")

    root, paths, seen = Path(folder), [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [Path(parent, name).relative_to(root).as_posix() for name in files]
    paths, warnings = without_stores(paths, lambda path: _head(root / path), folder)
    card = read_card((root / "README.md").read_bytes()) if _head(root / "README.md") else None
    chosen, more = choose_files(paths, card, options, folder)
    return [os.path.join(folder, path) for path in chosen], warnings + more
