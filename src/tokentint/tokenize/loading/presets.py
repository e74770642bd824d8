"""What a rank file does not say: its split pattern and its special tokens."""

import difflib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokentint.tokenize.backends.ranks import Ranks
from tokentint.tokenize.backends.spec import Added, Spec, wrapping
from tokentint.tokenize.backends.steps import GPT2_PATTERN, LOWER_CASE, QWEN_PATTERN, UPPER_CASE, WORD_LEAD
from tokentint.tokenize.mistakes import PATTERN, PRESET, bad_setting
from tokentint.wording import option

SpecialTokens = Mapping[str, int] | Sequence[str]
"""Spellings with their ids, or spellings alone, which follow the ranks in order."""


@dataclass(frozen=True)
class Preset:
    pattern: str
    special: SpecialTokens
    named: dict[str, str] = field(default_factory=lambda: {"eos_token": _END})
    stops: tuple[str, ...] = ()
    adds_bos: bool = False
    ranks: int | None = None
    """How many ranks the model's own file has."""


def _reserved(names: dict[int, str], count: int, filler: str) -> list[str]:
    """`count` spellings: `names` at their offsets, and numbered fillers between.

    >>> _reserved({1: "<eos>"}, 3, "<spare_{}>")
    ['<spare_0>', '<eos>', '<spare_1>']
    """
    numbers = iter(range(count))
    return [names.get(offset) or filler.format(next(numbers)) for offset in range(count)]


_END = "<|endoftext|>"
_FIM = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
_CL100K_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K_PATTERN = (
    f"{WORD_LEAD}{UPPER_CASE}*{LOWER_CASE}+{_SUFFIX}|{WORD_LEAD}{UPPER_CASE}+{LOWER_CASE}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_AUDIO = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_msg_end|>",
    3: "<|im_user_msg_start|>",
    4: "<|im_assistant_msg_start|>",
    9: "[EOT]",
    18: "<|im_media_begin|>",
    20: "<|im_media_end|>",
    23: "<|im_kimia_text_blank|>",
    24: "<|im_kimia_text_eos|>",
    27: "<|im_kimia_user_msg_start|>",
    28: "<|im_kimia_assistant_msg_start|>",
    32: "<|im_kimia_speech_ct_id|>",
    33: "<|im_kimia_speech_ctd_id|>",
}
_LLAMA3 = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    9: "<|eot_id|>",
}
_LLAMA3_1 = _LLAMA3 | {
    4: "<|finetune_right_pad_id|>",
    5: "<|step_id|>",
    8: "<|eom_id|>",
    10: "<|python_tag|>",
    11: "<|image|>",
}
_HARMONY = {
    199998: "<|startoftext|>",
    199999: _END,
    200002: "<|return|>",
    200003: "<|constrain|>",
    200005: "<|channel|>",
    200006: "<|start|>",
    200007: "<|end|>",
    200008: "<|message|>",
    200012: "<|call|>",
    200018: "<|endofprompt|>",
}


def _llama3(tokens: dict[int, str], stop_offsets: list[int], **more_named: str) -> Preset:
    special = _reserved(tokens, 256, "<|reserved_special_token_{}|>")
    named = {"bos_token": tokens[0], "eos_token": tokens[1], **more_named}
    stops = tuple(tokens[offset] for offset in stop_offsets)
    return Preset(_CL100K_PATTERN, special, named, stops, adds_bos=True, ranks=128000)


