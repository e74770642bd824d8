"""A tiktoken rank file as a model, with tiktoken as its reference."""

import binascii
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import offsets_of
from tokentint.core.texts import lengths_of
from tokentint.tokenize.backends import alphabet, steps
from tokentint.tokenize.backends.pipeline import Pipeline
from tokentint.tokenize.backends.spec import Added, FieldsOnly, Native, Prefix, splits_otherwise
from tokentint.tokenize.backends.token_spans import TokenSpans, spans_over
from tokentint.tokenize.mistakes import PATTERN, PRESET, bad_setting, unreadable

_LINE = re.compile(rb"[A-Za-z0-9+/=]+[ \t]+\d{1,7}\s*")


def is_rank_file(data: bytes) -> bool:
    return bool(_LINE.fullmatch(data[:1000].lstrip().partition(b"\n")[0]))


@dataclass(frozen=True)
class Ranks(FieldsOnly):
    data: bytes
    """The file: on each line, a token in base64 and its rank."""
    pattern: str

    engine = "tiktoken"
    prefix: ClassVar[Prefix] = "never"
    unknown = None
    normalizes = False
    longest_run = 2**18  # tiktoken's regex engine runs out of stack near a million.

    @property
    def content(self) -> tuple[bytes, ...]:
        return self.data, self.pattern.encode()

    @cached_property
    def ranks(self) -> dict[bytes, int]:
        words = self.data.split()
        return dict(zip(map(binascii.a2b_base64, words[::2]), map(int, words[1::2]), strict=True))

    @cached_property
    def size(self) -> int:
        return max(self.ranks.values()) + 1

    @cached_property
    def tokens(self) -> list[bytes]:
        tokens = [b""] * self.size
        for token, rank in self.ranks.items():
            tokens[rank] = token
        return tokens

    @cached_property
    def pieces(self) -> list[str]:
        return list(map(alphabet.spell, self.tokens))

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return lengths_of(self.tokens).astype(np.int32)

    @cached_property
    def merges_json(self) -> bytes:
        """For the `tokenizer.json` in a store. With 150,000 tokens they take a second to find."""
        return steps.merges_json(self.pieces)

    def check(self, place: str) -> None:
        """Refuse what would make tiktoken panic."""
        try:
            fault = ""
            if len(set(self.ranks.values())) < len(self.ranks):
                fault = "two tokens have the same rank"
            elif min(self.ranks.values()) < 0 or self.size > 2**24:
                fault = "a rank is negative or over 16 million"
            elif lacking := [byte for byte in range(256) if bytes([byte]) not in self.ranks]:
                fault = f"it has no token for the byte {lacking[0]:#04x}"
        except ValueError:
            lines = enumerate(self.data.splitlines(), 1)
            bad = next((f"line {n}" for n, line in lines if line and not _LINE.fullmatch(line)), "a line")
            fault = f"{bad} is not a token in base64 and a rank"
        if fault:
            raise unreadable(f"{place} is a damaged rank file: {fault}.\nDownload it again.")
        _encoding(self.pattern, {bytes([byte]): byte for byte in range(256)})

    def find(self, piece: str) -> int | None:
        token = alphabet.unspell(piece)
        return self.ranks.get(token) if alphabet.spell(token) == piece else None

    def find_text(self, text: str) -> int | None:
        return self.ranks.get(text.encode(errors="surrogatepass"))

    def piece_bytes(self, id: int) -> bytes:
        return self.tokens[id]

    def native(self, added: Sequence[Added]) -> Native:
        import fastokens

        special = {token.content: token.id for token in added}
        with tempfile.TemporaryDirectory(prefix="tokentint-") as folder:
            path = Path(folder, "ranks.tiktoken")
            path.write_bytes(self.data)
            tokenizer = fastokens.Tokenizer.from_tiktoken(str(path), self.pattern, special)
        return Native(tokenizer, self.lengths, [splits_otherwise])

    def as_pipeline(self, added: Sequence[Added]) -> Pipeline:
        """The same model as a `tokenizer.json`, in which `added` keep their ids."""
        # tokenizers numbers added tokens itself, unless the vocabulary has them and has no gaps.
        names = {token.id: token.content for token in added}
        pieces = self.pieces + [""] * (max(names, default=0) + 1 - self.size)
        vocab = {piece or names.get(id) or f"<|unused_{id}|>": id for id, piece in enumerate(pieces)}
        return Pipeline(
            steps.bpe_settings(ignore_merges=True),
            msgspec.json.encode(vocab),
            self.merges_json,
            pre_tokenizer=(steps.split(_for_oniguruma(self.pattern)), steps.byte_level(regex=False)),
            decoder=(steps.byte_level(),),
        )


def _for_oniguruma(pattern: str) -> str:
    r"""Rewrite what tokenizers' regex engine reads otherwise: a possessive count, and `$`.

    >>> print(_for_oniguruma(r"\p{N}{1,3}+|\s++$|[$]\$"))
    \p{N}{1,3}|\s++\z|[$]\$
    """

    def rewrite(match: re.Match[str]) -> str:
        return match[1] or (r"\z" if match[0] == "$" else match[0])

    return re.sub(r"\\.|\[(?:\\.|[^\]])*\]|(\{\d+(?:,\d*)?\})\+|\$", rewrite, pattern)


def _encoding(pattern: str, ranks: dict[bytes, int]) -> Any:
    import tiktoken

    try:
        return tiktoken.Encoding("ranks", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    except ValueError as error:
        advice = f"Correct {PATTERN}, or pass {PRESET}."
        raise bad_setting(f"tiktoken cannot use the pattern {pattern!r}: {error}.\n{advice}") from None


class TiktokenReference:
    def __init__(self, model: Ranks, added: Sequence[Added]) -> None:
        self._model = model
        self._added = {token.id: token.content.encode() for token in added}

    @cached_property
    def _encoding(self) -> Any:
        return _encoding(self._model.pattern, self._model.ranks)

    def ids(self, text: str, prefixed: bool) -> list[int]:
        ids: list[int] = self._encoding.encode_ordinary(text)
        return ids

    def decode(self, ids: list[int]) -> str:
        tokens = self._model.tokens
        return b"".join([self._added.get(id) or tokens[id] for id in ids]).decode(errors="replace")

    def locate(self, texts: list[str], prefixed: list[bool]) -> TokenSpans:
        rows = [np.array(self.ids(text, False), np.uint32) for text in texts]
        ids, offsets = np.concatenate(rows), offsets_of(np.array([len(row) for row in rows]))
        lengths = self._model.lengths[ids]
        edges = offsets_of(lengths)
        dropped = np.diff(edges[offsets]) != [len(text.encode()) for text in texts]
        if not dropped.any():
            return TokenSpans(ids, offsets, edges[:-1], edges[1:], dropped)
        kept = np.concatenate([self._matched(text) for text in texts])
        if kept.sum() != edges[-1]:
            fault = f"The pattern {self._model.pattern!r} leaves out some text."
            raise bad_setting(f"{fault}\nPass a {PATTERN} that matches every character.")
        return TokenSpans(ids, offsets, *spans_over(lengths, kept), dropped)

    def _matched(self, text: str) -> NDArray[np.bool_]:
        """For each byte, whether the pattern matches it. tiktoken skips the others."""
        import regex  # Comes with tiktoken.

        chars = np.zeros(len(text), bool)
        for match in regex.finditer(self._model.pattern, text):
            chars[match.start() : match.end()] = True
        char_of: NDArray[np.int64] = np.cumsum(np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80) - 1
        return chars[char_of]
