import datetime
from pathlib import Path

import openpyxl
import pytest

from tests.sources.reading import ROWS, read, texts
from tests.sources.tables import workbooks
from tests.sources.tables.test_tables import CELLS
from tests.sources.tables.workbooks import ERROR, FAILED_FORMULA, sheet_of
from tokentint.errors import DataError


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("above", [[], [[], []], [["My export"], []]])
@pytest.mark.parametrize("left", [[], [None, None]])
def test_a_table_anywhere_on_its_sheet(workbook, above, left):
    found = read(workbook(Data=[*above, *[left + row for row in [*CELLS[:3], [], *CELLS[3:]]]]))
    assert found.rows == ROWS
    assert found.places == [f'sheet "Data", row {len(above) + row}' for row in (2, 3, 5, 6, 7)]


def test_cells_come_as_typed(workbook):
    cells = ["007", 7, 1.5, 1234567890123, True, datetime.date(2024, 1, 31), "NA"]
    typed = ["007", "7", "1.5", "1234567890123", "TRUE", "2024-01-31", "NA"]
    assert texts(workbook(Data=[["text"], *[[cell] for cell in cells]])) == typed


def test_the_sheet_with_the_data_is_taken_and_the_rest_named(workbook):
    path = workbook(Notes=[["Read me"], ["Made today"]], Data=CELLS, Empty=[], test=CELLS[:2])
    assert read(path).rows == ROWS
    assert 'left out "Notes", "test"' in read(path).warnings
    assert (
        read(path, sheet="TEST").rows == read(path, sheet=4).rows == read(path, split="test").rows == ROWS[:1]
    )
    with pytest.raises(DataError, match='sheet with one of "Notes", "Data"'):
        read(path, sheet="Other")


def test_a_damaged_workbook_is_refused(workbook, write):
    with pytest.raises(DataError, match="not a workbook"):
        read(write("b.xlsx", workbook(Data=CELLS).read_bytes()[:-200]))


@pytest.mark.parametrize("kind", workbooks.KINDS)
@pytest.mark.parametrize("copies", [1, 20])
def test_each_kind_of_workbook_loads_with_no_warning(tmp_path, kind, copies):
    found = read(workbooks.save(tmp_path, kind, Data=sheet_of([CELLS[0], *CELLS[1:] * copies])))
    assert (found.rows, found.warnings) == (ROWS * copies, "")


@pytest.mark.parametrize("kind", workbooks.KINDS)
def test_error_cells_of_the_sheet_that_is_read_are_counted(tmp_path, kind):
    data = sheet_of([["text", "label"], ["moss", ERROR], [], [FAILED_FORMULA, ERROR], ["fern", "b"]])
    path = workbooks.save(tmp_path, kind, Notes=sheet_of([["Sum"], [ERROR]]), Data=data)
    found = read(path, ["text", "label"], sheet="Data")
    assert found.rows == [{"text": "moss", "label": ""}, {"text": "fern", "label": "b"}]
    assert found.warnings == (
        f'{path}, sheet "Data": an error such as #N/A was read as empty in 3 cells (B2, A4, B4).'
    )


def test_a_formula_that_was_never_worked_out_is_counted_too():
    errors, formulas = read(Path(__file__).with_name("error_cells.xlsx")).warnings.splitlines()
    assert "#N/A was read as empty in 2 cells (B2, A4)" in errors
    assert "no saved result was read as empty in 1 cell (B3)" in formulas


def test_cells_are_counted_through_a_long_sheet(workbook):
    rows = [["text", "a", "b"], *[["moss " * 20, ERROR, "=A1"]] * 12_000]
    errors, formulas = read(workbook(Data=rows), ["text"]).warnings.splitlines()
    assert "12,000 cells (B2, B3, B4, B5, B6, B7, B8, B9 and 11992 more)" in errors
    assert "12,000 cells (C2, " in formulas
