"""Small tokenizers in the style of well-known ones, trained by the real libraries on first use.

They have the models' formats, steps and kinds of added token, which is where ids go wrong, and need no
download. Each function gives the path to pass to `load_tokenizer`.
"""

import atexit
import base64
import io
import json
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.awkward import awkward_rows, awkward_texts

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# As in the model's file, line breaks are characters and not escapes: fastokens knows the pattern by its text.
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
DEEPSEEK_BOS, DEEPSEEK_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
PHI_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)


def _new_folder():
    folder, maker = tempfile.mkdtemp(prefix="small-tokenizer-"), os.getpid()
    atexit.register(lambda: os.getpid() == maker and shutil.rmtree(folder))  # Not when a fork exits.
    return Path(folder)


def _corpus():
    """It has "the" after a line break too, so that the word is a token with and without a space."""
    fields = [text for row in awkward_rows() for text in row.values() if text]
    return [*fields, *awkward_texts(2000), *["(the):the"] * 200]


def _byte_level_bpe(patterns, special=()):
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=list(special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    return tokenizer


@cache
def rank_file():
    """A tiktoken rank file. It has runs of digits, which some presets' patterns allow and others forbid."""
    vocab = _byte_level_bpe([QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")]).get_vocab()
    # A byte-level vocabulary spells a visible byte as itself, and the others as characters from 256 on.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    tokens = [bytes(byte_of[char] for char in spelling) for spelling in sorted(vocab, key=vocab.get)]
    path = _new_folder() / "small.tiktoken"
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens)))
    return path


@cache
def deepseek_style():
    """A lone tokenizer.json with three splits before the bytes, whose turn markers are not special."""
    tokenizer = _byte_level_bpe(DEEPSEEK_PATTERNS, [DEEPSEEK_BOS, DEEPSEEK_EOS])
    tokenizer.normalizer = normalizers.Sequence([])
    markers = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"]
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    tokenizer.add_special_tokens(["<|EOT|>"])
    folder = _new_folder()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@cache
def sentencepiece_bpe():
    """A SentencePiece model as Llama 2 and Mistral have: BPE with byte fallback, which keeps all spaces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in _corpus() for line in text.split("\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        character_coverage=0.99,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
    )
    path = _new_folder() / "tokenizer.model"
    path.write_bytes(model.getvalue())
    return path


def _llama2_tokenizer():
    processor = sentencepiece.SentencePieceProcessor(model_file=str(sentencepiece_bpe()))
    vocab = {processor.id_to_piece(n): n for n in range(len(processor))}
    halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


@cache
def llama2_style():
    """A lone tokenizer.json whose normaliser puts a space before the text and after each added token."""
    path = _new_folder() / "tokenizer.json"
    _llama2_tokenizer().save(str(path))
    return path


@cache
def phi3_style():
    """A folder whose class replaces the file's steps, and whose turn markers swallow the space after them."""
    tokenizer, folder = _llama2_tokenizer(), _new_folder()
    markers = ["<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
    swallowing = [AddedToken(marker, rstrip=True, normalized=False) for marker in markers]
    tokenizer.add_special_tokens(["<|endoftext|>", *swallowing])
    tokenizer.save(str(folder / "tokenizer.json"))
    added = json.loads(tokenizer.to_str())["added_tokens"]
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "added_tokens_decoder": {token.pop("id"): token for token in added},
        "bos_token": "<s>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "unk_token": "<unk>",
        "chat_template": PHI_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
