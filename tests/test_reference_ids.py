"""Ids and labels against transformers, computed here without any of tokentint's code."""

import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tokentint as tt
from tests.support import DATA, GPT2, SMOLLM2, needs_shared

pytestmark = needs_shared

DEEPSEEK_EOS = "<｜end▁of▁sentence｜>"
FILES = ["alpaca_data_cleaned_1000", "alpaca_en_demo", "alpaca_zh_demo", "gpteacher_roleplay"]
TOKENIZERS = {
    "gpt2": GPT2,
    "smollm2": SMOLLM2,
    "deepseek": DATA / "tokenizers/deepseek",
    "phi-3": DATA / "tokenizers/phi-3-mini",
}


def alpaca_prompt(row):
    context = ", paired with an input that provides further context" if row.get("input") else ""
    given = f"### Input:\n{row['input']}\n\n" if row.get("input") else ""
    return (
        f"Below is an instruction that describes a task{context}. Write a response that appropriately "
        f"completes the request.\n\n### Instruction:\n{row['instruction']}\n\n{given}### Response:\n"
    )


@pytest.fixture(scope="module", params=TOKENIZERS)
def pair(request):
    source = TOKENIZERS[request.param]
    if request.param == "deepseek":
        reference = PreTrainedTokenizerFast(
            tokenizer_file=str(source / "tokenizer.json"), eos_token=DEEPSEEK_EOS
        )
        return request.param, tt.load_tokenizer(source, eos_token=DEEPSEEK_EOS), reference
    return request.param, tt.load_tokenizer(source), AutoTokenizer.from_pretrained(source)


@pytest.mark.parametrize("file", FILES)
def test_alpaca_files(pair, file):
    name, tokenizer, reference = pair
    path = DATA / "alpaca" / f"{file}.json"
    rows = json.loads(path.read_text(encoding="utf-8"))
    prompts = reference([alpaca_prompt(row) for row in rows]).input_ids
    if name == "phi-3":
        # Its newline is a byte token that merges with nothing, so what follows one is a continuation.
        skip = len(reference("\n", add_special_tokens=False).input_ids)
        answers = reference(["\n" + row["output"] for row in rows], add_special_tokens=False).input_ids
        answers = [ids[skip:] for ids in answers]
    else:
        answers = reference([row["output"] for row in rows], add_special_tokens=False).input_ids

    data = tt.prepare(path, tokenizer)

    assert data.summary["engine"] == "fastokens"
    assert len(data) == len(rows)
    for example, prompt, answer in zip(data, prompts, answers, strict=True):
        assert example.ids.tolist() == [*prompt, *answer, reference.eos_token_id]
        assert example.labels.tolist() == [*[-100] * len(prompt), *answer, reference.eos_token_id]


def test_nowhere_is_the_whole_text_at_once(pair):
    _, tokenizer, reference = pair
    rows = json.loads((DATA / "alpaca/alpaca_en_demo.json").read_text(encoding="utf-8"))[:200]
    data = tt.prepare(rows, tokenizer, split_at="nowhere")
    whole = reference([alpaca_prompt(row) + row["output"] for row in rows]).input_ids
    assert [example.ids.tolist() for example in data] == [[*ids, reference.eos_token_id] for ids in whole]


def test_unknown_eos_names_the_flag():
    with pytest.raises(tt.TokentintError, match="--eos-token"):
        tt.prepare([{"text": "moss"}], TOKENIZERS["deepseek"])
