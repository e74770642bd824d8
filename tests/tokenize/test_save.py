import io
import json

import pytest
import sentencepiece
from transformers import AutoTokenizer, GenerationConfig

from tests.support import ROOT
from tests.tokenize.support import awkward_texts, both, each, ours, template_ids
from tokentint.tokenize import load_tokenizer


def assert_round_trip(tokenizer, folder, texts):
    tokenizer.save(folder)
    loaded = AutoTokenizer.from_pretrained(folder)
    assert loaded(texts, add_special_tokens=False).input_ids == template_ids(tokenizer, texts, fast=False)
    assert (len(loaded), loaded.eos_token_id) == (tokenizer.vocab_size, tokenizer.eos_id)
    assert (loaded.encode("a")[0] == tokenizer.bos_id) == tokenizer.facts.adds_bos
    assert load_tokenizer(folder) == tokenizer


@each("gpt2", "roberta", "bert", "t5", "small-llama-2", *both("phi-3", "kimi", "cl100k", "mistral"))
def test_transformers_gets_the_same_ids(name, tmp_path):
    tokenizer = load_tokenizer(ours(name), added_tokens=["[K]", "[START]"])
    texts = awkward_texts(500, ["[K]", "[START]", next(iter(tokenizer.special_tokens)), " " * 15, " " * 19])
    assert_round_trip(tokenizer, tmp_path, texts)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["<think>"]},
    ],
)
def test_other_sentencepiece_models(tmp_path, options):
    lines = [
        line for path in sorted((ROOT / "src").rglob("spans.py")) for line in path.read_text().splitlines()
    ]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=200,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (tmp_path / "s.model").write_bytes(model.getvalue())
    tokenizer = load_tokenizer(tmp_path / "s.model")
    texts = [*filter(str.strip, lines), "the<think>span  of ﬁve"]
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert template_ids(tokenizer, texts) == processor.encode(texts)
    assert_round_trip(tokenizer, tmp_path / "saved", texts)


def test_templates_and_stop_tokens(tmp_path):
    templates = {"default": "a\r\n", "tool_use": "b"}
    for folder in ("one", "two"):
        ours("smollm2").save(tmp_path / folder, chat_templates=templates, stop_tokens=["<|endoftext|>"])
    assert AutoTokenizer.from_pretrained(tmp_path / "one").chat_template == templates
    assert GenerationConfig.from_pretrained(tmp_path / "one").eos_token_id == [0, 2]
    assert load_tokenizer(tmp_path / "one").facts.chat_templates == templates
    for file in (tmp_path / "one").iterdir():
        assert file.read_bytes() == (tmp_path / "two" / file.name).read_bytes()


def test_an_ordinary_token_as_padding_changes_no_ids(tmp_path):
    assert_round_trip(load_tokenizer(ours("gpt2"), pad_token="!"), tmp_path, ["wow!!!"])
    assert json.loads((tmp_path / "generation_config.json").read_text())["pad_token_id"] == 0
