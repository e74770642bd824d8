"""Real tokenizers, each loaded once, and short ways to write pieces."""

from functools import cache

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support import DATA as SHARED_DATA
from tests.support import GPT2, ROBERTA, SMOLLM2, needs_shared
from tokentint.pieces import Pieces
from tokentint.spans import DATA, GENERATED
from tokentint.tokenize import Encoder, load_tokenizer

FILES = SHARED_DATA / "tokenizers"
SOURCES = {
    "gpt2": (GPT2,),
    "smollm2": (SMOLLM2,),
    "roberta": (ROBERTA,),
    "bert": ("google-bert/bert-base-uncased",),
    "t5": ("google-t5/t5-small",),
    "xlm-r": ("FacebookAI/xlm-roberta-base",),
    "deepseek": (FILES / "deepseek",),
    "phi-3": (FILES / "phi-3-mini",),
    "kimi": (FILES / "qwen.tiktoken", "kimi-audio"),
    "cl100k": (FILES / "cl100k_base.tiktoken", "cl100k_base"),
    "mistral": (FILES / "mistral-v1" / "tokenizer.model",),
}
TEMPLATE, ANSWER = 0, DATA | GENERATED

FRAGMENTS = [
    *"aZ19 .,'-=<>|\n\t\r▁éßſİ中あ한ก😀½²٣",
    *"\x00\x04\x1c\x85\xa0\u0301\u180e\u200b\u200d\u2028\u3000\ufeff\ufffd",
    *["  ", "   ", "\n\n", "\r\n", "'s", "'LL", " the", "ing", "e\u0301", "2024", "Hello", "👩‍👧", "<think>"],
]
AWKWARD = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=12).map("".join)


def each(*names):
    local = [name for name in names if not isinstance(SOURCES[name][0], str)]
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[needs_shared] if name in local else []) for name in names]
    )


@cache
def ours(name):
    return load_tokenizer(*SOURCES[name])


@cache
def theirs(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SOURCES[name][0])


@cache
def encoder(name, **options):
    return Encoder(ours(name), **options)


def awkward_texts(count, extra=()):
    random = np.random.default_rng(0)
    fragments = [*FRAGMENTS, *extra]
    draws = (random.integers(len(fragments), size=random.integers(1, 12)) for _ in range(count))
    return ["".join(fragments[n] for n in draw) for draw in draws]


def pieces_of(*rows):
    """Each row is a list of (text or id, flags)."""
    flat = [piece for row in rows for piece in row]
    return Pieces(
        [what if isinstance(what, str) else "" for what, _ in flat],
        np.array([-1 if isinstance(what, str) else what for what, _ in flat], np.int32),
        np.zeros(len(flat), np.uint8),
        np.zeros(len(flat), np.uint32),
        np.array([flags for _, flags in flat], np.uint8),
        np.cumsum([0, *map(len, rows)]),
    )


def by_piece(encoded):
    assert encoded.counts.sum() == len(encoded.ids)
    return [part.tolist() for part in np.split(encoded.ids, np.cumsum(encoded.counts)[:-1])]


def template_ids(tokenizer, texts, **options):
    """The ids of each text, in which special tokens match."""
    rows = [[(text, TEMPLATE)] for text in texts]
    return by_piece(Encoder(tokenizer, **options).encode(pieces_of(*rows)))
