"""Finding the header among a table's first rows, and reading the rows below it. For text and workbooks."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokentint.records.columns import (
    COMMON_NAMES,
    Place,
    checked_records,
    column_key,
    find_column,
    listed,
    quoted,
)
from tokentint.rows import MISSING, Problem, Records

HEAD_ROWS = 200
"""The rows from which a table's shape is judged."""

_MOST_TITLE_ROWS = 20
_NOT_A_NAME = re.compile(r"(?s).{65,}|[-+]?[\d.,:/ -]+|.*\s.*[.?!]|.*[。？！]|(?:\S+\s+){5,}.*")


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    """One for each column. A column that has none is named by its position from 0."""
    cells: tuple[str, ...]
    """The header as it stands in the file, or nothing if there is none."""
    body: int
    """The index of the first row after it."""
    fewest: int
    """The fewest cells that a row may have: it can leave off columns that are mostly empty."""
    padded: int
    """The length of rows, if most end in more empty cells than the header does."""

    @property
    def common(self) -> int:
        return _common(self.cells)


def is_blank(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def _common(row: Sequence[str]) -> int:
    return sum(len(cell) < 40 and column_key(cell) in COMMON_NAMES for cell in row[:1000])


def _like_names(row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    positions = len(cells) > 1 and cells == [str(at) for at in range(len(cells))]
    return positions or not any(_NOT_A_NAME.fullmatch(cell[:66]) for cell in cells)


def _header_row(rows: list[list[str]], filled: list[int]) -> int | None:
    """The index of the header, or None. `filled` are the rows that are not blank."""
    uses = Counter(at for row in filled for at, cell in enumerate(rows[row]) if cell.strip())
    busy = {at for at, count in uses.items() if count * 2 > len(filled)}
    # The first of several columns may be an index, which pandas leaves without a name.
    needed = busy - {min(busy)} if len(busy) > 1 else busy

    def spans_table(row: int) -> bool:
        return all(at < len(rows[row]) and rows[row][at].strip() for at in needed)

    def common(row: int) -> int:
        """Common names in the row, unless they come again below as a label would."""
        below = [rows[other] for other in filled if other > row and rows[other] != rows[row]]
        cells = [(at, cell) for at, cell in enumerate(rows[row][:1000]) if _common([cell])]
        return sum(sum(other[at : at + 1] == [cell] for other in below) < 2 for at, cell in cells)

    top = filled[:_MOST_TITLE_ROWS]
    wide = next((row for row in top if spans_table(row)), top[0])
    named = max(top, key=lambda row: (common(row), spans_table(row)))
    titled = named < wide and is_blank(rows[named + 1]) and common(named) == 1 and _like_names(rows[wide])
    if common(named) and named <= wide and not titled:
        return named
    if common(wide):
        return wide
    stands_out = named > wide and (is_blank(rows[named - 1]) or common(named) > 1)
    if common(named) and _like_names(rows[named]) and stands_out:
        return named
    if _like_names(rows[wide]):
        return wide
    # A header that leaves a column unnamed.
    partial = sum(bool(cell.strip()) for cell in rows[top[0]]) > 1 and _like_names(rows[top[0]])
    return top[0] if partial else None


def find_header(rows: list[list[str]], given: Sequence[str] | None) -> Header:
    """Judge a table by its first `rows`. `given` names the columns of one that has no header.

    >>> find_header([["My export"], [], ["", "Text "], ["0", "Moss grows."]], None).names
    ('0', 'Text ')
    >>> find_header([["Is moss green?", "yes"], ["Is snow?", "no"]], None).names
    ('0', '1')
    """
    filled = [at for at, row in enumerate(rows) if not is_blank(row)]
    if not filled:
        return Header(tuple(given or ()), (), 0, 0, 0)
    if given is None:
        at = _header_row(rows, filled)
    else:
        first = rows[filled[0]]
        same = [*map(column_key, first)] == [*map(column_key, given)]
        at = filled[0] if same or _common(first) == len(first) > 1 else None
    cells = () if at is None else tuple(rows[at])
    body = [rows[row] for row in filled if at is None or row > at]
    usual = Counter(map(len, body)).most_common(1)[0][0] if body else len(cells)
    names = list(given or cells or [""] * usual)
    if cells and body and all(len(row) == len(names) + 1 and row[0].isdecimal() and row[-1] for row in body):
        names.insert(0, "")  # R writes row numbers, and no header cell for them.
    uses = Counter(at for row in body for at, cell in enumerate(row[: len(names)]) if cell.strip())
    fewest = max((at + 1 for at, count in uses.items() if count * 2 >= len(body)), default=1)
    return Header(
        names=tuple(name if name.strip() else str(at) for at, name in enumerate(names)),
        cells=cells,
        body=0 if at is None else at + 1,
        fewest=len(names) if given else fewest,
        padded=usual,
    )


def header_warnings(
    name: str, rows: list[list[str]], header: Header, given: Sequence[str] | None, doubt: bool = False
) -> list[str]:
    """What was guessed. With `doubt`, as for tab-separated text, an unfamiliar header is a guess too."""
    warnings = []
    if titles := [row for row in rows[: max(header.body - 1, 0)] if not is_blank(row)]:
        first = next(cell for cell in titles[0] if cell.strip())
        count = "1 row" if len(titles) == 1 else f"{len(titles)} rows"
        warnings.append(f"{name}: passed over {count} above the header, from {quoted(first)} on.")
    if given is None and header.names and not header.cells:
        warnings.append(
            f"{name} seems to have no header, so its columns are called {listed(header.names)}. "
            "Pass --columns a,b,c to name them."
        )
    elif given is not None and header.cells and [*map(column_key, header.cells)] != [*map(column_key, given)]:
        warnings.append(f"{name}: --columns replaces the header {listed(header.cells)}.")
    elif given is None and doubt and header.cells and not header.common:
        warnings.append(
            f"{name}: {listed(header.cells)} was taken as the header. If it is data, pass --columns a,b,c."
        )
    return warnings


def is_record(row: list[str], header: Header) -> bool:
    """Blank rows are not records, nor is the header where files were joined. A lone `""` is one."""
    if len(header.names) == 1:
        return row == [""] or not is_blank(row)
    return not is_blank(row) and (row[0].lstrip("\ufeff"), *row[1:]) != header.cells


def _width_problem(row: list[str], header: Header) -> Problem | None:
    count, width = len(row), len(header.names)
    if header.fewest <= count <= width or (width < count == header.padded and is_blank(row[width:])):
        return None
    cause = (
        "A cell that holds the delimiter needs quotes around it."
        if count > width
        else f"{quoted(header.names[count])} is missing, or a cell with a line break lacks its quotes."
    )
    cells = "1 cell" if count == 1 else f"{count} cells"
    return Problem(
        "wrong number of cells", f"the row has {cells}, and the table has {width} columns. {cause}"
    )


def table_records(
    rows: list[Any],
    header: Header,
    asked: Sequence[str],
    name: str,
    place: Place,
    suspects: Iterable[int] = (),
) -> Records:
    """Records from lists of cells, among which a `Problem` stands for a row that could not be read."""
    width, problems = len(header.names), {}
    for at, row in enumerate(rows):
        if type(row) is not list or len(row) != width:
            problem = row if isinstance(row, Problem) else _width_problem(row, header)
            if problem:
                problems[at] = problem
            rows[at] = [MISSING] * width if problem else row + [MISSING] * (width - len(row))
    columns = {}
    for column in asked:
        found = find_column(column, header.names, name)
        columns[column] = [MISSING] * len(rows) if found is None else [row[found] for row in rows]

    def names(row: int) -> list[str]:
        return [name for name, cell in zip(header.names, rows[row], strict=False) if cell is not MISSING]

    return checked_records(len(rows), columns, place, names, problems, suspects)
