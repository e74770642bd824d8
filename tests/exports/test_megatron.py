import numpy as np
import pytest

from tests.adapters.helpers import ANSWER
from tests.stores import make_store
from tokentint.adapters import export

pytest.importorskip(
    "megatron.core", reason="megatron-core is tested in its own environment: make test-litgpt"
)
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder


@pytest.mark.parametrize("mmap", [True, False])
def test_megatrons_reader_finds_ids_loss_mask_and_colours(mmap, data, tmp_path):
    export(data, tmp_path / "out", "megatron")
    for name, attribute in (("out", "ids"), ("out_loss_mask", "trained"), ("out_colors", "colors")):
        read = IndexedDataset(str(tmp_path / name), mmap=mmap)
        assert [read[n].tolist() for n in range(len(read))] == [getattr(e, attribute).tolist() for e in data]
        assert read.document_indices.tolist() == list(range(22))


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65536, np.uint16), (65537, np.int32)])
def test_the_bytes_are_those_of_megatrons_own_writer(vocab_size, dtype, tmp_path):
    import torch

    examples = [[([vocab_size - 1] * n * 9000, 0, 0), ([n, 2], 3, ANSWER)] for n in range(1, 18)]
    store = make_store(tmp_path / "store", examples, vocab_size=vocab_size)
    export(store, tmp_path / "ours.bin")

    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for example in store:
        builder.add_item(torch.from_numpy(example.ids.astype(np.int64)))
        builder.end_document()
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()
