"""What the user can say about how sources are found and read."""

import codecs
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokentint.errors import SettingError

Progress = Callable[[str, int, int | None], None]
"""Told of a download: its label, the bytes so far, and the total where it is known."""

CHUNK_BYTES = 4 * 2**20
"""The input that one chunk covers, roughly. `TOKENTINT_CHUNK_BYTES` overrides it."""

_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True)
class ReadOptions:
    """Each is found out from the source when it is left out."""

    split: str | None = None
    """The named split of a folder, a hub data set, `flan:` or a `DatasetDict`."""
    config: str | None = None
    """The configuration of a hub data set or a data set folder."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    download_dir: str | os.PathLike[str] | None = None
    """Where downloads are kept."""
    url: str | None = None
    """The base of the files of `flan:`."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark."""
    delimiter: str | None = None
    """The character between a table's cells, or `tab`."""
    sheet: str | int | None = None
    """A workbook's sheet, by name or by its number from 1."""
    columns: Sequence[str] | str | None = None
    """Names for the columns of a table that has no header, as a list or with commas between."""
    limit: int | None = None
    """No more records than this are wanted. A Python iterable may then be endless, and later shards of a
    remote data set are not downloaded."""

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                b"ab\0\0".decode(self.encoding, "replace")
                codecs.getincrementaldecoder(self.encoding)
            except (LookupError, ValueError):
                raise SettingError(
                    f'"{self.encoding}" is not a text encoding. '
                    "Pass --encoding with a name such as utf-8, utf-16, cp1252, gb18030 or shift_jis."
                ) from None
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
                raise SettingError(
                    f"--delimiter takes one ASCII character, such as ';', or the word tab: not {delimiter!r}."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.columns is not None:
            names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
            object.__setattr__(self, "columns", tuple(name.strip() for name in names))


def chunk_bytes() -> int:
    """The size at which chunks are cut."""
    text = os.environ.get("TOKENTINT_CHUNK_BYTES")
    if not text:
        return CHUNK_BYTES
    if not text.isdecimal() or int(text) < 1:
        raise SettingError(f'TOKENTINT_CHUNK_BYTES is "{text}". Set it to a number of bytes, or unset it.')
    return int(text)
