import json

import pandas as pd
import pytest

import tokentint as tt
from tests.support import GPT2, run_command, shard_bytes, write_jsonl
from tokentint.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::tokentint.preparation.PreparationWarning")

END = "<|endoftext|>"
ROWS = [{"word": "one", "times": 1}, {"word": "none", "times": 0}, {"word": "three", "times": 3}]


def repeated(record):
    return [{"prompt": f"{record['word']} {n}", "completion": "!"} for n in range(int(record["times"]))]


@pytest.fixture
def words(tmp_path):
    return write_jsonl(tmp_path / "words.jsonl", ROWS)


def test_a_record_gives_one_several_or_none_and_keeps_its_place(words, gpt2, any_chunk_size):
    data = tt.prepare(words, gpt2, transform=repeated)
    assert [(example.text, example.record, example.place) for example in data] == [
        (f"one 0!{END}", 0, f"{words}, line 1"),
        *((f"three {n}!{END}", 2, f"{words}, line 3") for n in range(3)),
    ]
    assert [(skip.record, skip.place, skip.reason) for skip in data.skipped()] == [
        (1, f"{words}, line 2", "left out by the transform")
    ]
    assert [data.summary[key] for key in ("recipe", "records", "skipped")] == ["completion", 3, 1]
    assert sorted(map(len, data.split(1))) == [1, 3]
    assert tt.prepare(words, gpt2, transform=repeated).summary["reused"]


@pytest.mark.parametrize(
    ("name", "save", "position"),
    [
        ("a.csv", lambda table, path: table.to_csv(path, index=False), "line 4"),
        ("a.parquet", lambda table, path: table.to_parquet(path), "row 3"),
        ("a.json", lambda table, path: table.to_json(path, orient="records", indent=1), "line 10, item 3"),
    ],
)
def test_every_format_hands_over_whole_records(tmp_path, gpt2, name, save, position):
    save(pd.DataFrame(ROWS), tmp_path / name)
    last = tt.prepare(tmp_path / name, gpt2, transform=repeated)[-1]
    assert (last.text, last.place) == (f"three 2!{END}", f"{tmp_path / name}, {position}")


def test_a_store_is_not_reused_for_another_closure(words, gpt2, tmp_path):
    def prepared(ending):
        return tt.prepare(words, gpt2, transform=lambda r: {"text": r["word"] + ending}, out=tmp_path / "s")

    assert [prepared(ending)[0].text for ending in "ab"] == [f"onea{END}", f"oneb{END}"]


def test_a_lambda_gives_the_same_shards_with_workers(words, gpt2, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENTINT_CHUNK_BYTES", "1")
    for workers in (1, 2):
        out = tmp_path / str(workers)
        tt.prepare(words, gpt2, transform=lambda record: repeated(record), workers=workers, out=out)
    assert shard_bytes(tmp_path / "1") == shard_bytes(tmp_path / "2")


def test_an_exception_names_the_row_and_can_be_skipped(words, gpt2):
    def inverse(record):
        return {"text": str(1 / record["times"])}

    with pytest.raises(DataError, match=r"words.jsonl, line 2: the transform raised ZeroDivision") as raised:
        tt.prepare(words, gpt2, transform=inverse)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    data = tt.prepare(words, gpt2, transform=inverse, on_error="skip")
    assert (len(data), data.summary["skipped_by_reason"]) == (2, {"transform failed": 1})


def test_a_record_is_skipped_whole_if_part_of_what_it_gave_is_bad(words, gpt2):
    def spoilt(record):
        yield {"text": record["word"]}
        yield {"text": None if record["times"] == 1 else "again"}

    data = tt.prepare(words, gpt2, transform=spoilt, on_error="skip")
    assert [example.record for example in data] == [1, 1, 2, 2]
    assert [(skip.record, skip.reason) for skip in data.skipped()] == [(0, "null field")]


def test_limit_and_fraction_count_the_records_of_the_source(tmp_path, gpt2, any_chunk_size):
    path, seen = write_jsonl(tmp_path / "a.jsonl", ROWS[::-1] * 2), []
    assert (
        len(tt.prepare([path, path], gpt2, transform=lambda r: seen.append(r) or repeated(r), limit=3)) == 4
    )
    assert len(seen) == 3
    assert len(tt.prepare(path, gpt2, transform=repeated, fraction=0.5)) == 4


def test_what_cannot_be_read_spoils_a_row_only_if_the_transform_passes_it_to_the_recipe(write, gpt2):
    path = write("a.jsonl", '{"text": "a", "odd": "\\ud800"}\n{"text": "b", "odd": "fine"}\n')
    assert len(tt.prepare(path, gpt2, transform=dict)) == 2
    with pytest.raises(DataError, match=r"line 1: .* half of a surrogate"):
        tt.prepare(path, gpt2, transform=lambda record: {"text": record["odd"]})
    with pytest.raises(DataError, match=r"index 0: .* holds a object object"):
        tt.prepare([{"text": object()}], gpt2, transform=dict)


def test_a_forgotten_return_and_a_wrong_type_are_explained(words, gpt2):
    with pytest.raises(DataError, match="gave no record for any of 3 records"):
        tt.prepare(words, gpt2, transform=lambda record: None)
    with pytest.raises(DataError, match="line 1: the transform gave a str"):
        tt.prepare(words, gpt2, transform=lambda record: record["word"])


def test_the_command_loads_a_file_that_imports_its_neighbour(words, write, tmp_path):
    write("code/ending.py", "ENDING = '?'\n")
    code = write(
        "code/ask.py", "from ending import ENDING\ndef ask(r): return {'text': r['word'] + ENDING}\n"
    )
    flags = ("--tokenizer", GPT2, "--transform", f"{code}:ask", "--out", tmp_path / "s", "--json")
    assert json.loads(run_command("prepare", words, *flags).stdout)["examples"] == 3
    assert tt.open(tmp_path / "s")[0].text == f"one?{END}"


@pytest.mark.parametrize(
    ("named", "complaint"),
    [
        ("tidy.py", "names no function"),
        ("absent.py:tidy", "there is no file"),
        ("no_such_module:tidy", "ModuleNotFoundError"),
        ("json:tidy", 'has no function "tidy"'),
    ],
)
def test_a_name_that_leads_to_no_function_is_explained(words, gpt2, named, complaint):
    with pytest.raises(SettingError, match=complaint):
        tt.prepare(words, gpt2, transform=named)
