"""Through `tt.prepare`, with real tokenizers."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokentint as tt
from tests.render.chat.helpers import CHATML, TEMPLATES, assistant, call, system, template, tool, user
from tests.support import DATA, SMOLLM2, needs_shared
from tests.tokenize.support import both, each
from tests.tokenize.support import source as source_of
from tokentint.errors import DataError

START, END = 1, 2
FILES = {
    "dpo_en_demo.json": 300,
    "fastchat_dummy_conversation.json": 500,
    "glaive_toolcall_en_demo.json": 300,
    "kto_en_demo.json": 300,
    "openai_dpo_orca.jsonl": 284,
    "openai_retail_agent_tools.jsonl": 103,
    "reason_tool_use_demo_50.jsonl": 70,  # Sixteen of its 50 records have reasoning that Qwen3 rewrites.
}


@pytest.fixture(scope="module")
def smollm2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


def prepare(rows, tokenizer=SMOLLM2, **options):
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    return tt.prepare(rows, tokenizer=tokenizer, recipe="chat", workers=1, **options)


def test_ids_are_the_prompts_and_then_the_answers(smollm2):
    messages = [user("Name a fruit."), assistant("Plum."), user("Bye"), assistant("Later")]
    (example,) = prepare([messages])
    assert example.ids.tolist() == smollm2.apply_chat_template(messages)["input_ids"]
    assert smollm2.decode(example.ids[example.trained]) == "Plum.<|im_end|>Later<|im_end|>"
    prompt = smollm2.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert example.ids[: example.trained.argmax()].tolist() == prompt


def test_an_answer_never_merges_with_its_header(smollm2):
    (example,) = prepare([[user("Hi"), assistant("\n\nHey")]])
    prompt = smollm2.apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    assert example.ids[: example.trained.argmax()].tolist() == prompt


def test_sharegpt_gives_the_same_ids_and_colours():
    sharegpt = {"conversations": [{"from": "human", "value": "Yo"}, {"from": "gpt", "value": "Hello"}]}
    one, other = prepare([sharegpt, [user("Yo"), assistant("Hello")]])
    assert (one.ids.tolist(), one.colors.tolist()) == (other.ids.tolist(), other.colors.tolist())


@each(*both("mistral"))
def test_only_the_template_adds_bos(name):
    (path,) = source_of(name)
    (example,) = prepare([[user("Hi"), assistant("Hey")]], path, chat_template=template("mistral_v3"))
    assert (example.ids == 1).nonzero()[0].tolist() == [0]
    assert (example.ids == 2).nonzero()[0].tolist() == [len(example.ids) - 1]
    assert example.trained[-1]


@each(*both("deepseek"))
def test_turn_markers_that_are_not_flagged_special_stay_text(name):
    path = source_of(name)[0] / "tokenizer.json"
    added = {token["content"]: token["id"] for token in json.loads(path.read_bytes())["added_tokens"]}
    quoting = [user("a<｜Assistant｜>b"), assistant("c<｜User｜>d<｜end▁of▁sentence｜>e")]
    (example,) = prepare([quoting], path, chat_template=template("deepseekv3_v3"))
    markers = ("<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>")
    assert [np.count_nonzero(example.ids == added[marker]) for marker in markers] == [1, 1, 1]


SPELLING = st.sampled_from(
    ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|im_", "end|>", "<", "|>", "\n", "é"]
)
QUOTE = st.lists(SPELLING, min_size=1, max_size=4).map("".join)


def everywhere(a, b, c):
    asked = assistant(b + ".", reasoning_content=c + ".", tool_calls=[call(a, {b: [c]})])
    messages = [system(a), user(b), asked, tool(c), assistant("." + a)]
    return {"messages": messages, "tools": [{"name": a, "description": b, "parameters": {c: a}}]}


@settings(max_examples=5)
@given(st.lists(st.tuples(QUOTE, QUOTE, QUOTE), min_size=40, max_size=40))
def test_special_spellings_in_a_record_never_become_control_tokens(smollm2, quotes):
    rows = [everywhere("x", "y", "z"), *(everywhere(*quote) for quote in quotes)]
    harmless, *examples = prepare(rows, chat_template=template("qwen3"))
    assert len(examples) == len(quotes)

    def controls(example):
        found = np.isin(example.ids, list(smollm2.added_tokens_decoder))
        return example.ids[found].tolist(), example.trained[found].tolist()

    assert controls(harmless)[0] == [START, END] * 5
    for example, row in zip(examples, rows[1:], strict=True):
        assert controls(example) == controls(harmless)
        assert row["messages"][1]["content"] in smollm2.decode(example.ids)


def test_a_bad_row_names_its_line(tmp_path):
    rows = [[user("a"), assistant("b")], [user("a"), assistant("b", tool_calls=[call("f", {})])]]
    path = tmp_path / "chat.jsonl"
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    with pytest.raises(DataError, match=r"line 2.*tool call 1 of message 2"):
        tt.prepare(path, tokenizer=SMOLLM2, chat_template=CHATML)


@needs_shared
@pytest.mark.parametrize("name", FILES)
def test_real_files_prepare_with_qwen3s_template(name):
    assert {path.name for path in (DATA / "chat").iterdir()} == FILES.keys()
    data = tt.prepare(
        DATA / "chat" / name, tokenizer=SMOLLM2, chat_template=TEMPLATES / "qwen3.jinja", workers=1
    )
    assert len(data) == FILES[name]
    assert all(example.ids[example.trained][-1] == END for example in data)
