"""The few fields of a SentencePiece model file that are needed, numbered as in sentencepiece_model.proto.

sentencepiece ships a generated parser, but that refuses any protobuf older than the one it was made with
(7.36 for 0.2.3). Many training environments pin an older one.
"""

import struct
from collections.abc import Iterator
from typing import Any

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_KINDS = {1: "NORMAL", 2: "UNKNOWN", 3: "CONTROL", 4: "USER_DEFINED", 5: "UNUSED", 6: "BYTE"}

NO_DUMMY_PREFIX = bytes([_NORMALIZER << 3 | 2, 2, 3 << 3, 0])
"""A normaliser's `add_dummy_prefix = false`. Appended to a model, it overrides that one setting."""


class ModelFile:
    """Raises `LookupError`, `ValueError` or another plain error for bytes that are no model."""

    def __init__(self, data: bytes) -> None:
        entries, trainer, normalizer = [], dict[int, Any](), dict[int, Any]()
        for number, value in _fields(data):
            if number == _PIECES:
                entries.append(dict(_fields(value)))
            elif number in (_TRAINER, _NORMALIZER):
                (trainer if number == _TRAINER else normalizer).update(_fields(value))
        self.pieces: list[str] = [entry[1].decode() for entry in entries]
        self.scores: list[float] = [struct.unpack("<f", entry.get(2, bytes(4)))[0] for entry in entries]
        self.kinds = [_KINDS[entry.get(3, 1)] for entry in entries]
        self.model_type = {1: "UNIGRAM", 2: "BPE"}.get(trainer.get(3, 1))
        self.treat_whitespace_as_suffix = bool(trainer.get(24))
        self.precompiled_charsmap: bytes = normalizer.get(2, b"")
        self.add_dummy_prefix = bool(normalizer.get(3, True))
        self.remove_extra_whitespaces = bool(normalizer.get(4, True))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbers and values in a protocol buffer.

    >>> list(_fields(b"\\x0a\\x02hi\\x18\\x81\\x01"))
    [(1, b'hi'), (3, 129)]
    """
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            value, at = _varint(message, at)
            yield key >> 3, value
            continue
        size, at = _varint(message, at) if key & 7 == 2 else (4 if key & 7 == 5 else 8, at)
        if at + size > len(message):
            raise ValueError("it is cut short")
        yield key >> 3, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) & 0x80:
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | byte << shift, at + 1
