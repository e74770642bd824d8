"""Training on shared prefixes, against each example run alone."""

import json

import peft
import pytest
import torch
import transformers

import tokentint as tt
from tests.adapters.attention.forests import FAMILIES, store_with_prefixes, tiny
from tests.adapters.helpers import reference_loss, reference_steps, watch, weights
from tests.adapters.trainers import KINDS, make_trainer
from tokentint.errors import SettingError

both = pytest.mark.parametrize("kind", KINDS)
PACKED = {"pack": True, "max_length": 160}
SHARED = PACKED | {"share_prefixes": True}
ONE_STEP = {"per_device_train_batch_size": 3, "learning_rate": 1.0}
"""All the data is in one update, which subtracts exactly the gradient."""


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    return store_with_prefixes(tmp_path_factory.mktemp("prefixed") / "store", 8)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def shares_prefixes(batch):
    positions = batch["position_ids"]
    return bool(positions[:, 1:][positions.diff() != 1].any())


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_same_with_and_without_sharing(family, prefixed, tmp_path):
    loss = reference_loss(tiny(family), prefixed).item()
    expected = weights(reference_steps(tiny(family), [prefixed], 1.0))
    for kind in KINDS:
        for settings in (PACKED, SHARED):
            model = tiny(family)
            seen = watch(model)
            result = make_trainer(kind, model, prefixed, tmp_path, ONE_STEP, **settings).train()
            assert [shares_prefixes(batch) for batch in seen] == [settings is SHARED]
            assert result.training_loss == pytest.approx(loss, abs=1e-4)
            assert_close(weights(model), expected)


@both
def test_lora_with_checkpointing(kind, prefixed, tmp_path):
    def with_lora():
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(tiny("mistral"), config)

    model, arguments = with_lora(), ONE_STEP | {"gradient_checkpointing": True}
    make_trainer(kind, model, prefixed, tmp_path, arguments, **SHARED).train()
    assert_close(weights(model), weights(reference_steps(with_lora(), [prefixed], 1.0)))


@both
def test_it_says_so_and_leaves_no_trace(kind, prefixed, tmp_path, capsys):
    model, in_use = tiny("llama"), []
    model.model.norm.register_forward_hook(lambda *_: in_use.append(model.config._attn_implementation))
    arguments = ONE_STEP | {"save_strategy": "epoch", "eval_strategy": "epoch"}
    trainer = make_trainer(kind, model, prefixed, tmp_path, arguments, eval_dataset=prefixed, **SHARED)
    trainer.train()
    assert capsys.readouterr().err.count("LlamaForCausalLM gets tokentint's attention") == 1
    assert (in_use[-1], model.config._attn_implementation) == ("tokentint_sdpa", "sdpa")
    assert not any(part._forward_pre_hooks for part in model.modules())
    saved = json.loads((tmp_path / "checkpoint-1" / "config.json").read_text())
    assert not any("attn_implementation" in key for key in saved)
    [during] = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert during == pytest.approx(reference_loss(model, prefixed).item(), abs=1e-4)


@both
@pytest.mark.parametrize("check_model", [True, False])
def test_the_users_attention_is_kept_and_so_cannot_share(kind, check_model, prefixed, tmp_path):
    model = tiny("llama", "eager")
    trainer = make_trainer(kind, model, prefixed, tmp_path, ONE_STEP, check_model=check_model, **SHARED)
    with pytest.raises(SettingError, match="Leave out share_prefixes, or load the model without attn_impl"):
        trainer.train()
    assert not any(part._forward_pre_hooks for part in model.modules())
    assert model.config._attn_implementation == "eager"
    assert torch.equal(weights(model), weights(tiny("llama")))


def test_a_user_who_chose_eager_attention_is_told_what_packing_then_costs(prefixed, tmp_path, capsys):
    make_trainer("Trainer", tiny("gemma3_text", "eager"), prefixed, tmp_path, ONE_STEP, **PACKED).train()
    assert "square of its width, so keep rows short, or load the model without" in capsys.readouterr().err


@both
def test_weights_on_shared_prefixes(kind, prefixed, tmp_path):
    """The second source repeats two examples, and counts double."""
    sources = tt.mix([prefixed, prefixed[:2]], weights=[2, 1], size=12, loss_weight=[1, 2])
    model, arguments = tiny("gemma3_text"), ONE_STEP | {"gradient_accumulation_steps": 4}
    seen = watch(model)
    make_trainer(kind, model, sources, tmp_path, arguments, **SHARED).train()
    assert any(map(shares_prefixes, seen))
    expected = reference_steps(tiny("gemma3_text"), [[*prefixed, *list(prefixed[:2]) * 4]], 1.0)
    assert_close(weights(model), weights(expected))


class WithoutKeywords(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, labels=None):
        return super().forward(input_ids, position_ids=position_ids, labels=labels)


@pytest.mark.parametrize("check_model", [True, False])
def test_a_forward_that_takes_no_keywords_still_gets_the_forest(check_model, prefixed, tmp_path):
    model = tiny("llama")
    model.__class__ = WithoutKeywords
    make_trainer("Trainer", model, prefixed, tmp_path, ONE_STEP, check_model=check_model, **SHARED).train()
    assert_close(weights(model), weights(reference_steps(tiny("llama"), [prefixed], 1.0)))


class WithDenseMask(transformers.LlamaForCausalLM):
    def forward(self, input_ids, visible_until=None, attention_mask=None, labels=None, **options):
        if visible_until is not None:
            place = torch.arange(input_ids.shape[1])
            attention_mask = ((place <= place[:, None]) & (place[:, None] < visible_until[:, None]))[:, None]
        return super().forward(input_ids, attention_mask, labels=labels, **options)


def test_a_forward_that_names_visible_until_is_given_it(prefixed, tmp_path, capsys):
    model = tiny("llama")
    model.__class__ = WithDenseMask
    make_trainer("Trainer", model, prefixed, tmp_path, ONE_STEP, **SHARED).train()
    assert "keeps its attention" in capsys.readouterr().err
    assert_close(weights(model), weights(reference_steps(tiny("llama"), [prefixed], 1.0)))


@both
def test_compute_loss_heeds_the_forest_outside_training(kind, prefixed, tmp_path):
    model = tiny("llama")
    trainer = make_trainer(kind, model, prefixed, tmp_path, ONE_STEP, **SHARED)
    [batch] = trainer.get_train_dataloader()
    assert_close(trainer.compute_loss(model, batch), reference_loss(model, prefixed))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Trainer", {"label_smoothing_factor": 0.1}),
        ("SFTTrainer", {"label_smoothing_factor": 0.1}),
        ("SFTTrainer", {"loss_type": "dft"}),
        ("SFTTrainer", {"bf16": True}),
    ],
)
def test_other_losses_and_metrics_are_those_of_padded_rows(kind, arguments, prefixed, tmp_path):
    logs = []
    for rows, settings in ((8, {}), (3, SHARED)):
        changes = arguments | {"per_device_train_batch_size": rows, "logging_steps": 1}
        trainer = make_trainer(kind, tiny("qwen3"), prefixed, tmp_path, changes, **settings)
        trainer.train()
        names = {"loss", "grad_norm", "entropy", "mean_token_accuracy"}
        logs.append({name: value for name, value in trainer.state.log_history[0].items() if name in names})
    assert logs[1] == pytest.approx(logs[0], rel=0.03 if "bf16" in arguments else 1e-4)
