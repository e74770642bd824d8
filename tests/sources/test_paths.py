import json

import pandas as pd
import pytest

import tokentint as tt
from tests.sources.reading import read
from tests.support import write_jsonl
from tokentint.sources import has_column, open_source

ROWS = [{"info": {"Answer": "42", "tries": [{"n": 1}, {"n": 2}]}, "other": "x"}]
PATHS = {"info.answer": "42", "info.tries.0.n": 1, "info.tries.-1.n": 2}


@pytest.mark.parametrize(
    "save",
    [
        lambda path: write_jsonl(path, ROWS),
        lambda path: path.write_text(json.dumps(ROWS)),
        lambda path: pd.DataFrame(ROWS).to_parquet(path),
        lambda path: pd.DataFrame(ROWS).to_csv(path, index=False),
        lambda path: pd.DataFrame([ROWS[0] | {"info": json.dumps(ROWS[0]["info"])}]).to_csv(
            path, index=False
        ),
    ],
)
def test_a_path_leads_into_every_format_and_its_top_column_counts_as_read(tmp_path, save):
    save(tmp_path / "rows")
    assert read(tmp_path / "rows", [*PATHS, "info.tries.2.n", "other.n"]).rows == [PATHS]
    with open_source(tmp_path / "rows") as source:
        assert next(source.chunks()).read(list(PATHS)).unread() == {"other": 0}
        assert [has_column(source.samples()[0][0], name) for name in ("info.answer", "info.n")] == [
            True,
            False,
        ]


def test_a_column_of_that_very_name_wins():
    both = {"a.b": "own", "a": {"b": "inner"}}
    assert read([both, {"a": {"b": "inner"}}], ["a.b"]).rows == [{"a.b": "own"}, {"a.b": "inner"}]
    with open_source([both]) as source:
        assert next(source.chunks()).read(["a.b"]).unread() == {"a": 0}


def test_broken_json_text_breaks_its_row():
    rows = [{"a": '{"b": 1'}, {"a": '{"b": "\\ud800"}'}, {"a": '{"b": 1}'}]
    assert read(rows, ["a.b"]).reasons == ["bad JSON", "invalid Unicode", None]


def test_a_field_may_be_a_path(gpt2):
    data = tt.prepare(
        [{"prompt": "6*7=", "info": {"answer": "42"}}], gpt2, fields={"completion": "info.answer"}
    )
    assert data[0].text == "6*7=42<|endoftext|>"
