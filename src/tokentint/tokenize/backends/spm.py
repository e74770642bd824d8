"""A SentencePiece model file as a model, with sentencepiece as its reference."""

import base64
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec

from tokentint.core.pieces import Json
from tokentint.errors import TokenizerError
from tokentint.tokenize.backends import steps
from tokentint.tokenize.backends.merges import bpe_settings, merges_json
from tokentint.tokenize.backends.pipeline import MARK_SPACES, PREPEND, Pipeline, find_marked, marked_bytes
from tokentint.tokenize.backends.spec import (
    Added,
    FieldsOnly,
    Native,
    NoFastPath,
    Prefix,
    Reference,
    Spec,
    wrapping,
)
from tokentint.tokenize.backends.token_spans import DropFinder, Located, from_char_spans

# Numbers from sentencepiece_model.proto: kinds of piece, kinds of model, and fields.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_UNIGRAM, _BPE = 1, 2
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24
_CHARSMAP, _DUMMY_PREFIX, _SQUEEZE_SPACES = 2, 3, 4
_NO_DUMMY_PREFIX = bytes([_NORMALIZER << 3 | 2, 2, _DUMMY_PREFIX << 3, 0])
"""Appended to a model, it overrides that one setting."""


@dataclass(frozen=True)
class _Proto:
    pieces: list[str]
    scores: list[float]
    kinds: list[int]
    trainer: dict[int, Any]
    normalizer: dict[int, Any]


@dataclass(frozen=True)
class SentencePiece(FieldsOnly):
    data: bytes

    engine = "sentencepiece"
    normalizes = False
    longest_run = 4 * 2**20

    @property
    def content(self) -> tuple[bytes, ...]:
        return (self.data,)

    @cached_property
    def proto(self) -> _Proto:
        proto = _Proto([], [], [], {}, {})
        for number, value in _fields(self.data):
            if number == _PIECES:
                piece = dict(_fields(value))
                proto.pieces.append(piece[1].decode())
                proto.scores.append(struct.unpack("<f", piece.get(2, bytes(4)))[0])
                proto.kinds.append(piece.get(3, _NORMAL))
            elif number in (_TRAINER, _NORMALIZER):
                (proto.trainer if number == _TRAINER else proto.normalizer).update(_fields(value))
        return proto

    @property
    def pieces(self) -> list[str]:
        return self.proto.pieces

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {piece: id for id, piece in enumerate(self.pieces)}

    @property
    def size(self) -> int:
        return len(self.pieces)

    @property
    def unknown(self) -> int:
        return self.proto.kinds.index(_UNKNOWN)

    @property
    def squeezes_spaces(self) -> bool:
        return bool(self.proto.normalizer.get(_SQUEEZE_SPACES, True))

    @property
    def dummy_prefix(self) -> bool:
        return bool(self.proto.normalizer.get(_DUMMY_PREFIX, True))

    @property
    def prefix(self) -> Prefix:
        # Where spaces at the edges are dropped, the marker is all that parts two words: it always stays.
        return "always" if self.dummy_prefix and not self.squeezes_spaces else "never"

    @property
    def unconvertible(self) -> str | None:
        """What it has that a `tokenizer.json` cannot state exactly."""
        if self.proto.trainer.get(_MODEL_TYPE, _UNIGRAM) not in (_UNIGRAM, _BPE):
            return "is neither BPE nor Unigram"
        if self.proto.trainer.get(_SPACE_AS_SUFFIX):
            return "marks the ends of words"
        if self._is_bpe and self.dummy_prefix and self.of_kind(_USER_DEFINED):
            return "has user-defined symbols and a prefix space"
        return None

    @property
    def _is_bpe(self) -> bool:
        return bool(self.proto.trainer.get(_MODEL_TYPE) == _BPE)

    def of_kind(self, *kinds: int) -> list[int]:
        return [id for id, kind in enumerate(self.proto.kinds) if kind in kinds]

    def find(self, piece: str) -> int | None:
        return self.vocab.get(piece)

    def find_text(self, text: str) -> int | None:
        return find_marked(self.vocab, text)

    def piece_bytes(self, id: int) -> bytes:
        return marked_bytes(self.pieces[id])

    def reference(self, added: Sequence[Added]) -> Reference:
        return _Processor(self, added)

    def native(self, added: Sequence[Added]) -> Native:
        if self.unconvertible or self.of_kind(_USER_DEFINED):
            raise NoFastPath(f"the model {self.unconvertible or 'has user-defined symbols'}")
        return self.as_pipeline(added).native(added)

    def symbols(self) -> list[Added]:
        """The pieces that BPE takes whole, which a `tokenizer.json` must list as added tokens."""
        ids = self.of_kind(_USER_DEFINED) if self._is_bpe else []
        return [Added(id, self.pieces[id], normalized=not self.dummy_prefix, special=False) for id in ids]

    def as_pipeline(self, added: Sequence[Added]) -> Pipeline:
        pieces, scores = self.pieces, self.proto.scores
        normalizer: list[Json] = []
        if charsmap := self.proto.normalizer.get(_CHARSMAP):
            normalizer.append(
                {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
            )
        if self.squeezes_spaces:
            normalizer.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""})
        normalizer += [PREPEND, MARK_SPACES] if self.dummy_prefix else [MARK_SPACES]
        fallback = _BYTE in self.proto.kinds
        if self._is_bpe:
            # Of pairs with one score, such as runs of spaces, sentencepiece grows the leftmost: the longest.
            order = sorted(self.of_kind(_NORMAL), key=lambda id: (-scores[id], -len(pieces[id])))
            settings = bpe_settings(unk_token=pieces[self.unknown], fuse_unk=True, byte_fallback=fallback)
            vocab, merges = msgspec.json.encode(self.vocab), merges_json([pieces[id] for id in order])
        else:
            settings = {"type": "Unigram", "unk_id": self.unknown, "byte_fallback": fallback}
            vocab, merges = msgspec.json.encode(list(zip(pieces, scores, strict=True))), None
        return Pipeline(
            settings, vocab, merges, tuple(normalizer), (), steps.marked_decoder(self.dummy_prefix)
        )


