"""Programs tell the kinds of mistake apart by code, and each reader sees settings in its own spelling."""

import gzip

import pytest

from tests.sources.reading import read
from tokentint.errors import DataError
from tokentint.wording import as_flags


@pytest.mark.parametrize(
    ("name", "content", "settings", "code"),
    [
        ("a.csv", "<!doctype html>", {}, "source_format"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "moss"}', mtime=0)[:-6], {}, "source_damaged"),
        ("a.csv", "Text,TEXT\nmoss,fern\n", {}, "ambiguous_column"),
        ("train.csv", "text\nmoss\n", {"split": "test"}, "unknown_split"),
    ],
)
def test_an_error_has_a_code_and_names_its_source(write, name, content, settings, code):
    path = write(name, content)
    with pytest.raises(DataError) as caught:
        read(path, ["text"], **settings)
    assert (caught.value.code, caught.value.fields["source"]) == (code, str(path))


def test_an_unknown_split_gives_the_choices_and_the_setting(write):
    folder = write("data/train.csv", "text\nmoss\n").parent
    with pytest.raises(DataError, match='Pass split with one of "train"') as caught:
        read(folder, split="test")
    assert caught.value.fields == {"source": str(folder), "name": "test", "choices": ["train"]}
    with as_flags({"split": "--split"}):
        assert "Pass --split with" in str(caught.value)
