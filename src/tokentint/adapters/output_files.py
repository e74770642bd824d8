"""Writing an export or a report, so that each file is whole or is as it was."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from tokentint.adapters.targets import is_stream, note_checksum
from tokentint.errors import SettingError
from tokentint.store.disk import PARTIAL


@contextlib.contextmanager
def whole_or_absent(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Files that take their names together, in order, once all of them are written and synced.

    A symbolic link is followed and stays. Another hard link to a replaced file keeps the old content.
    """
    finals = [Path(os.path.realpath(path)) for path in paths if not is_stream(path)]
    if len(set(finals)) < len(finals):
        twice = next(final for final in finals if finals.count(final) > 1)
        raise SettingError(f"Links lead two of the files to {twice}. Choose another name.")
    partials = {final: final.with_name(f"{final.name}.{os.getpid()}{PARTIAL}") for final in finals}
    try:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(_open(path, partials)) for path in paths]
        # A crash among the renames must not leave new files beside old ones that no longer match.
        for final in finals[1:]:
            final.unlink(missing_ok=True)
        for final, partial in partials.items():
            partial.replace(final)
    finally:
        _remove(partials)


def _remove(partials: dict[Path, Path]) -> None:
    for partial in partials.values():
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _open(path: Path, partials: dict[Path, Path]) -> Iterator[BinaryIO]:
    if is_stream(path):
        with path.open("wb") as stream:
            yield stream
        return
    final = Path(os.path.realpath(path))
    partial = partials[final]
    try:
        replaced = final.stat()
    except FileNotFoundError:
        replaced = None
    # The successor of a private file is private from its first byte.
    mode = 0o666 if replaced is None else 0o600
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        note_checksum(partial)
        if replaced is not None:
            _copy_permissions(replaced, partial)
        os.fsync(file.fileno())


def _copy_permissions(replaced: os.stat_result, partial: Path) -> None:
    if sys.platform != "win32":
        for owner, group in ((-1, replaced.st_gid), (replaced.st_uid, -1)):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(partial, owner, group)
    mode = stat.S_IMODE(replaced.st_mode)
    if stat.S_IMODE(partial.stat().st_mode) != mode:
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            partial.chmod(mode)
