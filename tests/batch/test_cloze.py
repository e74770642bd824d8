import numpy as np
import pytest
import torch
from transformers import EvalPrediction

from tests.plan.made import CLOZE, cloze
from tokentint.batch import Accuracy, Loader, fill_slots
from tokentint.errors import SettingError


@pytest.fixture(scope="module")
def store(make):
    return make([cloze([10]), cloze([11, 12]), cloze([13]), cloze([14])], CLOZE, labels=[1, 0, 0, -1])


@pytest.mark.parametrize("tensors", ["np", "pt"])
def test_slots_are_filled_in_a_copy(store, tensors):
    batch = Loader(store, 2, shuffle=False, tensors=tensors).batch(0)
    keyed = fill_slots(batch["key_input_ids"], batch["key_trigger_mask"], [70, 71])
    keyed = fill_slots(keyed, batch["key_prompt_mask"], [[80, 81], [82, 83]])
    assert keyed.tolist() == [[10, 70, 71, 80, 81, 32, 0], [11, 12, 70, 71, 82, 83, 32]]
    assert type(keyed) is type(batch["key_input_ids"])
    assert batch["key_input_ids"][0, 1] == 30
    with pytest.raises(SettingError, match="has 2 slots"):
        fill_slots(batch["input_ids"], batch["prompt_mask"], [80, 81, 82])


def logits_for(batch):
    """Token 20 is the likeliest everywhere, but 21 and 22 together beat it at the slot of rows 0 and 1."""
    logits = np.zeros((*batch["input_ids"].shape, 40), np.float32)
    logits[..., 20] = 5
    for row in (0, 1):
        logits[row, batch["predict_mask"][row], 21:23] = 4.5
    return logits


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_accuracy_sums_each_classs_tokens_at_the_slot_and_skips_unlabelled_rows(store, convert):
    batch = Loader(store, shuffle=False).batch(0)
    logits, label, mask = map(convert, (logits_for(batch), batch["label"], batch["predict_mask"]))
    accuracy = Accuracy(store)
    assert accuracy.score(logits, label, mask) == accuracy.score(logits[mask], label) == 2 / 3
    assert accuracy.score(accuracy.class_scores(logits, mask), label) == 2 / 3


def test_accuracy_as_a_trainer_metric(store):
    batch = Loader(store, shuffle=False).batch(0)
    logits, label, mask = logits_for(batch), batch["label"], batch["predict_mask"]
    for prediction in (EvalPrediction(logits[mask], label), EvalPrediction(logits, (label, mask))):
        assert Accuracy(store)(prediction) == {"accuracy": 2 / 3}


def test_accuracy_says_what_it_lacks(store, make):
    with pytest.raises(SettingError, match="label tokens for each"):
        Accuracy([[20], []])
    with pytest.raises(SettingError, match="predict_mask"):
        Accuracy(store).score(np.zeros((1, 3, 40)), [0])
    with pytest.raises(SettingError, match="has no slot"):
        Accuracy(store).score(np.zeros((1, 3, 40)), [0], np.zeros((1, 3)))
    with pytest.raises(SettingError, match="No row has a label"):
        Accuracy(store).score(np.zeros((1, 40)), [-100])
