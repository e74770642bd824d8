"""From a table's rows of cells to records. For text and workbooks."""

import bisect
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from tokentint.core.records import MISSING, Problem, Records
from tokentint.sources.chunks.column_names import Places, checked_records, find_column, first_filled
from tokentint.sources.explaining import counted, quoted
from tokentint.sources.tables.header import TableHeader, is_blank, is_record


def _width_problem(row: list[str], header: TableHeader) -> Problem | None:
    count, width = len(row), len(header.names)
    if header.fewest <= count <= width or (width < count == header.padded and is_blank(row[width:])):
        return None
    cause = "A cell that holds the delimiter needs quotes around it."
    if count < width:
        cause = f"{quoted(header.names[count])} is missing, or a cell with a line break lacks its quotes."
    fault = f"the row has {counted(count, 'cell')}, and the table has {width} columns."
    return Problem("wrong number of cells", f"{fault} {cause}")


def table_records(
    numbered: Sequence[tuple[int, list[str] | Problem]],
    header: TableHeader,
    later: Sequence[tuple[int, TableHeader]],
    asked: Sequence[str],
    name: str,
    unit: str,
    suspect: bool = False,
) -> Records:
    """Records from rows of cells, each with its number. A `Problem` stands for a row that could not be read.

    `later` are the headers among these rows, which take over from `header`. Messages call a row's number a
    `unit`. With `suspect`, cells may hold invalid Unicode.
    """
    numbers: list[int] = []
    rows: list[list[Any]] = []
    problems: dict[int, Problem] = {}
    tables: list[tuple[TableHeader, slice]] = []
    starts = [0, *(bisect.bisect_right(numbered, number, key=itemgetter(0)) for number, _ in later)]
    ends = [*(bisect.bisect_left(numbered, number, key=itemgetter(0)) for number, _ in later), len(numbered)]
    headers = [header, *(each for _, each in later)]
    for above, start, end in zip(headers, starts, ends, strict=True):
        first, width = len(rows), len(above.names)
        for number, row in numbered[start:end]:
            if isinstance(row, Problem):
                problems[len(rows)] = row
                rows.append([MISSING] * width)
            elif not is_record(row, above):
                continue
            elif len(row) == width:
                rows.append(row)
            elif problem := _width_problem(row, above):
                problems[len(rows)] = problem
                rows.append([MISSING] * width)
            else:
                rows.append([*row, *[MISSING] * (width - len(row))])
            numbers.append(number)
        tables.append((above, slice(first, len(rows))))

    columns: dict[str, list[Any]] = {column: [] for column in asked}
    unasked_by_table = []
    for above, span in tables:
        table = rows[span]
        positions = {column: find_column(column, above.names, name) for column in columns}
        for column, at in positions.items():
            columns[column] += [MISSING] * len(table) if at is None else [row[at] for row in table]
        unasked_by_table.append(
            [(at, each) for at, each in enumerate(above.names) if at not in positions.values()]
        )

    def names(row: int) -> list[str]:
        above = tables[bisect.bisect_right(tables, row, key=lambda table: table[1].stop)][0]
        return [name for name, cell in zip(above.names, rows[row], strict=False) if cell is not MISSING]

    def unread() -> dict[str, int]:
        firsts: dict[str, int] = {}
        for (_, span), unasked in zip(tables, unasked_by_table, strict=True):
            table = rows[span]
            cells = ((column, map(itemgetter(at), table)) for at, column in unasked)
            for column, row in first_filled(cells).items():
                firsts.setdefault(column, span.start + row)
        return firsts

    def whole_rows() -> list[dict[str, Any]]:
        for above, _ in tables:
            for column in above.names:
                find_column(column, above.names, name)  # Of two columns of one name, a dict would lose one.
        return [
            {column: cell for column, cell in zip(above.names, row, strict=False) if cell is not MISSING}
            for above, span in tables
            for row in rows[span]
        ]

    place = Places(name, lambda: {unit: numbers})
    suspects = range(len(rows)) if suspect else ()
    return checked_records(
        len(rows), columns, place, names, problems, suspects, unread=unread, whole_rows=whole_rows
    )
