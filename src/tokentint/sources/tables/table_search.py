"""Searching a text table, as it is cut into chunks, for later headers and for quotes that swallow rows.

One process does this for the whole file. So NumPy picks the few places worth a look, and only the rows at
those places are parsed.
"""

import codecs
import io
import re
from collections.abc import Iterator

import numpy as np

from tokentint.core.arrays import Bools, Ints
from tokentint.sources.chunks.column_names import MOST_PLACES, some_of
from tokentint.sources.tables.csv_dialect import WHOLE_LINE, Dialect
from tokentint.sources.tables.joined import LaterHeaders

_THOUSANDS = re.compile(r"\d(?<!\w\d)\d{0,2}(?:,\d{3})+\b", re.ASCII)
_LINE_FEED, _SPACE, _QUOTE = b'\n "'
_MOST_PADDING = 8


def _byte_set(members: bytes) -> Bools:
    """A table that says, for each value of a byte, whether it is a member."""
    return np.isin(np.arange(256), list(members))


_IS_PADDING = _byte_set(b'\r "')


def _outlines(text: Ints, firsts: Ints, lasts: Ints) -> Ints:
    """A number for each word from its first byte, its last and its length, whatever its case."""
    outlines: Ints = (lasts - firsts) % 64 * 1024 + text[firsts] % 32 * np.int64(32) + text[lasts] % 32
    return outlines


class TableSearch:
    def __init__(self, dialect: Dialect, headers: LaterHeaders) -> None:
        self._dialect, self._headers = dialect, headers
        self._swallowed: list[tuple[int, int]] = []
        # In prose a space follows a comma. Between cells it seldom does.
        self._tight = not dialect.spaced and dialect.delimiter != "\t"
        self._between_cells = re.compile(re.escape(dialect.delimiter) + ("(?! )" if self._tight else ""))
        self._is_name = np.zeros(2**16, bool)
        self._names = {name.encode("utf-8", "surrogateescape").lower() for name in headers.spellings()}
        for name in self._names:
            text = np.frombuffer(name, np.uint8)
            self._is_name[_outlines(text, np.array([0]), np.array([len(text) - 1]))] = True

    def see(self, data: bytes, line: int) -> None:
        """Search a block of whole rows, which starts at this line."""
        if self._dialect.delimiter == WHOLE_LINE:
            return
        # Byte-order marks become padding, and line feeds around the block save checking for its ends.
        unmarked = data.replace(codecs.BOM_UTF8, b"   ") if codecs.BOM_UTF8[:1] in data else data
        text = np.frombuffer(b"".join([b"\n", unmarked, b"\n\n"]), np.uint8)
        breaks = np.flatnonzero((text[:-1] == _LINE_FEED) | (text[:-1] == ord(self._dialect.delimiter)))
        places = self._lines_with_two_names(text, breaks)
        if self._dialect.quoted and b'"' in data:
            places += self._quotes_around_rows(text, breaks)
        for number, row in self._rows_at(sorted(place - 1 for place in places), data, line):
            if self._swallows_rows(row):
                self._swallowed.append((number, number + "".join(row).count("\n")))
            else:
                self._headers.see(number, row)

    def _lines_with_two_names(self, text: Ints, breaks: Ints) -> list[int]:
        """A place in each line that has a column's name, and before it a cell with the outline of one."""
        firsts, lasts = breaks[:-1] + 1, breaks[1:] - 1
        for edges, step in ((firsts, 1), (lasts, -1)):
            padded = np.flatnonzero(_IS_PADDING[text[edges]])
            for _ in range(_MOST_PADDING):
                edges[padded] += step
                padded = padded[_IS_PADDING[text[edges[padded]]]]
        alike = np.flatnonzero(self._is_name[_outlines(text, firsts, lasts)] & (firsts <= lasts))
        lines = np.searchsorted(breaks[text[breaks] == _LINE_FEED], breaks[alike], "right")
        seconds = alike[1:][lines[1:] == lines[:-1]]
        cells = zip(firsts[seconds].tolist(), lasts[seconds].tolist(), strict=True)
        return [first for first, last in cells if text[first : last + 1].tobytes().lower() in self._names]

    def _quotes_around_rows(self, text: Ints, breaks: Ints) -> list[int]:
        """Where quoted cells of several lines open that have a delimiter on each inner line."""
        quotes, delimiter = np.flatnonzero(text == _QUOTE), self._dialect.delimiter.encode()
        may_open = _byte_set(b"\n" + delimiter + (b" " if self._dialect.spaced else b""))[text[quotes - 1]]
        may_close = _byte_set(b"\r\n" + delimiter)[text[quotes + 1]]
        pairs = np.flatnonzero(may_open[:-1] & may_close[1:])
        opening, closing = quotes[pairs], quotes[pairs + 1]
        ends_line = text[breaks] == _LINE_FEED
        delimiters = breaks[~ends_line]
        if self._tight:
            delimiters = delimiters[text[delimiters + 1] != _SPACE]
        for marks in (breaks[ends_line], delimiters):
            holds_one = np.searchsorted(marks, closing) > np.searchsorted(marks, opening)
            opening, closing = opening[holds_one], closing[holds_one]
        places = []
        for start, end in zip(opening.tolist(), closing.tolist(), strict=True):
            cell = _THOUSANDS.sub("0", text[start:end].tobytes().decode("latin-1"))
            inner_lines = filter(str.strip, cell.split("\n")[1:-1])
            if all(map(self._between_cells.search, [cell, *inner_lines])):
                places.append(start)
        return places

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
            if "\n" in cell and '"' not in cell:  # Whoever doubled a quote was quoting on purpose.
                first, *middle, last = _THOUSANDS.sub("0", cell).split("\n")
                lines = [first, *filter(str.strip, middle), last]
                widths = [len(self._between_cells.findall(text)) + 1 for text in lines]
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
