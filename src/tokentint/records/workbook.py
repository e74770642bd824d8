"""Excel and OpenDocument workbooks. A sheet is read whole, and its cells become text."""

import contextlib
import datetime
import functools
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tokentint import limits
from tokentint.errors import DataError, TokentintError
from tokentint.records.chunk import Chunk, Part, digest_of
from tokentint.records.columns import candidates, listed, quoted
from tokentint.records.fingerprint import Watch, hash_file
from tokentint.records.header import HEAD_ROWS, Header, find_header, header_warnings, is_record, table_records
from tokentint.records.options import ReadOptions
from tokentint.records.spool import packed_blocks, spool
from tokentint.rows import Records

_CELL = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,9})(\d{1,12})"[^<>]*+(?<!/)>')


@dataclass(frozen=True, repr=False)
class SheetChunk(Chunk):
    header: Header
    sheet: str

    def read(self, columns: Sequence[str]) -> Records:
        numbered = [msgspec.msgpack.decode(row) for row in msgspec.msgpack.decode(self.load())]
        return table_records(
            [cells for _, cells in numbered],
            self.header,
            columns,
            self.name,
            lambda row: (self.name, f"sheet {quoted(self.sheet)}, row {numbered[row][0]}"),
        )


def cell_text(value: Any) -> str:
    """A cell as it was typed, as far as a workbook still knows.

    >>> [cell_text(value) for value in ("007", 7.0, 0.1 + 0.2, True, datetime.date(2024, 1, 31))]
    ['007', '7', '0.3', 'TRUE', '2024-01-31']
    """
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) <= 2**53 else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _check_size(path: str, name: str) -> None:
    """Refuse what would not fit in memory: a sheet is held as a full rectangle, out to its farthest cell."""
    advice = "Save the sheet as CSV, which is read as a stream."
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith((".xml", ".bin"))]
        if sum(member.file_size for member in members) > limits.WORKBOOK_BYTES:
            raise DataError(f"{name} unpacks to more than {limits.WORKBOOK_BYTES / 2**20:g} MiB.\n{advice}")
        for member in members:
            width, height, tail = 0, 0, b""
            with archive.open(member) as xml:
                while data := xml.read(2**22):
                    found = _CELL.findall(tail + data)
                    width = max([width, *map(_column_number, {letters for letters, _ in found})])
                    height, tail = max([height, *map(int, {digits for _, digits in found})]), data[-256:]
            if width * height > limits.WORKBOOK_CELLS:
                raise DataError(
                    f"{name} has a sheet that reaches row {height:,} and column {width:,}: more than "
                    f"{limits.WORKBOOK_CELLS:,} cells.\nDelete stray cells far from the table. Or: {advice}"
                )


def _column_number(letters: bytes) -> int:
    return functools.reduce(lambda number, letter: number * 26 + letter - 64, letters, 0)


def _rows(sheet: Any) -> Iterator[list[str]]:
    """Rows from the sheet's first, without the empty columns left of the table."""
    if sheet.start is not None:
        for row in sheet.iter_rows():
            yield [cell if type(cell) is str else cell_text(cell) for cell in row[-sheet.width :]]


def _choose_sheet(book: Any, name: str, options: ReadOptions) -> tuple[str, list[str]]:
    sheets = [sheet for sheet in book.sheets_metadata if str(sheet.typ).endswith("WorkSheet")]
    names = [sheet.name for sheet in sheets]
    if options.sheet is not None:
        if found := candidates(str(options.sheet), names):
            return names[found[0]], []
        if str(options.sheet) in map(str, range(1, len(names) + 1)):
            return names[int(options.sheet) - 1], []
        raise DataError(
            f"{name} has no sheet {quoted(options.sheet)}.\nPass --sheet with one of {listed(names)}."
        )
    if options.split and (found := candidates(options.split, names)):
        return names[found[0]], []
    if len(names) == 1:
        return names[0], []
    merits = {}
    for sheet in sheets:
        head = list(itertools.islice(_rows(book.get_sheet_by_name(sheet.name)), HEAD_ROWS))
        header = find_header(head, options.columns)
        if header.names:
            visible, records = str(sheet.visible).endswith(".Visible"), len(head) > header.body
            common = min(header.common, 2)
            merits[sheet.name] = (
                visible,
                records,
                common,
                len(header.names) > 1,
                sheet.name.lower() == "train",
            )
    chosen = max(merits, key=merits.__getitem__, default=names[0])
    others = [other for other in merits if other != chosen]
    warning = (
        f"{name}: read the sheet {quoted(chosen)}, and left out {listed(others)}. Pass --sheet for another."
    )
    return chosen, [warning] if others else []


def open_workbook(path: str, name: str, options: ReadOptions, size: int, stack: contextlib.ExitStack) -> Part:
    from python_calamine import CalamineWorkbook

    watch, content = Watch(path, name), hash_file(path, name)
    try:
        if zipfile.is_zipfile(path):
            _check_size(path, name)
        with open(path, "rb") as file, CalamineWorkbook.from_filelike(file) as book:
            title, warnings = _choose_sheet(book, name, options)
            sheet = book.get_sheet_by_name(title)
        head = list(itertools.islice(_rows(sheet), HEAD_ROWS))
        header = find_header(head, options.columns)
        packed = (
            msgspec.msgpack.encode((number, row))
            for number, row in enumerate(_rows(sheet), 1)
            if number > header.body and any(row) and is_record(row, header)
        )
        part = spool(
            name,
            packed_blocks(name, packed, size),
            lambda data, _: SheetChunk(name, len(data), data, header, title),
            stack,
        )
    except BaseException as error:
        # A panic in the Rust reader is not an `Exception`.
        foreign = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, TokentintError) or not foreign:
            raise
        raise DataError(
            f"{name} is not a workbook that can be read: {quoted(error, 200)}.\n"
            "Save it again with no password, or save the sheet as CSV."
        ) from None
    return replace(
        part,
        digest=digest_of(part.digest, header, title),
        warnings=warnings + header_warnings(name, head, header, options.columns),
        check=lambda: watch.check(lambda: hash_file(path, name) == content),
        has_split=bool(options.split and candidates(options.split, [title])),
    )
