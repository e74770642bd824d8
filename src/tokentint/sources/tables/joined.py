"""Tables that were joined end to end, each under its own header."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import replace

from tokentint.sources.chunks.column_names import COMMON_NAMES, column_key
from tokentint.sources.explaining import MOST_PLACES, listed, some_of
from tokentint.sources.tables.header import TableHeader, is_header_of, is_record, name_keys

NumberedHeaders = tuple[tuple[int, TableHeader], ...]
"""Headers, each with the number of its line or row."""


class LaterHeaders:
    """Finds the headers below a table's first. Call `see` with the rows that could be one, in order.

    >>> from tokentint.sources.tables.header import find_header
    >>> later = LaterHeaders(find_header([["q", "a"], ["Is it?", "It is."]], None), None)
    >>> later.see(3, ["A", "id", "Q"])
    >>> [(line, header.names) for line, header in later.headers]
    [(3, ('a', 'id', 'q'))]
    """

    def __init__(self, first: TableHeader, given: Sequence[str] | None) -> None:
        self.first = self.current = first
        self.headers: list[tuple[int, TableHeader]] = []
        self._doubtful: list[int] = []
        # R's row numbers have a column, and no cell in the header.
        self._unnamed = len(first.names) - len(given or first.cells or first.names)
        self._cells = first.cells or tuple(given or ())
        pairs = zip(self._cells, first.names[self._unnamed :], strict=False)
        self._names = {column_key(cell): name for cell, name in pairs if cell.strip()}
        self._known = name_keys(self._cells)
        self._longest_name = max(map(len, self._cells), default=0) + 80

    def spellings(self) -> set[str]:
        """The usual ways to write the names of a header, for picking the rows that are worth showing."""
        names = {cell.strip() for cell in self._cells if column_key(cell) in self._known} | COMMON_NAMES
        names |= {re.sub("[ _-]+", gap, name) for name in names for gap in " _-"}
        return {case(name) for name in names for case in (str, str.lower, str.upper, str.capitalize)}

    def see(self, number: int, row: list[str]) -> None:
        if max(map(len, row), default=0) > self._longest_name:
            return
        if not is_header_of(row, self._known):
            cells = [column_key(cell) for cell in row if cell.strip()]
            if len(set(cells)) == len(cells) > 1 and COMMON_NAMES.issuperset(cells):
                self._doubtful.append(number)
        elif is_record(row, self.current):  # Otherwise it only repeats the header above.
            self.current = self._header(row)
            self.headers.append((number, self.current))

    def _header(self, row: list[str]) -> TableHeader:
        first = self.first
        cells = (row[0].lstrip("\ufeff"), *row[1:])
        if cells[0].startswith('"'):  # A byte-order mark hid the quoting.
            cells = (cells[0].strip('"'), *cells[1:])
        numbered = enumerate([""] * self._unnamed + [*cells])
        names = [self._names.get(column_key(cell), cell.strip() or str(at)) for at, cell in numbered]
        optional = first.names[first.fewest :]
        fewest = max((at + 1 for at, name in enumerate(names) if name not in optional), default=1)
        padded = len(names) + max(first.padded - len(first.names), 0)
        return replace(first, names=tuple(names), cells=cells, fewest=fewest, padded=padded)

    def between(self, start: int, end: float) -> tuple[TableHeader, NumberedHeaders]:
        """The header in force at `start`, and those from there to before `end`."""
        low, high = (bisect.bisect_left(self.headers, at, key=lambda pair: pair[0]) for at in (start, end))
        return self.headers[low - 1][1] if low else self.first, tuple(self.headers[low:high])

    def warnings(self, where: str, unit: str) -> list[str]:
        def places(numbers: list[int]) -> str:
            shown = some_of([*map(str, numbers[:MOST_PLACES])], len(numbers))
            return f"{unit} {shown}" if len(numbers) == 1 else f"{unit}s {shown}"

        warnings = []
        if self.headers:
            names = listed(cell for cell in self.headers[0][1].cells if cell.strip())
            warnings.append(
                f"{where}: another header was found at {places([number for number, _ in self.headers])}, "
                f"starting with {names}. Each row was read by the header above it."
            )
        if self._doubtful:
            warnings.append(
                f"{where}: what looks like a header of other columns was read as a record, at "
                f"{places(self._doubtful)}. If tables were joined there, save each as a file of its own."
            )
        return warnings