def from_sentencepiece(data: bytes) -> Spec | None:
    """None if `data` is not a SentencePiece model."""
    try:
        processor = _load(data)
    except TokenizerError:
        return None
    model = SentencePiece(data)
    ids = {
        "bos": processor.bos_id(),
        "eos": processor.eos_id(),
        "unk": processor.unk_id(),
        "pad": processor.pad_id(),
    }
    named = {f"{name}_token": model.pieces[id] for name, id in ids.items() if id >= 0}
    warnings = []
    if model.unconvertible:
        warnings.append(
            f"This SentencePiece model {model.unconvertible}, so transformers may get other ids from the "
            "saved tokenizer. Serve with the model file itself."
        )
    return Spec(
        model,
        tuple(Added(id, model.pieces[id]) for id in model.of_kind(_UNKNOWN, _CONTROL)),
        named,
        wrapping([(named["bos_token"], ids["bos"])]) if "bos_token" in named else None,
        warnings=tuple(warnings),
    )


def _load(data: bytes) -> Any:
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(data)
    except (RuntimeError, ValueError, OSError) as error:
        raise TokenizerError(f"sentencepiece cannot load the model: {error}") from None
    return processor


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbers and values in a protocol buffer. This spares users the protobuf package.

    >>> list(_fields(b"\\x0a\\x02hi\\x18\\x81\\x01"))
    [(1, b'hi'), (3, 129)]
    """
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            value, at = _varint(message, at)
            yield key >> 3, value
        else:
            size, at = _varint(message, at) if key & 7 == 2 else (4 if key & 7 == 5 else 8, at)
            yield key >> 3, message[at : at + size]
            at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) & 0x80:
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | byte << shift, at + 1


class _Processor:
    def __init__(self, model: SentencePiece, added: Sequence[Added]) -> None:
        self._model = model
        self._added = {token.id: token.content for token in added}
        self._whole = _load(model.data)
        self._bare = self._whole if model.prefix == "never" else _load(model.data + _NO_DUMMY_PREFIX)
        self._drops = DropFinder(lambda char: self.ids(char, False))

    def ids(self, text: str, prefixed: bool) -> list[int]:
        ids: list[int] = (self._whole if prefixed else self._bare).encode(text)
        return ids

    def decode(self, ids: list[int]) -> str:
        return "".join(
            "".join(self._added[id] for id in group) if added else self._whole.decode(list(group))
            for added, group in groupby(ids, self._added.__contains__)
        )

    def locate(self, texts: list[str], prefixed: list[bool]) -> Located:
        found = [
            (self._whole if prefix else self._bare).encode(text, out_type="offset_mapping")
            for text, prefix in zip(texts, prefixed, strict=True)
        ]
        can_drop = bool(self._model.proto.normalizer.get(_CHARSMAP))
        dropped = [can_drop and self._drops(text) for text in texts]
        return from_char_spans(
            texts, [each["ids"] for each in found], [each["offsets"] for each in found], dropped
        )
