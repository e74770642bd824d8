"""DPO on packed pairs gives what it gives on each side alone."""

import copy

import peft
import pytest
import torch
import transformers

import tokentint as tt
from tests.adapters.attention.forests import FAMILIES, tiny
from tests.adapters.helpers import tiny_bloom, weights
from tests.adapters.preferences.made_pairs import (
    descend_alone,
    dpo_trainer,
    logged,
    loss_alone,
    other_weights,
    pair_store,
    record_pairs,
)
from tokentint.errors import SettingError

EVERY_STEP = {"logging_steps": 1, "per_device_train_batch_size": 1}
AT_ONCE = {"logging_steps": 1, "per_device_train_batch_size": 16}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return pair_store(tmp_path_factory.mktemp("pairs") / "store", 7)


def assert_same_weights(model, expected):
    """A step of 0.1 times the gradient, so gradients agree within 1e-4."""
    torch.testing.assert_close(weights(model), weights(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_is_the_mean_over_its_pairs_each_side_alone(family, pairs, tmp_path):
    expected = tiny(family)
    logs = descend_alone(expected, other_weights(family), [pairs])
    assert (weights(expected) - weights(tiny(family))).abs().max() > 1e-3
    for share_prefixes in False, True:
        model, arguments = tiny(family), EVERY_STEP | {"gradient_accumulation_steps": 8}
        packing = {"pack": True, "share_prefixes": share_prefixes}
        trainer = dpo_trainer(model, other_weights(family), pairs, tmp_path, arguments, **packing)
        seen = record_pairs(trainer)
        trainer.train()
        assert len(set(map(len, seen))) > 1, "the rows should hold different numbers of pairs"
        assert logged(trainer) == pytest.approx(logs, abs=1e-4)
        assert_same_weights(model, expected)


PAIRWISE = ["sigmoid", "hinge", "ipo", "exo_pair", "robust", "discopop", "sigmoid_norm", "udpo"]
OTHERS = ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "aot", "aot_unpaired", "sft"]
EXPERTS = {"num_local_experts": 4, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize(
    ("family", "changes", "arguments"),
    [
        ("llama", {}, {"loss_type": PAIRWISE + OTHERS, "loss_weights": [0.02] * 16, "label_smoothing": 0.1}),
        (
            "llama",
            {},
            {"ld_alpha": 0.3, "f_divergence_type": "js_divergence", "gradient_checkpointing": True},
        ),
        ("llama", {}, {"ld_alpha": 0.3, "precompute_ref_log_probs": True, "use_weighting": True}),
        ("mixtral", EXPERTS, {}),
    ],
)
def test_losses_and_metrics_are_those_of_trl_on_padded_rows(family, changes, arguments, pairs, tmp_path):
    runs = []
    for packing in {}, {"pack": True, "share_prefixes": True}:
        models = tiny(family, **changes), other_weights(family, **changes)
        runs.append(dpo_trainer(*models, pairs, tmp_path, AT_ONCE | arguments, **packing))
        runs[-1].train()
    padded, packed = (run.state.log_history[0] for run in runs)
    assert padded["grad_norm"] > 1e-3
    assert packed == pytest.approx(padded, rel=1e-4, abs=1e-5)
    assert_same_weights(runs[1].model, runs[0].model)


def test_metrics_do_not_depend_on_how_pairs_fall_into_batches(pairs, tmp_path):
    logs = []
    for arguments in AT_ONCE, EVERY_STEP | {"gradient_accumulation_steps": 8}:
        trainer = dpo_trainer(tiny("llama"), other_weights("llama"), pairs, tmp_path, arguments, pack=True)
        trainer.train()
        logs.append(trainer.state.log_history[0])
    assert logs[1] == pytest.approx(logs[0], rel=1e-4, abs=1e-5)


def test_only_targets_reach_the_output_head(pairs, tmp_path, monkeypatch):
    from trl.kernels import ChunkedLogProbFunction

    scored, apply = [], ChunkedLogProbFunction.apply

    def counting(states, *more):
        scored.append(len(states))
        return apply(states, *more)

    monkeypatch.setattr(ChunkedLogProbFunction, "apply", counting)
    dpo_trainer(tiny("llama"), tiny("llama"), pairs, tmp_path, AT_ONCE, pack=True).train()
    assert scored == [sum(view.trained.sum() for pair in pairs for view in pair.views.values())] * 2


def test_a_run_evaluates_resumes_and_leaves_both_models_as_they_were(pairs, tmp_path):
    def start(data=pairs, **options):
        arguments = {
            "save_strategy": "steps",
            "save_steps": 1,
            "num_train_epochs": 2,
            "eval_strategy": "epoch",
        }
        models = tiny("mistral"), other_weights("mistral")
        return dpo_trainer(*models, data, tmp_path, EVERY_STEP | arguments, eval_dataset=pairs[:3], **options)

    whole, resumed = start(pack=True), start(pack=True)
    seen, seen_again = record_pairs(whole), record_pairs(resumed)
    whole.save_model(tmp_path / "before")
    reference_config = whole.ref_model.config.to_dict()
    whole.train()
    resumed.train(tmp_path / "checkpoint-1")
    assert seen_again == seen[1:]
    assert sorted(number for step in seen for number in step) == sorted([*range(7)] * 2)

    expected, reference = tiny("mistral"), other_weights("mistral")
    descend_alone(expected, reference, [pairs[step] for step in seen])
    assert_same_weights(whole.model, expected)
    assert_same_weights(resumed.model, expected)
    during = [entry["eval_loss"] for entry in whole.state.log_history if "eval_loss" in entry][-1]
    for loss, part in (during, pairs[:3]), (whole.evaluate(pairs[3:])["eval_loss"], pairs[3:]):
        assert loss == pytest.approx(loss_alone(expected, reference, part).item(), abs=1e-4)

    assert whole.ref_model.config.to_dict() == reference_config
    assert whole.model.config._attn_implementation == whole.ref_model.config._attn_implementation == "sdpa"
    before, after = ((tmp_path / name / "config.json").read_text() for name in ("before", "checkpoint-1"))
    assert after == before
    with pytest.raises(SettingError, match="ignore_data_skip"):
        start(pairs[1:], pack=True).train(tmp_path / "checkpoint-1")


def test_precomputing_covers_whatever_a_mix_draws_in_later_epochs(pairs, tmp_path):
    more = pair_store(tmp_path / "more", 5, first=7)
    both, every = tt.mix({"a": pairs, "b": more}, weights=[1, 1], size=4), [*pairs, *more]
    model, arguments = tiny("llama"), {"precompute_ref_log_probs": True, "num_train_epochs": 3}
    trainer = dpo_trainer(model, None, both, tmp_path, arguments, pack=True)
    seen = record_pairs(trainer)
    trainer.train()
    assert len({number for step in seen for number in step}) > 4
    expected = tiny("llama")
    descend_alone(expected, tiny("llama"), [[every[number] for number in step] for step in seen])
    assert_same_weights(model, expected)


def test_other_pairs_are_not_given_the_precomputed_scores(pairs, tmp_path):
    arguments = {"precompute_ref_log_probs": True}
    trainer = dpo_trainer(tiny("llama"), None, pairs, tmp_path, arguments, pack=True)
    trainer.train_dataset = pairs[::-1]
    with pytest.raises(SettingError, match="train_dataset has been replaced"):
        trainer.train()


@pytest.mark.parametrize("pack", [False, True])
def test_a_run_does_not_resume_with_packing_switched(pack, pairs, tmp_path):
    def start(pack, **arguments):
        return dpo_trainer(tiny("llama"), tiny("llama"), pairs, tmp_path, EVERY_STEP | arguments, pack=pack)

    saving = {"save_strategy": "steps", "save_steps": 1}
    start(pack, max_steps=1, **saving).train()
    assert start(pack, max_steps=2).train(True).global_step == 2
    with pytest.raises(SettingError, match=f"trained {'with' if pack else 'without'} pack.*\n.*ignore_data_"):
        start(not pack, max_steps=2).train(True)
    start(not pack, max_steps=2, ignore_data_skip=True, **saving).train(True)
    assert start(not pack, max_steps=3).train(True).global_step == 3


@pytest.mark.parametrize("pack", [False, True])
def test_resuming_warns_that_a_synced_reference_is_not_restored(pack, pairs, tmp_path, recwarn):
    def train(steps, checkpoint=None):
        arguments = {"sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": steps}
        arguments |= EVERY_STEP | {"save_strategy": "steps", "save_steps": 1}
        dpo_trainer(tiny("llama"), tiny("llama"), pairs, tmp_path, arguments, pack=pack).train(checkpoint)
        return [each for each in recwarn if "sync_ref_model" in str(each.message)]

    assert not train(1)
    assert not train(2, True), "the reference had not been updated yet"
    assert train(3, True)


def test_a_synced_reference_is_used_as_it_changes(pairs, tmp_path):
    arguments = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0}
    model, expected = tiny("llama"), tiny("llama")
    trainer = dpo_trainer(model, tiny("llama"), pairs, tmp_path, EVERY_STEP | arguments, pack=True)
    seen = record_pairs(trainer)
    trainer.train()
    for step in seen:
        descend_alone(expected, copy.deepcopy(expected), [pairs[step]])
    assert_same_weights(model, expected)


@pytest.mark.parametrize("precompute", [False, True])
def test_an_adapter_is_trained_against_its_base_model(precompute, pairs, tmp_path):
    arguments = {"precompute_ref_log_probs": precompute, "gradient_checkpointing": True}
    lora = peft.LoraConfig(**LORA, init_lora_weights=False)
    trainer = dpo_trainer(tiny("llama"), None, pairs, tmp_path, arguments, pack=True, peft_config=lora)
    expected, seen = peft.get_peft_model(tiny("llama"), lora), record_pairs(trainer)
    expected.load_state_dict(trainer.model.state_dict())
    before = weights(expected)
    trainer.train()
    descend_alone(expected, tiny("llama"), [pairs[step] for step in seen])
    assert (weights(expected) - before).abs().max() > 1e-3
    assert_same_weights(trainer.model, expected)


@pytest.mark.parametrize("place", ["model", "reference"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (tiny_bloom, "not safe for Bloom.*\nLeave out pack.$"),
        (lambda: tiny("llama", "eager"), "packed pairs.*\nLeave out pack, or load the model without attn_"),
    ],
)
def test_a_model_that_cannot_attend_to_forests_is_refused(place, make, message, pairs, tmp_path):
    models = (make(), tiny("llama")) if place == "model" else (tiny("llama"), make())
    with pytest.raises(SettingError, match=message):
        dpo_trainer(*models, pairs, tmp_path, pack=True).train()
    assert not any(part._forward_pre_hooks for model in models for part in model.modules())


def test_what_cannot_be_right_is_refused(pairs, tmp_path):
    class TakesForests(transformers.LlamaForCausalLM):
        def forward(self, input_ids, visible_until=None, **more): ...

    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, options, message in [
        (tiny("llama"), {"share_prefixes": True}, "share_prefixes cannot apply.*\n.*pack=True"),
        (tiny("llama"), {"pack": True, "peft_config": prompts}, "virtual tokens"),
        (tiny("llama"), {"pack": True, "loss_weights": {"assistant": 0.5}}, "would ignore them"),
        (TakesForests(tiny("llama").config), {"pack": True}, "skips the forward"),
    ]:
        with pytest.raises(SettingError, match=message):
            dpo_trainer(model, tiny("llama"), pairs, tmp_path, **options).train()
