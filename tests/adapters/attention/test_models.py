"""`use_packed_attention` and the packing check, on tiny random models."""

import copy

import pytest
import torch
import transformers

from tests.adapters.attention.forests import FAMILIES, SIZES, forest_batch, logits_alone, tiny
from tests.adapters.helpers import VOCAB, reference_loss, reference_steps, tiny_bloom, watch, weights
from tests.adapters.trainers import KINDS, make_trainer
from tokentint.adapters.packing_check import check_packing
from tokentint.adapters.torch import DataLoader
from tokentint.adapters.transformers import use_packed_attention
from tokentint.errors import SettingError


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def assert_exact_on_packed_rows(model, data):
    batch = next(iter(DataLoader(data[:6], 6, 48, pack=True)))
    assert_close(model(**batch).loss, reference_loss(model, data[:6]))


def gradients(model, logits):
    return torch.autograd.grad(logits.square().mean(), [*model.parameters()])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forest_gets_the_logits_and_gradients_of_its_paths_with_no_dense_mask(family, data, monkeypatch):
    model, batch = tiny(family), forest_batch()
    expected = logits_alone(model, batch)
    with use_packed_attention(model):
        assert_exact_on_packed_rows(model, data)
        monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", None)
        logits = model(**batch).logits
    assert_close(logits, expected)
    assert_close(gradients(model, logits), gradients(model, expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_each_batch_with_its_own_forest(reentrant):
    model, batches = tiny("mistral").train(), [forest_batch(1), forest_batch(2)]
    expected = gradients(model, sum(logits_alone(model, batch) for batch in batches))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    use_packed_attention(model)
    sum(model(**batch).logits for batch in batches).square().mean().backward()
    assert_close(tuple(parameter.grad for parameter in model.parameters()), expected)


def test_layers_need_no_keywords():
    model, batch = tiny("llama"), forest_batch()
    needed = ("attention_mask", "position_embeddings")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, a, k: (a, {key: k[key] for key in needed}), with_kwargs=True
        )
    use_packed_attention(model)
    assert_close(model(**batch).logits, logits_alone(model, batch))


def test_ordinary_inputs_and_saved_files_stay_as_they_were(tmp_path):
    model, ids = tiny("gemma3_text").eval(), forest_batch()["input_ids"][:, :9]
    padded = {"input_ids": ids, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long()}

    def results(folder):
        model.save_pretrained(tmp_path / folder)
        options = {"max_new_tokens": 4, "do_sample": False}
        generated = model.generate(**padded, **options), model.generate(ids[:1], **options)
        tensors = model(**padded).logits, *generated
        return [each.tolist() for each in tensors], (tmp_path / folder / "config.json").read_text()

    before = results("before")
    with use_packed_attention(model) as attention:
        assert use_packed_attention(model) is attention
        model(**forest_batch())
        assert results("during") == before
    assert model.config._attn_implementation == "sdpa"
    assert not any(part._forward_pre_hooks for part in model.modules())


def test_a_copy_and_a_model_with_the_same_config_work_beside_the_original(data):
    model, batch = tiny("llama"), forest_batch()
    twin = type(model)(model.config)
    use_packed_attention(model)
    assert_exact_on_packed_rows(twin, data)
    use_packed_attention(twin)
    for each in (twin, copy.deepcopy(model), model):
        assert_close(each(**batch).logits, logits_alone(each, batch))


def test_a_pass_that_is_interrupted_leaves_nothing_behind(data):
    model = tiny("llama")
    use_packed_attention(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**forest_batch())
    assert_exact_on_packed_rows(model, data)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"visible_until": None}, "visible_until is missing"),
        ({"position_ids": None}, "needs position_ids"),
        ({"attention_mask": torch.ones(2, 30)}, "no attention_mask"),
        ({"visible_until": torch.ones(2, 3)}, "different shapes"),
    ],
)
def test_a_damaged_forest_is_refused(changes, words):
    model = tiny("llama")
    use_packed_attention(model)
    with pytest.raises(SettingError, match=words):
        model(**forest_batch() | changes)


def test_a_forest_is_refused_once_the_attention_is_switched_away():
    model = tiny("llama")
    use_packed_attention(model)
    model.set_attn_implementation("eager")
    with pytest.raises(SettingError, match="do not use tokentint's attention"):
        model(**forest_batch())


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.filterwarnings("ignore:.* keeps its attention")
@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"attn_implementation": "eager"}, "attn_implementation='eager'"),
        ("gemma2", {"attn_logit_softcapping": 0.5}, "its own eager attention"),
        ("gpt_oss", EXPERTS, "its own eager attention"),
        (
            "llama4_text",
            EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]},
            "chunked",
        ),
    ],
)
def test_other_attention_packs_rightly_and_refuses_forests(family, changes, reason, data):
    model = tiny(family, **changes)
    check = check_packing(model)
    assert check.safe
    assert reason in check.why_not_shared
    use_packed_attention(model)
    assert_exact_on_packed_rows(model, data)
    with pytest.raises(SettingError, match=f"{reason}.*\nLeave out share_prefixes") as refusal:
        model(**forest_batch())
    assert refusal.value.code == "sharing_not_safe"


