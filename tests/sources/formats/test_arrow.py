import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.reading import ROWS, read, texts
from tokentint.errors import DataError
from tokentint.sources import open_source

CHATS = [
    {"messages": [{"role": "user", "content": "Lamp"}, {"role": "assistant", "call": {"on": True}}]},
    {"messages": [{"role": "assistant", "call": {"city": "Oslo", "days": [1, None]}}]},
    {"messages": None},
]


@pytest.fixture
def parquet(tmp_path):
    def save(table, **options):
        pq.write_table(
            pa.Table.from_pylist(table) if isinstance(table, list) else table,
            tmp_path / "a.parquet",
            **options,
        )
        return tmp_path / "a.parquet"

    return save


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("group", [2, 100])
def test_parquet_rows_and_places(parquet, group):
    found = read(parquet(ROWS, row_group_size=group))
    assert (found.rows, found.places) == (ROWS, [f"row {row}" for row in range(1, 6)])


def test_one_large_row_group_of_repeated_text_is_cut_by_its_real_size(parquet, monkeypatch):
    monkeypatch.setenv("TOKENTINT_CHUNK_BYTES", "100000")
    chunks = list(open_source(parquet([{"text": "moss" * 250}] * 2000)).chunks())
    assert max(len(chunk.load()) for chunk in chunks) < 210_000
    assert sum(chunk.count() for chunk in chunks) == 2000


def test_keys_that_the_schema_added_are_taken_out(parquet):
    assert read(parquet(CHATS), ["messages"]).rows == CHATS


def test_maps_categories_and_unmarked_text(parquet):
    table = pa.table(
        {
            "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())),
            "kind": pa.array(["x"]).dictionary_encode(),
            "raw": ["é".encode()],
        }
    )
    assert read(parquet(table), table.column_names).rows == [{"map": {"a": 1}, "kind": "x", "raw": "é"}]


def test_invalid_text_spoils_one_row_and_only_if_used(parquet):
    path = parquet(pa.table({"text": [*"abc"], "bad": pa.array([b"a", b"\xff", b"c"]).view(pa.string())}))
    assert texts(path) == [*"abc"]
    assert read(path, ["bad"]).reasons == [None, "invalid Unicode", None]


def test_a_cut_off_parquet_file_is_refused(parquet, write):
    with pytest.raises(DataError, match="damaged or cut off"):
        read(write("b.parquet", parquet(ROWS).read_bytes()[:-20]))


def test_arrow_files_and_tables(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert read(tmp_path / "a.arrow").rows == read(table).rows == ROWS
