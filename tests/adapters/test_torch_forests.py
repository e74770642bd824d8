"""Shared prefixes and packed pairs in torch's worker processes."""

import pytest
import torch

import tokentint as tt
from tests.batch.sharing.unfolding import made_up_chats
from tests.plan.made import CHAT, PAIRS, Maker
from tokentint.adapters.torch import DataLoader, Dataset

SHARE = {"max_length": 160, "pack": True, "share_prefixes": True}


def as_lists(batches, without=()):
    return [
        {k: torch.as_tensor(v).tolist() for k, v in batch.items() if k not in without} for batch in batches
    ]


@pytest.mark.parametrize("layout", [CHAT, PAIRS], ids=["chats", "pairs"])
def test_workers_and_a_dataset_give_the_loaders_forests(tmp_path, layout):
    store = Maker(tmp_path)(made_up_chats(0, 30, pairs=layout is PAIRS), layout)
    loader = tt.Loader(store, 2, **SHARE)
    in_workers = DataLoader(store, 2, num_workers=1, multiprocessing_context="fork", **SHARE)
    for _ in range(2):
        batches = list(in_workers)
        assert batches[0]["visible_until"].dtype == torch.int64
        assert as_lists(batches) == as_lists(loader)

    rows = Dataset(store, **SHARE)
    collated = torch.utils.data.DataLoader(rows, 2, collate_fn=rows.collate)
    assert as_lists(collated) == as_lists(tt.Loader(store, 2, shuffle=False, **SHARE), without=["pair_idx"])
