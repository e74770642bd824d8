import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.reading import FIELDS, ROWS, read, texts
from tokentint.errors import DataError
from tokentint.sources import open_source
from tokentint.sources.formats import json_array

pytestmark = pytest.mark.usefixtures("any_chunk_size")

LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "no final newline": "\n".join(LINES),
    "crlf": "\r\n".join(LINES) + "\r\n",
    "cr": "\r".join(LINES),
    "blank lines": "\n \n" + "\n\n \t\n".join(LINES) + "\n\n",
    "commas after lines": ",\n".join(LINES) + ",\n",
    "files joined": "\n\ufeff".join(LINES[:2]) + "\n" + "".join(LINES[2:]),
    "one-line array": json.dumps(ROWS),
    "indented array": "\n" + json.dumps(ROWS, indent=2) + "\n\n",
    "array with a last comma": "[\n" + ",\n".join(LINES) + ",\n]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "other spellings": "\n".join(json.dumps({f"{k.title()} ": v for k, v in row.items()}) for row in ROWS),
    "one row in capitals": "\n".join([*LINES[:4], json.dumps({k.upper(): v for k, v in ROWS[4].items()})]),
}
WRAPPED = {
    "wrapper": {"version": 2, "data": ROWS},
    "splits": {"test": ROWS[:1], "train": ROWS},
    "columns": {name: [row[name] for row in ROWS] for name in FIELDS},
    "pandas columns": {name: {str(at): row[name] for at, row in enumerate(ROWS)} for name in FIELDS},
    "pandas index": {str(at): row for at, row in enumerate(ROWS)},
    "pandas split": {"columns": FIELDS, "index": [*range(5)], "data": [[*row.values()] for row in ROWS]},
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_records_under_any_name(write, name, layout):
    found = read(write(name, LAYOUTS[layout]))
    assert (found.rows, found.warnings) == (ROWS, "")


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", WRAPPED)
def test_records_inside_one_object_are_found_and_that_is_said(write, shape, indent):
    found = read(write("a.json", json.dumps(WRAPPED[shape], indent=indent)))
    assert found.rows == ROWS
    assert "is one JSON object" in found.warnings


@pytest.mark.parametrize("indent", [None, 1])
def test_a_lone_record_is_not_taken_for_a_wrapper(write, indent):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function"}]}
    assert read(write("a.json", json.dumps(chat, indent=indent)), list(chat)).rows == [chat]


def test_a_split_inside_one_object_can_be_chosen(write):
    assert read(write("a.json", json.dumps(WRAPPED["splits"])), split="test").rows == ROWS[:1]


def test_an_unused_column_never_matters(write):
    tags = [b"null"] * 30 + [
        b"7",
        b'"x"',
        b"[{}]",
        b"NaN",
        b"1e999",
        b'"\\ud800"',
        b'"\xff"',
        b"[" * 200 + b"]" * 200,
    ]
    lines = [b'{"text":"a","tag":%b}' % tag for tag in tags] + [b'{"text":"a","Tag":1,"TAG":2,"q\\"":3}']
    assert texts(write("a.jsonl", b"\n".join(lines))) == ["a"] * len(lines)
    assert texts(write("a.json", b"[%b]" % b",".join(lines))) == ["a"] * len(lines)


def test_numbers_and_nested_objects_keep_their_values(write):
    values = [2**64 + 1, -(10**40), 0.1, 1e300, 1.0, [{"b": 1}, {"a": None, "c": {"z": 1, "y": 2}}]]
    found = texts(write("a.jsonl", "\n".join(json.dumps({"text": value}) for value in values)))
    assert json.dumps(found) == json.dumps(values)
    assert math.isnan(texts(write("b.jsonl", '{"text": NaN}'))[0])


def test_broken_lines_are_named_and_spoil_no_other(write):
    lines = [b'{"text":"a"}', b"", b"{'text': 'b'}", b'["c"]', b'{"text":"\\ud83d"}', b'{"text":"d \xff"}']
    found = read(write("a.jsonl", b"\n".join([*lines, b'{"text":null}', b"{}", b'{"text":"cut'])), ["text"])
    invalid = "invalid Unicode"
    assert found.reasons == [None, "bad JSON", "not an object", invalid, invalid, None, None, "cut-off JSON"]
    assert found.places == [f"line {line}" for line in (1, 3, 4, 5, 6, 7, 8, 9)]
    assert found.rows[5:7] == [{"text": None}, {}]
    assert "double quotes" in found.rows[1].message
    assert found.rows[3].message.startswith('"text" holds half of a surrogate pair (\\ud83d)')
    assert found.rows[4].message.startswith('"text" holds the byte 0xFF')


def test_a_broken_first_line_does_not_change_the_format(write):
    for first in ('{"text": "a', '{"text":', "[1]", "// note"):
        found = read(write("a.jsonl", first + '\n{"text":"b"}\n{"text":"c"}\n'), ["text"])
        assert found.reasons[0]
        assert found.rows[1:] == [{"text": "b"}, {"text": "c"}]


def test_a_value_over_two_lines_beside_two_on_one_line_shifts_no_place(write):
    found = read(write("a.jsonl", '{"text":"a"}\n{"text":\n"b"}\n{"text":"c"}{"text":"d"}\n'), ["text"])
    assert found.places == ["line 1", "line 2", "line 3", "line 4", "line 4"]
    assert found.reasons == [None, "cut-off JSON", "bad JSON", None, None]


def test_items_of_an_array_have_a_line_and_a_number(write):
    found = read(
        write("a.json", '\n[\n {"text":\n "a"},\n\n {"text": oops},\n 7, {"text": "b"}\n]'), ["text"]
    )
    assert found.places == ["line 3, item 1", "line 6, item 2", "line 7, item 3", "line 7, item 4"]
    assert found.reasons == [None, "bad JSON", "not an object", None]


@pytest.mark.parametrize("end", ["", "{", '{"te', '{"text":"b', '{"text":"b"}'])
def test_an_array_that_is_cut_off_never_passes_for_whole(write, end):
    assert read(write("a.json", '[{"text":"a"},' + end), ["text"]).reasons == [None, "cut-off JSON"]


@pytest.mark.parametrize(
    "text",
    [
        '[{"text":"5" disk"},{"text":"b"},{"text":"c"}]',
        '[{"text":"a",{"text":"b"},{"text":"c"}]',
        '[{"text":"a"} {"text":"b"}]',
        '[{"text":"a"}] {"text":"b"}',
    ],
)
def test_a_fault_that_would_swallow_records_cannot_be_skipped(write, text):
    with pytest.raises(DataError, match=r"a\.json, line 1"):
        read(write("a.json", text), ["text"])


def test_the_exact_name_wins_and_two_near_ones_are_an_error(write):
    path = write("a.jsonl", '{"Text":"a","text":"b"}\n{"Text":"c"}\n')
    assert texts(path) == ["b", "c"]
    with pytest.raises(DataError, match='line 1: 2 columns could be "TEXT": "Text", "text"'):
        read(path, ["TEXT"])


def test_a_missing_column_lists_the_rows_own_fields(write):
    records = next(open_source(write("a.jsonl", '{"q":"a","r":1}\n')).chunks()).read(["text"])
    assert records.names(0) == ["q", "r"]


@pytest.mark.parametrize("text", ["", "\n", "[]", " [\n]\n"])
def test_empty_files_have_no_records(write, text):
    assert read(write("a.json", text)).rows == []


AWKWARD = st.text('a"\\,[]{}\n é😀', max_size=8)
VALUES = st.recursive(
    AWKWARD | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(AWKWARD, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.lists(VALUES, min_size=2, max_size=6), st.sampled_from([None, 1]), st.integers(1, 9))
def test_arrays_and_runs_of_objects_read_as_the_json_module_reads_them(
    write, monkeypatch, values, indent, step
):
    monkeypatch.setattr(json_array, "_STEP", step)
    rows = [{"text": value} for value in values]
    assert texts(write("a.json", json.dumps(rows, indent=indent, ensure_ascii=False))) == values
    assert texts(write("b.json", "\n".join(json.dumps(row, indent=indent) for row in rows))) == values
