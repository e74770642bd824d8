"""Rendered text on its way to the tokenizer, and what a recipe may know about that tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, offsets_of, ranges
from tokentint.core.texts import PooledTexts


@dataclass(frozen=True)
class Pieces:
    """Sequences of text pieces, flat. Each piece becomes one span, or none if it gets no token."""

    text: Sequence[str]
    token: NDArray[np.int32]
    """-1 for text. Else the piece is exactly this one id (BOS, EOS, a slot), and its text is empty."""
    role: NDArray[np.uint8]
    turn: NDArray[np.uint32]
    flags: NDArray[np.uint8]
    """The bits in `tokentint.core.spans`."""
    offsets: NDArray[np.int64]
    """Sequence s is pieces `offsets[s]` up to `offsets[s + 1]`."""

    @classmethod
    def concatenated(cls, parts: Sequence[Self]) -> Self:
        text = PooledTexts.concatenated([PooledTexts.of(part.text) for part in parts])
        arrays = ([getattr(part, name) for part in parts] for name in ("token", "role", "turn", "flags"))
        token, role, turn, flags = map(np.concatenate, arrays)
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        return cls(text, token, role, turn, flags, offsets)

    def take(self, sequences: Ints) -> tuple[Self, NDArray[np.int64]]:
        """Some of the sequences, and the numbers that their pieces had."""
        starts = self.offsets[sequences]
        lengths = self.offsets[sequences + 1] - starts
        at, offsets = ranges(starts, lengths), offsets_of(lengths)
        text = PooledTexts.of(self.text).take(at)
        return type(self)(text, self.token[at], self.role[at], self.turn[at], self.flags[at], offsets), at


@dataclass(frozen=True)
class TokenizerFacts:
    """A tokenizer's named tokens and settings, without its vocabulary."""

    named: dict[str, str]
    """What transformers gives a chat template: `bos_token`, `eos_token`, `pad_token` and so on, where set."""
    added: dict[str, int]
    """The id of every added token, special or not, and of every named token."""
    special: frozenset[str]
    """The added tokens that are flagged special."""
    adds_bos: bool
    """Whether the reference's default `encode` starts with BOS."""
    generation_stops: tuple[str, ...] = ()
    """Tokens that stop generation according to the generation config or the preset."""
    chat_templates: dict[str, str] = field(default_factory=dict)
    """By name: `default`, and for some models `tool_use`."""
    max_length: int | None = None
    """The longest sequence that the model takes, where its files say so."""


Json = dict[str, Any]