PRESETS = {
    "kimi-audio": Preset(
        QWEN_PATTERN,
        _reserved(_KIMI_AUDIO, 421, "<|reserved_token_{}|>"),
        {
            "bos_token": "[BOS]",
            "eos_token": "[EOS]",
            "unk_token": "<|reserved_token_405|>",
            "pad_token": "<|reserved_token_406|>",
        },
        stops=("[EOS]", "[EOT]"),
        adds_bos=True,
        ranks=151643,
    ),
    "qwen": Preset(
        QWEN_PATTERN,
        _reserved({0: _END, 1: "<|im_start|>", 2: "<|im_end|>"}, 208, "<|extra_{}|>"),
        {"eos_token": _END, "pad_token": _END},
        stops=(_END, "<|im_end|>"),
        ranks=151643,
    ),
    "llama3": _llama3(_LLAMA3, stop_offsets=[1, 9]),
    "llama3.1": _llama3(_LLAMA3_1, stop_offsets=[1, 8, 9], pad_token=_LLAMA3_1[4]),
    "gpt2": Preset(GPT2_PATTERN, {_END: 50256}, ranks=50256),
    "r50k_base": Preset(GPT2_PATTERN, {_END: 50256}, ranks=50256),
    "p50k_base": Preset(GPT2_PATTERN, {_END: 50256}, ranks=50280),
    "p50k_edit": Preset(
        GPT2_PATTERN, {_END: 50256} | {name: 50281 + n for n, name in enumerate(_FIM)}, ranks=50280
    ),
    "cl100k_base": Preset(
        _CL100K_PATTERN,
        {_END: 100257, "<|endofprompt|>": 100276} | {name: 100258 + n for n, name in enumerate(_FIM)},
        ranks=100256,
    ),
    "o200k_base": Preset(_O200K_PATTERN, {_END: 199999, "<|endofprompt|>": 200018}, ranks=199998),
    "o200k_harmony": Preset(
        _O200K_PATTERN,
        {_HARMONY.get(id, f"<|reserved_{id}|>"): id for id in range(199998, 201088)},
        {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": _END},
        stops=("<|return|>", "<|call|>", _END),
        ranks=199998,
    ),
}


def from_ranks(
    data: bytes, place: str, name: str | None, pattern: str | None, special: SpecialTokens | None
) -> Spec:
    """A rank file with a preset, whose pattern and special tokens the user may replace."""
    preset = _choose(place, name, pattern)
    model = Ranks(data, pattern or preset.pattern)
    model.check(place)
    if special is None:
        added = _number(model, preset.special, place, PRESET)
    else:
        added = _number(model, special, place, option("special_tokens"))
    ids = {token.content: token.id for token in added}
    named = {key: spelling for key, spelling in preset.named.items() if spelling in ids}
    bos = named.get("bos_token") if preset.adds_bos else None
    stops = tuple(stop for stop in preset.stops if stop in ids)
    spec = Spec(model, added, named, wrapping([(bos, ids[bos])]) if bos else None, stops)
    if preset.ranks in (None, len(model.ranks)):
        return spec
    return spec.with_warnings(
        f"The rank file has {len(model.ranks):,} tokens, and the {name} preset is for one with "
        f"{preset.ranks:,}. Check {PRESET}."
    )


def _choose(place: str, name: str | None, pattern: str | None) -> Preset:
    if name in PRESETS:
        return PRESETS[name]
    if name is None and pattern:
        return Preset(pattern, (), {})
    if name is None:
        fault = f"{place} is a tiktoken rank file, which holds neither its pattern nor its special tokens."
    else:
        near = difflib.get_close_matches(name, PRESETS, 1)
        fault = f"There is no tokenizer preset {name!r}." + (f" Did you mean {near[0]}?" if near else "")
    raise bad_setting(f"{fault}\nPass {PRESET} with one of {', '.join(PRESETS)}, or pass {PATTERN}.")


def _number(model: Ranks, special: SpecialTokens, place: str, setting: str) -> tuple[Added, ...]:
    """Give the special tokens their ids, and check them. `setting` marks where they came from."""
    if isinstance(special, str):
        special = [special]
    pairs = special.items() if isinstance(special, Mapping) else zip(special, itertools.count(model.size))
    tokens: dict[int, Added] = {}
    seen: set[str] = set()
    for spelling, id in pairs:
        fault = ""
        if not isinstance(spelling, str) or not spelling or spelling in seen:
            fault = "is empty, is not text, or is given twice"
        elif not isinstance(id, int) or not 0 <= id < 2**24:
            fault = f"has the id {id!r}, which is not a number from 0 to 16 million"
        elif id in tokens or (id < model.size and model.tokens[id]):
            fault = f"has the id {id}, which another token has"
        elif model.find(spelling) is not None:
            fault = "is also an ordinary token"
        if fault:
            advice = f"Check that {setting} is right for this file."
            raise bad_setting(f"{place}: the special token {spelling!r} {fault}.\n{advice}")
        seen.add(spelling)
        tokens[id] = Added(id, spelling)
    return tuple(tokens[id] for id in sorted(tokens))
