"""What sharing saves on real data, with padding counted."""

import importlib.util

import pytest

import tokentint as tt
from tests.support import DATA, needs_shared

pytestmark = [
    needs_shared,
    pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs the templates in trl"),
    pytest.mark.filterwarnings("ignore::tokentint.preparation.PreparationWarning"),
]


@pytest.fixture(scope="module")
def qwen3():
    from tests.render.chat.helpers import TEMPLATES

    tags = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    path = DATA / "tokenizers/qwen.tiktoken"
    tokenizer = tt.load_tokenizer(path, "qwen", eos_token="<|im_end|>", added_tokens=tags)
    return {"tokenizer": tokenizer, "chat_template": TEMPLATES / "qwen3.jinja"}


@pytest.mark.parametrize(
    ("name", "settings", "most"),
    [
        ("openai_retail_agent_tools.jsonl", {"max_length": 32768, "share_prefixes": True}, 0.55),
        ("openai_dpo_orca.jsonl", {"max_length": 4096}, 0.8),
    ],
)
def test_rows_take_a_share_of_the_tokens_as_positions(qwen3, tmp_path, name, settings, most):
    store = tt.prepare(DATA / "chat" / name, **qwen3, out=tmp_path / "store", workers=1)
    loader = tt.Loader(store, pack=True, **settings)
    assert not loader.cut
    assert not loader.dropped
    for _ in range(2):
        batches = list(loader)
        assert sum(batch["input_ids"].size for batch in batches) <= most * store.lengths.sum()
        assert (
            sum((batch["labels"] != -100).sum() for batch in batches) == tt.Loader(store).pool.trained.sum()
        )
