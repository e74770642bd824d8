"""transformers' `fix_mistral_regex`.

Some of Mistral's models were published with another split pattern than they were trained with.
`AutoTokenizer` puts the right one in where `tokenizer_config.json` asks for it.
"""

from dataclasses import replace

from tokentint.core.pieces import Json
from tokentint.tokenize.backends.pipeline import Pipeline
from tokentint.tokenize.backends.spec import Spec
from tokentint.tokenize.backends.steps import LOWER_CASE, UPPER_CASE, WORD_LEAD, byte_level, split

SETTING = "fix_mistral_regex"

_MODEL_TYPES = ("mistral", "mistral3", "voxtral", "ministral", "pixtral")
_SPLIT = split(
    f"{WORD_LEAD}{UPPER_CASE}*{LOWER_CASE}+|{WORD_LEAD}{UPPER_CASE}+{LOWER_CASE}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def may_need_fix(model_config: Json, spec: Spec) -> bool:
    """transformers' test for a folder: a large vocabulary, of a Mistral model saved before release 5."""
    release = str(model_config.get("transformers_version") or "0")
    before_5 = release.startswith(("0", "1.", "2.", "3.", "4.", "5.0.0.dev", "5.0.0rc"))
    may_be_mistral = bool(model_config) and model_config.get("model_type") in (*_MODEL_TYPES, None)
    splits_words = isinstance(spec.model, Pipeline) and bool(spec.model.pre_tokenizer)
    return may_be_mistral and before_5 and splits_words and spec.size > 100_000


def with_fixed_pattern(pipeline: Pipeline, is_list: bool) -> Pipeline:
    """The pattern replaces the first of a list of pre-tokenizers, and goes before a lone one."""
    first, *rest = pipeline.pre_tokenizer
    if not is_list:
        rest = [byte_level(regex=False) if first["type"] == "Metaspace" else first]
    return pipeline.changed_to(replace(pipeline, pre_tokenizer=(_SPLIT, *rest)))


def unfixed_warnings(model_config: Json, pipeline: Pipeline) -> tuple[str, ...]:
    if model_config.get("model_type") not in _MODEL_TYPES or pipeline.pre_tokenizer[0] == _SPLIT:
        return ()
    return (
        "This Mistral tokenizer's split pattern is one that transformers reports as incorrect. The ids are "
        f"those of AutoTokenizer's default. For the corrected ones, set {SETTING} to true in a copy of its "
        "tokenizer_config.json; false keeps these.",
    )
