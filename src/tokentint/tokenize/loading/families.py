"""What `AutoTokenizer` of transformers 5 makes of a folder, worked out without importing it.

Most of its classes keep the vocabulary of `tokenizer.json` and rebuild the steps around it, so their
ids can differ from the file's. The tests compare these tables with the installed transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial

from tokentint.core.pieces import Json
from tokentint.tokenize.backends import steps
from tokentint.tokenize.backends.pipeline import MARK_SPACES, Pipeline
from tokentint.tokenize.backends.spec import Spec, wrapping

GENERIC = "TokenizersBackend"
"""The class that takes `tokenizer.json` as it is."""


@dataclass(frozen=True)
class Family:
    """One tokenizer class."""

    model: str | None = None
    """The kind of model that it expects."""
    rebuild: Callable[[Pipeline, Json], Pipeline] = lambda pipeline, config: pipeline
    """Gives the steps that the class puts around the vocabulary, from `tokenizer_config.json`."""
    named: dict[str, str | None] = field(default_factory=dict)
    """Its defaults. A `pad_token` here, even None, wins over the one in `tokenizer.json`."""
    post_processor: Callable[[Spec], Json | None] = lambda spec: spec.post_processor


def _gpt2(pipeline: Pipeline, config: Json) -> Pipeline:
    split = (steps.byte_level(bool(config.get("add_prefix_space"))),)
    settings, decoder = steps.bpe_settings(), (steps.byte_level(),)
    return replace(pipeline, settings=settings, normalizer=(), pre_tokenizer=split, decoder=decoder)


def _neox(pipeline: Pipeline, config: Json) -> Pipeline:
    return replace(_gpt2(pipeline, config), normalizer=({"type": "NFC"},))


def _qwen(pattern: str, pipeline: Pipeline, config: Json) -> Pipeline:
    to_bytes = steps.byte_level(bool(config.get("add_prefix_space")), regex=False)
    return replace(_neox(pipeline, config), pre_tokenizer=(steps.split(pattern), to_bytes))


def _llama(pipeline: Pipeline, config: Json) -> Pipeline:
    prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not prefix else "always" if config.get("legacy") else "first"
    return replace(
        pipeline,
        settings=steps.bpe_settings(fuse_unk=True, byte_fallback=True),
        normalizer=(),
        pre_tokenizer=(steps.metaspace(scheme, split=False),),
        decoder=steps.marked_decoder(prefix),
    )


def _gemma(pipeline: Pipeline, config: Json) -> Pipeline:
    return replace(
        pipeline,
        settings=steps.bpe_settings(fuse_unk=True, byte_fallback=True, unk_token=config["unk_token"]),
        normalizer=(MARK_SPACES,),
        pre_tokenizer=(),
        decoder=steps.marked_decoder(False),
    )


def _bert(pipeline: Pipeline, config: Json) -> Pipeline:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }
    words = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return replace(
        pipeline,
        settings={"type": "WordPiece", "unk_token": config["unk_token"], **words},
        normalizer=(normalizer,),
        pre_tokenizer=({"type": "BertPreTokenizer"},),
        decoder=({"type": "WordPiece", "prefix": "##", "cleanup": True},),
    )


def _unigram(pipeline: Pipeline, unk_id: int, prefix: bool) -> Pipeline:
    mark = steps.metaspace("always" if prefix else "never", split=True)
    return replace(
        pipeline,
        settings={"type": "Unigram", "unk_id": unk_id, "byte_fallback": False},
        normalizer=tuple(step for step in pipeline.normalizer if step["type"] == "Precompiled")[:1],
        pre_tokenizer=({"type": "WhitespaceSplit"}, mark),
        decoder=(mark,),
    )


def _token(spec: Spec, name: str) -> list[tuple[str, int]]:
    id = spec.named_id(name)
    return [] if id is None else [(spec.named[name], id)]


def _between(kind: str, spec: Spec, **options: bool) -> Json | None:
    """The post-processor of the classes that put each text between CLS and SEP."""
    first, last = _token(spec, "cls_token"), _token(spec, "sep_token")
    if not (first and last):
        return None
    return {"type": kind, "sep": list(last[0]), "cls": list(first[0]), **options}


def _names(**names: str | None) -> dict[str, str | None]:
    return {f"{name}_token": spelling for name, spelling in names.items()}


_END = "<|endoftext|>"
_QWEN3_5_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_NAMES = _names(eos=_END, unk=_END, pad=_END)
_GPT2_NAMES = _names(bos=_END, eos=_END, unk=_END, pad=None)
_GEMMA_NAMES = _names(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_BERT_NAMES = _names(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_NAMES = _names(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_ROBERTA_WRAP = partial(_between, "RobertaProcessing", trim_offsets=True, add_prefix_space=False)

FAMILIES = {
    GENERIC: Family(),
    "GPT2Tokenizer": Family("BPE", _gpt2, _GPT2_NAMES),
    "GPTNeoXTokenizer": Family("BPE", _neox, _GPT2_NAMES | _names(pad="<|padding|>"), lambda spec: None),
    "Qwen2Tokenizer": Family("BPE", partial(_qwen, steps.QWEN_PATTERN), _QWEN_NAMES),
    "Qwen3_5Tokenizer": Family("BPE", partial(_qwen, _QWEN3_5_PATTERN), _QWEN_NAMES),
    "LlamaTokenizer": Family("BPE", _llama, _names(bos="<s>", eos="</s>", unk="<unk>")),
    "GemmaTokenizer": Family("BPE", _gemma, _GEMMA_NAMES),
    "RobertaTokenizer": Family("BPE", _gpt2, _ROBERTA_NAMES, _ROBERTA_WRAP),
    "BertTokenizer": Family("WordPiece", _bert, _BERT_NAMES, partial(_between, "BertProcessing")),
    "T5Tokenizer": Family(
        "Unigram",
        lambda pipeline, config: _unigram(pipeline, 2, True),
        _names(eos="</s>", unk="<unk>", pad="<pad>"),
        lambda spec: wrapping([], _token(spec, "eos_token")),
    ),
    "XLMRobertaTokenizer": Family(
        "Unigram",
        lambda pipeline, config: _unigram(pipeline, 3, config.get("add_prefix_space", True)),
        _ROBERTA_NAMES,
        _ROBERTA_WRAP,
    ),
}

_ALIASES = {
    "PreTrainedTokenizer": GENERIC,
    "BartTokenizer": "RobertaTokenizer",
    "DistilBertTokenizer": "BertTokenizer",
    "ElectraTokenizer": "BertTokenizer",
}

_MODEL_TYPES = {
    GENERIC: "ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe gpt_bigcode "
    "granite granitemoe granitemoehybrid granitemoeshared internlm2 internlm3 jamba llava llava_next "
    "minicpm3 minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert nemotron olmo2 olmo3 "
    "olmo_hybrid phi3 phi3_v phimoe pixtral smolvlm stablelm umt5",
    "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv",
    "Qwen2Tokenizer": "qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe "
    "qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma t5gemma",
    "RobertaTokenizer": "bart longformer roberta",
    "BertTokenizer": "bert distilbert electra nomic_bert",
    "T5Tokenizer": "mt5 switch_transformers t5",
    "XLMRobertaTokenizer": "xlm-roberta",
    None: "bloom deepseek_v3 falcon gpt_oss lfm2 llama llama4 smollm3",
}
REGISTERED = {kind: name for name, kinds in _MODEL_TYPES.items() for kind in kinds.split()}
"""The class that transformers has for each `model_type`; None where it has none."""

OVERRULING = frozenset({"qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"})
"""The model types whose registered class wins over the one that their files name."""

GENERIC_REPOS = (
    "deepseek-ai/deepseek-r1-distill-llama-*",
    "deepseek-ai/deepseek-coder-*",
    "allenai/dolma2-tokenizer",
    "google/umt5-small",
    "naver-clova-ix/donut-*",
    "salesforce/blip2-opt-*",
    "salesforce/blip2-flan-t5-*",
    "salesforce/instructblip-flan-t5-*",
    "stepfun-ai/step-3.7-*",
)


def choose_class(name: str, declared: str | None, model_type: str | None, pipeline: Pipeline) -> str | None:
    """The key in `FAMILIES` of the class that `AutoTokenizer` would use, or None if that is not known."""
    if any(fnmatch(name.lower(), pattern) for pattern in GENERIC_REPOS):
        return GENERIC
    declared = declared and declared.removesuffix("Fast")
    declared = declared and _ALIASES.get(declared, declared)
    registered = REGISTERED.get(model_type or "")
    byte_level = pipeline.byte_level or any(step["type"] == "ByteLevel" for step in pipeline.decoder)
    if registered == GENERIC or model_type in OVERRULING:
        chosen = registered
    elif declared == GENERIC or (declared == "LlamaTokenizer" and byte_level):
        chosen = GENERIC
    elif model_type and model_type not in REGISTERED:
        chosen = None
    else:
        chosen = declared or registered or GENERIC
    if chosen not in FAMILIES or FAMILIES[chosen].model not in (None, pipeline.settings["type"]):
        return None
    return chosen
