import itertools
import types

import datasets
import numpy as np
import pandas as pd
import pytest

from tests.sources.formats.test_arrow import CHATS
from tests.sources.reading import ROWS, read, texts
from tokentint.errors import DataError
from tokentint.sources import open_source


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        pd.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: map(types.MappingProxyType, rows),
        lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([4, 3, 2, 1, 0]).with_format("numpy"),
    ],
)
def test_collections_give_the_same_records(make):
    found = read(make(ROWS))
    assert (found.rows, found.places) == (ROWS, [f"index {at}" for at in range(5)])


def test_a_data_set_loses_the_keys_that_its_schema_added():
    chats = datasets.Dataset.from_list(CHATS)
    assert read(chats, ["messages"]).rows == read(chats.to_iterable_dataset(), ["messages"]).rows == CHATS


def test_a_data_sets_transform_is_applied():
    data = datasets.Dataset.from_list([{"text": "a"}])
    assert texts(data.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})) == ["A"]


def test_splits_of_a_dataset_dict_in_memory_and_on_disk(tmp_path):
    parts = {"test": ROWS[:1], "train": ROWS}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})
    splits.save_to_disk(tmp_path)
    for source in (splits, tmp_path):
        assert read(source).rows == ROWS
        assert 'took the split "train", and not "test"' in read(source).warnings
        assert read(source, split="test").rows == ROWS[:1]


def test_odd_values_matter_only_where_they_are_used():
    loop = []
    loop += [loop, loop]
    rows = [{"text": "a", "odd": odd} for odd in (object(), "\ud800", loop, 2**80, np.int64(3), np.str_("b"))]
    assert texts(rows) == ["a"] * 6
    found = read([*rows, "text"], ["odd"])
    assert found.reasons == [
        "unusable value",
        "invalid Unicode",
        "nested too deeply",
        *[None] * 3,
        "not an object",
    ]
    assert [row["odd"] for row in found.rows[3:6]] == [2**80, 3, "b"]


def test_a_broken_key_spoils_only_the_field_that_holds_it():
    rows = [{"text": "a", "\ud800": 1, "odd": {"\ud800": 1}}]
    assert texts(rows) == ["a"]
    assert read(rows, ["odd"]).reasons == ["invalid Unicode"]


def test_an_endless_generator_with_a_limit():
    assert texts(({"text": str(n)} for n in itertools.count()), limit=3) == ["0", "1", "2"]


def test_the_digest_follows_the_content():
    for make in (list, datasets.Dataset.from_list):
        digests = [open_source(make(rows)).digest for rows in (ROWS, [dict(row) for row in ROWS], ROWS[::-1])]
        assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("source", [7, None, b"a.csv", {"text": "a"}])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(DataError, match="not a source"):
        open_source(source)
