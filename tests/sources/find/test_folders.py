import json

import pytest

from tests.sources.reading import read, texts
from tokentint.errors import DataError

CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train, path: "short/part-*"}
  - {split: extra, path: [short/z.jsonl, short/a.jsonl]}
- config_name: long
  data_dir: long
---
# A data set
"""


@pytest.fixture
def folder(tmp_path, write):
    """Makes files whose one record is their own name."""

    def make(*names):
        for name in names:
            write(name, f"text\n{name}\n" if name.endswith(".csv") else json.dumps({"text": name}))
        return tmp_path

    return make


def test_a_folder_is_read_in_order_and_what_is_left_out_is_said(folder, write):
    path = folder(
        "b.csv", "a.jsonl", "sub/c.json", ".hidden/d.jsonl", "README.md", "notes.docx", "out/rows.jsonl"
    )
    write("out/manifest.json", '{"format": 1, "tokentint": "0.1.0"}')
    folder("unfinished/.tokentint", "unfinished/builds/1/tokenizer/vocab.json")
    assert texts(path) == ["a.jsonl", "b.csv", "sub/c.json"]
    assert texts(f"{path}/**/*.json*") == ["a.jsonl", "sub/c.json"]
    assert 'left out "notes.docx"' in read(path).warnings
    assert 'store "out"' in read(path).warnings
    with pytest.raises(DataError, match="is a prepared store"):
        read(path / "out")


@pytest.mark.parametrize(
    "layout", ["{}.csv", "data/{}-00000-of-00001.jsonl", "{}/part.jsonl", "reviews_{}2.jsonl"]
)
def test_named_splits(folder, layout):
    path = folder(*map(layout.format, ["train", "dev", "test", "unsupervised"]))
    assert texts(path) == [layout.format("train")]
    assert 'took the split "train", and not ' in read(path).warnings
    assert all(layout.format(name) in read(path).warnings for name in ("dev", "test", "unsupervised"))
    assert texts(path, split="validation") == [layout.format("dev")]
    assert texts(path, split="unsupervised") == [layout.format("unsupervised")]
    with pytest.raises(DataError, match=r'no split "other"\.\nPass split with one of .*"test"'):
        read(path, split="other")


def test_held_out_files_stay_out_of_training(folder):
    path = folder("latest.jsonl", "test.jsonl")
    assert texts(path) == ["latest.jsonl"]
    assert 'not "test"' in read(path).warnings


def test_a_split_chooses_among_named_files_and_is_never_ignored(folder):
    path = folder("data.csv", "test.csv")
    assert texts([path / "data.csv", path / "test.csv"], split="test") == ["test.csv"]
    assert texts(path / "data.csv", split="train") == ["data.csv"]
    with pytest.raises(DataError, match='no split "test"'):
        read(path / "data.csv", split="test")


def test_configurations_from_the_card_or_from_folders(folder, write):
    path = folder("short/part-1.jsonl", "short/a.jsonl", "short/z.jsonl", "long/train.csv", "long/test.csv")
    assert texts(path, config="long") == ["long/train.csv"]
    write("README.md", CARD)
    assert texts(path, config="short") == ["short/part-1.jsonl"]
    assert texts(path, config="short", split="extra") == ["short/z.jsonl", "short/a.jsonl"]
    assert texts(path, config="long", split="test") == ["long/test.csv"]
    with pytest.raises(DataError, match='config with one of "short", "long"'):
        read(path)


def test_a_name_with_brackets_is_a_name_and_paths_may_come_from_a_generator(folder):
    path = folder("a[1].csv", "a1.csv")
    assert texts(path / "a[1].csv") == ["a[1].csv"]
    assert texts(path.glob("a1*")) == ["a1.csv"]


def test_what_is_not_there(folder):
    path = folder("sub/notes.docx", "train.jsonl")
    for source, message in [
        ("trian.jsonl", r"Did you mean .*train\.jsonl"),
        ("*.csv", "No file matches"),
        ("sub", "no data files"),
    ]:
        with pytest.raises(DataError, match=message):
            read(path / source)