def test_a_position_bias_goes_to_transformers_own_function(data):
    model = tiny("llama")

    def add_bias(_, args, options):
        place = torch.arange(options["hidden_states"].shape[1])
        return args, options | {"position_bias": -0.5 * (place[:, None] - place).abs()[None, None]}

    model.model.layers[0].self_attn.register_forward_pre_hook(add_bias, with_kwargs=True)
    assert "a position bias" in check_packing(model).why_not_shared
    use_packed_attention(model)
    assert_exact_on_packed_rows(model, data)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_finds_a_model_that_packs_rightly_but_loses_the_prefix(dtype):
    """This one mixes each token with the one before it in the row, unless it starts an example."""
    model = tiny("llama").to(dtype)
    assert check_packing(model).why_not_shared is None

    def mix(_, args, options):
        positions = options["position_ids"]
        return (args[0] + args[0].roll(1, 1) * (positions > 0)[..., None],), options

    model.model.layers[0].register_forward_pre_hook(mix, with_kwargs=True)
    check = check_packing(model)
    assert check.safe
    assert "the other branches of its prefix" in check.why_not_shared


def test_the_probe_compiles_nothing():
    """Its many shapes would use up the compilations that torch allows for a function."""
    graphs = []
    model = torch.compile(tiny("llama"), backend=lambda graph, _: graphs.append(graph) or graph)
    assert use_packed_attention(model).adaptation.why_not_shared is None
    assert not graphs


def test_a_model_that_leaks_is_refused():
    with pytest.raises(SettingError, match="not safe for BloomForCausalLM"):
        use_packed_attention(tiny_bloom())


def qwen_vl():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    text = SIZES | {"vocab_size": VOCAB, "hidden_size": 32, "initializer_range": 0.2, "rope_parameters": rope}
    text |= {"head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_qwen_vl_gets_four_rows_of_positions(attention, data, tmp_path):
    model = qwen_vl()
    model.set_attn_implementation(attention)
    check = check_packing(model)
    assert not check.safe
    assert "safe in tokentint's trainers" in check.explanation
    assert "four rows of positions" in check.changes
    assert (check.why_not_shared is None) == (attention == "sdpa")
    make_trainer("Trainer", model, data[:4], tmp_path, pack=True, max_length=48).train()
    assert_close(weights(model), weights(reference_steps(qwen_vl(), [data[:4]], 0.1)))


def test_a_model_for_images_and_text_is_checked_from_its_folder(tmp_path):
    qwen_vl().save_pretrained(tmp_path)
    assert "four rows of positions" in check_packing(str(tmp_path)).changes


def qwen35():
    linear = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1}
    linear |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
    return tiny("qwen3_5_text", **linear, head_dim=32)


def with_kernels(model):
    """As with flash-linear-attention installed: the layer heeds `cu_seq_lens`, but only for a single row."""
    layer = model.model.layers[0].linear_attn
    plain = layer.forward

    def forward(hidden_states, cu_seq_lens_q=None, **_):
        if cu_seq_lens_q is None:
            return plain(hidden_states)
        if len(hidden_states) != 1:
            raise ValueError("The batch size is expected to be 1 when using cu_seqlens.")
        return torch.cat([plain(part) for part in hidden_states.split(cu_seq_lens_q.diff().tolist(), 1)], 1)

    layer.forward = forward
    return model


def test_linear_attention_is_safe_only_with_kernels_and_one_row(data):
    assert not check_packing(qwen35()).changes
    model = with_kernels(qwen35())
    check = check_packing(model)
    assert not check.safe
    assert "joined into one" in check.explanation
    assert "linear_attention layers" in check.why_not_shared
    use_packed_attention(model)
    assert_exact_on_packed_rows(model, data)
    assert model(**next(iter(DataLoader(data, 2, 32, pack=True)))).logits.shape == (2, 32, VOCAB)


@pytest.mark.parametrize("kind", KINDS)
def test_trainers_join_the_rows_where_that_is_exact(kind, data, tmp_path):
    model = with_kernels(qwen35())
    seen = watch(model)
    make_trainer(kind, model, data[:4], tmp_path, pack=True, max_length=48).train()
    assert [inputs["input_ids"].shape for inputs in seen] == [(1, 96)]
    assert_close(weights(model), weights(reference_steps(qwen35(), [data[:4]], 0.1)))
