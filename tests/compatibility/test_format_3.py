"""A cleaned store of format 3, a mixture of format 1, and checkpoints of forests. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pytest

import tokentint as tt
from tests.compatibility import cases
from tests.support import run_command

FOLDER = Path(__file__).parent
STORE, MIXTURE = FOLDER / "store_of_format_3", FOLDER / "mixture_of_format_1"
CHECKPOINTS = json.loads((FOLDER / "checkpoints_of_forests.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("folder", "number"), [(STORE, 3), (MIXTURE, 1)], ids=["store", "mixture"])
def test_it_is_whole(folder, number):
    assert json.loads((folder / "manifest.json").read_text())["format"] == number
    assert "is whole" in run_command("verify", folder).stdout


def test_the_store_has_the_examples_of_format_1_less_those_removed():
    released = json.loads((FOLDER / "440f836" / "examples.json").read_text())["chat"]
    data = tt.open(STORE)
    assert cases.examples_of(data) == released[1:]
    assert [(each.place, each.reason, each.matched) for each in data.skipped()] == [
        (f"chat.jsonl, line {line}", "overlap", "test.jsonl, line 1") for line in (1, 17)
    ]


def test_the_mixture_has_its_split_and_weights():
    both = tt.mix(MIXTURE)
    assert {name: len(store) for name, store in both.stores.items()} == {"chats": 13, "weighted": 1}
    assert {name: [example.place for example in store] for name, store in both.validation.items()} == {
        "chats": ["chat.jsonl, line 15", "chat.jsonl, line 16"],
        "weighted": ["weighted.jsonl, line 3", "weighted.jsonl, line 4"],
    }
    assert (both.weights, both.loss_weight) == ((3, 1), (1, 2))
    (batch,) = tt.Loader(both.stores["weighted"])
    assert np.unique(batch["loss_weights"]).tolist() == [0, 0.5]


@pytest.mark.parametrize("name", cases.FOREST_LOADERS)
def test_a_checkpoint_of_forests_resumes_on_its_own_batches(name):
    choose, settings = cases.FOREST_LOADERS[name]
    loader = tt.Loader(choose(FOLDER), **settings)
    loader.load_state_dict(CHECKPOINTS[name]["state"])
    assert cases.digest_of(cases.following_batches(loader)) == CHECKPOINTS[name]["batches"]
