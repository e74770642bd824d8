"""Batches given to real models as they are."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BartConfig, GPT2Config, T5Config

from tests.plan.made import qa
from tests.support import SMOLLM2
from tokentint.adapters.torch import DataLoader
from tokentint.batch import Loader

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.fixture(scope="module", params=[DISTILGPT2, SMOLLM2])
def model(request):
    return AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def store(make):
    ids = np.random.default_rng(0).integers(100, 5000, (5, 12)).tolist()
    return make([qa(row[: 1 + n], row[6 : 12 - n % 3 * 2]) for n, row in enumerate(ids)])


@torch.no_grad()
def mean_loss(model, loader):
    sums = [
        (model(**batch).loss.item() * loader.trained_tokens(), loader.trained_tokens()) for batch in loader
    ]
    return sum(loss for loss, _ in sums) / sum(count for _, count in sums)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_and_padded_loss_equal_the_loss_of_each_example_alone(model, store, attention):
    model.set_attn_implementation(attention)
    losses = []
    with torch.no_grad():
        for example in store:
            ids = torch.tensor(example.ids.tolist())
            each = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            losses += each[example.trained[1:].tolist()].tolist()
    packed = Loader(store, 2, 28, pack=True, tensors="pt")
    assert len(packed.rows()) == 2
    assert mean_loss(model, packed) == pytest.approx(np.mean(losses), abs=1e-4)
    assert mean_loss(model, Loader(store, 3, tensors="pt")) == pytest.approx(np.mean(losses), abs=1e-4)


@torch.no_grad()
def test_packed_examples_do_not_attend_to_each_other(model, make):
    def second_logits(token, **spoil):
        store = make([qa([500], [token]), qa([800], [900, 900])])
        return model(**Loader(store, 1, 7, pack=True, tensors="pt").batch(0), **spoil).logits[0, 3:]

    assert torch.allclose(second_logits(600), second_logits(700), atol=1e-5)
    ones = {"attention_mask": torch.ones(1, 7, dtype=torch.long)}
    assert not torch.allclose(second_logits(600, **ones), second_logits(700, **ones), atol=1e-2)


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"padding_side": "left"}])
def test_a_batch_of_only_filler_has_zero_loss_and_zero_gradient(model, store, options):
    batch = Loader(store[:1], 2, 12, rank=1, world_size=2, tensors="pt", **options).batch(0)
    loss = model(**batch).loss
    [gradient] = torch.autograd.grad(loss, model.get_input_embeddings().weight)
    assert (loss.item(), gradient.abs().max().item()) == (0, 0)


@torch.no_grad()
def test_ranks_weighted_by_the_steps_targets_give_the_loss_of_one_large_batch(model, store):
    total = 0
    for rank in range(2):
        loader = Loader(store, 3, rank=rank, world_size=2, tensors="pt")
        [batch] = loader
        total += model(**batch | {"num_items_in_batch": loader.trained_tokens(all_ranks=True)}).loss.item()
    assert total == pytest.approx(mean_loss(model, Loader(store, 6, tensors="pt")), abs=1e-4)


@pytest.mark.filterwarnings("ignore:made takes at most")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_row_may_be_wider_than_the_models_positions(make, attention):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=6, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    store = make([qa([10 + n] * n, [20, 21]) for n in (1, 2, 3)], max_length=6)
    packed = mean_loss(model, Loader(store, 1, 32, pack=True, tensors="pt"))
    assert packed == pytest.approx(mean_loss(model, Loader(store, tensors="pt")), abs=1e-4)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_has_zero_loss_and_zero_gradient_on_only_filler(kind, workers, store):
    if kind == "t5":
        config = T5Config(vocab_size=8, d_model=16, d_ff=8, num_layers=1, decoder_start_token_id=0)
    else:
        config = BartConfig(vocab_size=8, d_model=16, encoder_layers=1, decoder_layers=1)
    model = AutoModelForSeq2SeqLM.from_config(config)
    [batch] = DataLoader(store[:1], 2, rank=1, world_size=2, encoder_decoder=True, num_workers=workers)
    assert batch["labels"].tolist() == [[-100], [-100]]
    output = model(**{key: value.to("cpu") for key, value in copy.deepcopy(batch).items()})
    output.loss.backward()
    assert output.loss.item() == 0
    assert type(output.loss) is type(output.logits) is torch.Tensor
    assert not any(parameter.grad.any() for parameter in model.parameters())
