"""Searching a text table, as it is cut into chunks, for later headers and for quotes that swallow rows.

One process does this for the whole file. So a pattern picks the few places worth a look, and only the rows
at those places are parsed.
"""

import io
import re
from collections.abc import Iterator

from tokentint.records.columns import MOST_PLACES, some_of
from tokentint.records.dialect import WHOLE_LINE, Dialect
from tokentint.records.joined import LaterHeaders


class TableSearch:
    def __init__(self, dialect: Dialect, headers: LaterHeaders) -> None:
        self._dialect, self._headers = dialect, headers
        self._swallowed: list[tuple[int, int]] = []
        delimiter = re.escape(dialect.delimiter)
        # In prose a space follows a comma. Between cells it seldom does.
        self._between_cells = (
            delimiter if dialect.spaced or dialect.delimiter == "\t" else f"{delimiter}(?! )"
        )

        cell = f"[^{delimiter}\\n]{{0,80}}+"
        padding = '[" ]*+' if dialect.delimiter != " " else '"?'
        name = f"{padding}(?:{headers.name_pattern()}){padding}(?![^{delimiter}\\r\\n])"
        up_to_a_name = f"(?>(?:{cell}{delimiter})*?{name})"
        only_short_cells = f"(?={cell}(?:{delimiter}{cell})++(?![^\\n]))"
        self._two_names = _compiled(
            f"(?i)\\n{only_short_cells}(?:\ufeff)?{up_to_a_name}{delimiter}{up_to_a_name}"
        )
        like_a_row = f'(?=[^"\\n]*?{self._between_cells}|\\s*?\\n)[^"\\n]*+\\n'
        self._quoted_lines = _compiled(f'"(?<![^\\n{delimiter} ]")[^"\\n]*+\\n(?:{like_a_row})*+[^"\\n]*+"')
        self._any_cell_break = _compiled(self._between_cells)

    def see(self, data: bytes, line: int) -> None:
        """Search a block of whole rows, which starts at this line."""
        if self._dialect.delimiter == WHOLE_LINE:
            return
        # With a line feed put in front, each match starts where its line does in `data`.
        starts = [match.start() for match in self._two_names.finditer(b"\n" + data)]
        if self._dialect.quoted and b'"' in data:
            cells = self._quoted_lines.finditer(data)
            starts += [cell.start() for cell in cells if self._any_cell_break.search(data, *cell.span())]
        for number, row in self._rows_at(sorted(starts), data, line):
            if self._swallows_rows(row):
                self._swallowed.append((number, number + "".join(row).count("\n")))
            else:
                self._headers.see(number, row)

    def _rows_at(self, offsets: list[int], data: bytes, line: int) -> Iterator[tuple[int, list[str]]]:
        """The rows that hold these offsets, each with its first line."""
        stream, counted = io.BytesIO(data), 0
        for offset in offsets:
            if offset < (done := stream.tell()):
                continue
            start = done + self._dialect.whole_rows(data[done : data.rfind(b"\n", 0, offset) + 1])
            line, counted = line + data.count(b"\n", counted, start), start
            stream.seek(start)
            _, row = next(self._dialect.rows(text.decode("utf-8", "surrogateescape") for text in stream))
            if isinstance(row, list):
                yield line, row

    def _swallows_rows(self, row: list[str]) -> bool:
        """Whether a cell spans lines that would each be a whole row, were its quotes plain text."""
        header = self._headers.current
        for at, cell in enumerate(row):
            if "\n" in cell:
                first, *middle, last = cell.split("\n")
                lines = [first, *filter(str.strip, middle), last]
                widths = [len(re.findall(self._between_cells, text)) + 1 for text in lines]
                widths[0] += at
                widths[-1] += len(row) - at - 1
                most = max(len(header.names), header.padded)
                if all(max(header.fewest, 2) <= width <= most for width in widths):
                    return True
        return False

    def warnings(self, name: str) -> list[str]:
        warnings = self._headers.warnings(name, "line")
        if self._swallowed:
            ranges = [f"{first} to {last}" for first, last in self._swallowed[:MOST_PLACES]]
            warnings.append(
                f"{name}: quotes join lines {some_of(ranges, len(self._swallowed))} into one row, though "
                "each line looks like a row of its own. If such a quote is text, write it twice and put its "
                "cell in quotes."
            )
        return warnings


def _compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode("utf-8", "surrogateescape"))
