import datetime

import openpyxl
import pytest

from tests.records.reading import ROWS, read, texts
from tests.records.test_tables import CELLS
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
    with pytest.raises(DataError, match='--sheet with one of "Notes", "Data"'):
        read(path, sheet="Other")


def test_a_damaged_workbook_is_refused(workbook, write):
    with pytest.raises(DataError, match="not a workbook"):
        read(write("b.xlsx", workbook(Data=CELLS).read_bytes()[:-200]))
