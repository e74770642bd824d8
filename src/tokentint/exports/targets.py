"""Which files an export or a report may replace."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tokentint.errors import SettingError
from tokentint.mixture.folder import ENTRIES, is_mixture
from tokentint.store import Store
from tokentint.store.format.disk import checksum
from tokentint.store.format.manifest import BUILDS, MANIFEST, MARKER, TOKENIZER
from tokentint.store.provenance import manifest_of
from tokentint.wording import option

_STORE_ENTRIES = (MANIFEST, MARKER, f"{MARKER}.lock", BUILDS, TOKENIZER)
_IS_THE_SOURCE = "is the data that the store was prepared from"
_CHECKSUM_ATTRIBUTE = "user.tokentint.checksum"
"""An extended attribute. Where the file system has those, it shows any later edit of a file."""


def check_target(
    path: Path, stores: Sequence[Store], kind: str, has_our_form: Callable[[Path], bool], force: bool
) -> None:
    """Refuse a path where writing would destroy something. `kind` is "export" or "report"."""
    if _is_part_of_a_store(path, stores):
        raise SettingError(
            f"{path} is part of the store. Choose another name.", code="bad_target", path=str(path)
        )
    if not os.path.exists(path) or is_stream(path):
        return
    if not path.is_file():
        raise SettingError(f"{path} is a folder or a device. Name a file.", code="bad_target", path=str(path))
    if not force and (reason := _reason_to_keep(path, stores, kind, has_our_form)):
        raise _would_overwrite(path, reason)


def check_is_not_source(path: Path, source: str, force: bool) -> None:
    """For a source that the store does not know under this name."""
    if not force and os.path.exists(path) and os.path.exists(source) and path.samefile(source):
        raise _would_overwrite(path, _IS_THE_SOURCE)


def _would_overwrite(path: Path, reason: str) -> SettingError:
    return SettingError(
        f"{path} {reason}, so nothing was written.\n"
        f"Choose another name, or pass {option('force', True)} to replace it.",
        code="would_overwrite",
        path=str(path),
    )


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device such as /dev/null, which is written to and never replaced."""
    return os.path.exists(path) and (path.is_fifo() or path.is_char_device())


def _is_part_of_a_store(path: Path, stores: Sequence[Store]) -> bool:
    """Of any store, since a slip of the hand can name another as easily."""
    given = {Path(os.path.realpath(store.path)) for store in stores}
    for spelling in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
        for part in (spelling, *spelling.parents):
            if part.name in _STORE_ENTRIES and (part.parent in given or os.path.exists(part.parent / MARKER)):
                return True
            if part.name in ENTRIES and is_mixture(part.parent):
                return True
    return False


def _reason_to_keep(
    path: Path, stores: Sequence[Store], kind: str, has_our_form: Callable[[Path], bool]
) -> str | None:
    sources = (source for store in stores for source in _source_paths(store))
    if any(os.path.exists(source) and path.samefile(source) for source in sources):
        return _IS_THE_SOURCE
    status = path.stat()
    if not status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        return "is read-only"
    if not status.st_size:  # As mktemp leaves it.
        return None
    try:
        if noted := _noted_checksum(path):
            return None if noted == checksum(path) else "has been changed since tokentint wrote it"
        return None if has_our_form(path) else f"exists, and does not look like an earlier {kind}"
    except OSError as error:
        return f"exists, and cannot be read ({error.strerror})"


def _source_paths(store: Store) -> list[str]:
    """Relative names count from here, and from the folder in which the store was prepared."""
    manifest = manifest_of(store)
    folders = ["", manifest.inputs.folder] if manifest.inputs else [""]
    return [os.path.join(folder, os.path.expanduser(name)) for folder in folders for name in manifest.sources]


def _noted_checksum(path: Path) -> str | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(path, _CHECKSUM_ATTRIBUTE).decode(errors="replace")
    return None


def note_checksum(path: Path) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(path, _CHECKSUM_ATTRIBUTE, checksum(path).encode())
