"""Ids through `tt.prepare`, against those of transformers' `apply_chat_template`."""

import base64

import numpy as np
import pytest
import tiktoken
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tokentint as tt
from tests.render.chat import oracle
from tests.render.chat.helpers import NAMED, assistant, control_tokens, system, template, tool, user
from tests.render.chat.styles import STYLES
from tests.support import SMOLLM2
from tests.tokenize.support import both, each
from tests.tokenize.support import source as source_of
from tokentint.batch import examples
from tokentint.config.batching import Fitting
from tokentint.plan import fit

pytestmark = pytest.mark.filterwarnings("ignore:.*(split into several examples|earlier answers are trained)")

ANSWERS = ["Plum.\n\nOr 42 pears", "it is: sweet!", "1) Later 🙂"]
QUESTIONS = ["Name a fruit, naïve 雨?", "Why\nso?", "Bye"]
TURNS = [own for pair in zip(map(user, QUESTIONS), map(assistant, ANSWERS), strict=True) for own in pair]
CHAT = [system("Be brief."), *TURNS]
FAMILIES = ["cohere2", "gemma3", "glm4moe", "gptoss", "mistral", "olmo3_instruct", "phi4", "qwen3"]
TOOLS_LAST = (
    "{% set last = messages|selectattr('role', '==', 'user')|list|last %}{% for m in messages %}"
    "{{ tools|tojson if m is sameas last }}{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls|tojson if m.tool_calls }}{{ eos_token }}"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def smollm2():
    """Extended with the control tokens of all of `FAMILIES`."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    controls = control_tokens("".join(map(template, FAMILIES)))
    tokenizer.add_special_tokens({"additional_special_tokens": controls, **NAMED})
    return tokenizer, tt.load_tokenizer(tokenizer)


def prepare(messages, tokenizer, source, tools=None, **options):
    rows = [{"messages": messages, "tools": tools}]
    return tt.prepare(rows, tokenizer, chat_template=source, workers=1, **options)


def encoder(reference, source):
    def encode(messages, prompt):
        options = {"chat_template": source, "add_generation_prompt": prompt}
        return reference.apply_chat_template(messages, **options)["input_ids"]

    return encode


def trained_ids(store, encode):
    """The ids of each answer of `CHAT`, having checked them and all before them."""
    runs = [
        (example, start, end)
        for example in store
        for start, end in np.flatnonzero(np.diff(np.r_[0, example.trained, 0])).reshape(-1, 2)
    ]
    for at, (example, start, end) in zip((2, 4, 6), runs, strict=True):
        ids = example.ids.tolist()
        assert ids[:start] == encode(CHAT[:at], True)
        assert ids[end - 1] in store.tokenizer_info.stop_ids
        if not example.trained[end:].any():
            whole = encode(CHAT[: at + 1], False)
            assert ids == (whole if ids[end - 1] in whole[start:] else [*whole, ids[end - 1]])
    return [example.ids[start:end].tolist() for example, start, end in runs]


@pytest.mark.parametrize("name", FAMILIES)
def test_families_of_template(smollm2, name):
    reference, ours = smollm2
    found = trained_ids(prepare(CHAT, ours, template(name)), encoder(reference, template(name)))
    assert all(answer in reference.decode(ids) for answer, ids in zip(ANSWERS, found, strict=True))


@pytest.mark.parametrize("name", STYLES)
def test_unusual_templates(smollm2, name):
    (reference, ours), (source, generated) = smollm2, STYLES[name]
    found = trained_ids(prepare(CHAT, ours, source), encoder(reference, source))
    assert reference.batch_decode(found) == [generated(answer) + "<EOS>" for answer in ANSWERS]


@each(*both("phi-3"))
def test_phi_3_with_its_own_template(name):
    reference = AutoTokenizer.from_pretrained(source_of(name)[0])
    found = trained_ids(prepare(CHAT, source_of(name)[0], None), encoder(reference, None))
    assert reference.batch_decode(found) == [answer + "<|end|>" for answer in ANSWERS]


@each(*both("deepseek"))
def test_deepseek_with_its_own_template(name):
    path, source = source_of(name)[0] / "tokenizer.json", template("deepseekv3_v3")
    named = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
    reference = PreTrainedTokenizerFast(tokenizer_file=str(path), **named)
    found = trained_ids(prepare(CHAT, path, source, **named), encoder(reference, source))
    assert reference.batch_decode(found) == [answer + named["eos_token"] for answer in ANSWERS]


@each(*both("kimi"))
@pytest.mark.filterwarnings("ignore:The rank file has")
def test_qwens_rank_file_with_qwen3s_template(name):
    path, source = source_of(name)[0], template("qwen3")
    lines = [line.split() for line in path.read_bytes().splitlines()]
    reference = tiktoken.Encoding(
        "qwen",
        pat_str=r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
        mergeable_ranks={base64.b64decode(token): int(rank) for token, rank in lines},
        special_tokens={"<|im_start|>": len(lines) + 1, "<|im_end|>": len(lines) + 2},
    )

    def encode(messages, prompt):
        return reference.encode(oracle.reference(source, messages, prompt=prompt), allowed_special="all")

    found = trained_ids(prepare(CHAT, path, source, tokenizer_preset="qwen"), encode)
    assert reference.decode(found[0]) == ANSWERS[0] + "<|im_end|>"


@pytest.mark.parametrize(
    ("source", "fewest"),
    [
        (template("phi4"), 2),
        (template("qwen3"), 2),
        (STYLES["plain names"][0], 2),
        (STYLES["system in the last turn"][0], 4),
    ],
    ids=["phi4", "qwen3", "plain names", "system in the last turn"],
)
def test_a_chat_fitted_for_its_last_turn_is_the_shorter_conversation(smollm2, source, fewest):
    reference, ours = smollm2
    store = prepare([*CHAT, *TURNS], ours, source)
    for count in range(fewest, 12, 2):
        shorter = [CHAT[0], *(TURNS * 2)[-count:]]
        expected = reference.apply_chat_template(shorter, chat_template=source, tokenize=False).rstrip()
        fitted = fit(store, Fitting(len(reference.encode(expected)) + 1, train_on="last"))
        (row,) = examples(fitted, range(len(fitted)))
        assert reference.decode(row["input_ids"]) == expected


def test_no_length_loses_the_tools_that_stand_beside_the_last_question(smollm2):
    reference, ours = smollm2
    asked = oracle.CONVERSATIONS["tool"]["messages"][1]
    messages = [*CHAT, user("Door?"), asked, tool("open", tool_call_id="call00001"), assistant("Open.")]
    store, texts = prepare(messages, ours, TOOLS_LAST, oracle.TOOLS), []
    for length in range(60, 240, 5):
        for train_on in (None, "last"):
            fitted = fit(store, Fitting(length, train_on=train_on))
            texts += [reference.decode(row["input_ids"]) for row in examples(fitted, range(len(fitted)))]
    assert all("Be brief." in text and "Zdefinition" in text for text in texts)
    assert any("Open." in text and "Plum" not in text for text in texts)
