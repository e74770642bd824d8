import pyarrow.parquet as pq
import pytest

import tokentint as tt
from tests.support import made_up_rows, read_jsonl, write_jsonl
from tokentint.errors import SettingError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read(path):
    return read_jsonl(path) if path.suffix == ".jsonl" else pq.read_table(path).to_pylist()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    rows = [row | {"id": f"n{number}"} for number, row in enumerate(made_up_rows(6))]
    return write_jsonl(tmp_path_factory.mktemp("columns") / "train.jsonl", rows)


@pytest.fixture(scope="module")
def store(source, gpt2):
    return tt.prepare(source, gpt2, changes={"keep": ["id"]})


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_columns_are_chosen_ordered_and_added(name, store, source, tmp_path):
    names = ["labels", "place", "attention_mask", "id", "input_ids"]
    tt.export(tt.mix([store[[4]], store[1:3]]), tmp_path / name, columns=",".join(names))
    expected = [
        [
            store[n].labels.tolist(),
            f"{source}, line {n + 1}",
            [1] * len(store[n]),
            f"n{n}",
            store[n].ids.tolist(),
        ]
        for n in (4, 1, 2)
    ]
    assert [list(row.items()) for row in read(tmp_path / name)] == [
        list(zip(names, values, strict=True)) for values in expected
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_each_view_has_its_mask(name, gpt2, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    pairs = tt.prepare([{"prompt": "a", "chosen": "b c", "rejected": "d"}], gpt2, chat_template=template)
    tt.export(pairs, tmp_path / name, columns=["rejected_attention_mask", "chosen_attention_mask"])
    assert read(tmp_path / name) == [{"rejected_attention_mask": [1] * 4, "chosen_attention_mask": [1] * 5}]


def test_nothing_is_added_unasked(store, tmp_path):
    tt.export(store, tmp_path / "out.jsonl")
    assert list(read(tmp_path / "out.jsonl")[0]) == ["record", "input_ids", "labels", "colors", "id"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": "input_ids,atention_mask"}, "Did you mean attention_mask"),
        ({"columns": "input_ids", "to": "messages"}, "It has: messages, record, place, id"),
        ({"columns": "labels,labels"}, "each given once"),
        ({"columns": []}, "one or more"),
        ({"columns": "input_ids", "to": "megatron"}, "no columns to choose"),
        ({"source": "train.jsonl"}, 'only for to="messages"'),
    ],
)
def test_mistakes_write_nothing(settings, message, store, tmp_path):
    with pytest.raises(SettingError, match=message):
        tt.export(store, tmp_path / "out", **{"to": "jsonl"} | settings)
    assert not list(tmp_path.iterdir())
