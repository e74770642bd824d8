"""A plain loop is warned if its model ignores `visible_until` or `loss_weights`, and only then."""

import peft
import pytest
import torch

import tokentint as tt
from tests.adapters.attention.forests import store_with_prefixes, tiny
from tests.adapters.trainers import KINDS, make_trainer
from tokentint.adapters.torch import DataLoader, Dataset
from tokentint.adapters.transformers import use_packed_attention

pytestmark = pytest.mark.filterwarnings("error:This batch has", "error:.*global hooks")
SHARED = {"pack": True, "max_length": 160, "share_prefixes": True}
WEIGHTED = {"loss_weights": {"response": 0.5}}


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    return store_with_prefixes(tmp_path_factory.mktemp("prefixed") / "store", 8)


def assert_no_hooks(model):
    assert not torch.nn.modules.module._global_forward_pre_hooks
    assert not any(part._forward_hooks for part in model.modules())


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["bare", "lora"])
@pytest.mark.parametrize(
    ("settings", "words"), [(SHARED, "use_packed_attention"), (WEIGHTED, "loss_weights")]
)
def test_a_loop_that_forgets_is_warned_once(wrap, settings, words, prefixed):
    model, loader = wrap(tiny("llama")), DataLoader(prefixed, 1, **settings)
    assert len(loader) > 1
    with pytest.warns(UserWarning, match=words) as given:  # noqa: PT031
        for batch in loader:
            model(**batch).loss.backward()
    assert sum(words in str(each.message) for each in given) == 1
    assert_no_hooks(model)


def test_so_is_one_on_the_plain_loader(prefixed):
    model = tiny("llama")
    with pytest.warns(UserWarning, match="ignores visible_until"):
        model(**next(iter(tt.Loader(prefixed, tensors="pt", **SHARED))))


def test_so_is_one_with_its_own_sampler_that_leaves_the_key_out(prefixed):
    model, rows = tiny("llama"), Dataset(prefixed, **SHARED)
    batch = rows.collate([rows[0]])
    with pytest.warns(UserWarning, match="ignores visible_until"):
        model(input_ids=batch["input_ids"], position_ids=batch["position_ids"])


def test_a_loop_with_packed_attention_and_a_loss_of_its_own_is_not(prefixed):
    model = tiny("llama")
    with use_packed_attention(model):
        model(**next(iter(DataLoader(prefixed, 1, **SHARED | WEIGHTED)))).logits.sum().backward()
    assert_no_hooks(model)


def test_nor_is_one_with_a_mask_of_its_own(prefixed):
    batch, place = next(iter(DataLoader(prefixed, 1, **SHARED))), torch.arange(160)
    is_seen = (place <= place[:, None]) & (place[:, None] < batch["visible_until"][:, None])
    tiny("llama")(**batch, attention_mask=is_seen[:, None]).loss.backward()


@pytest.mark.parametrize("kind", KINDS)
def test_nor_are_the_trainers(kind, prefixed, tmp_path):
    model = tiny("llama")
    make_trainer(kind, model, prefixed, tmp_path, check_model=False, **SHARED | WEIGHTED).train()
    assert_no_hooks(model)


def test_a_call_that_fails_keeps_its_error_and_no_hook(prefixed):
    model, batch = tiny("llama"), next(iter(DataLoader(prefixed, 1, **SHARED)))
    with pytest.raises(IndexError):
        model(**batch | {"input_ids": batch["input_ids"] + 1000})
    assert_no_hooks(model)


@pytest.mark.parametrize("in_a_function", [False, True])
def test_compiled_code_is_compiled_once_and_whole(in_a_function, prefixed):
    graphs, embedding = [], torch.nn.Embedding(400, 4)
    step = (lambda ids: embedding(ids)) if in_a_function else embedding
    model = torch.compile(
        step, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
    )
    for batch in DataLoader(prefixed, 1, **SHARED):
        model(batch["input_ids"])
    assert len(graphs) == 1
    embedding(batch["input_ids"])
    assert_no_hooks(embedding)
