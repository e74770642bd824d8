"""Rendered text on its way to the tokenizer, and what a recipe may know about that tokenizer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Pieces:
    """Sequences of text pieces, flat. Each piece becomes one span, or none if it gets no token."""

    text: list[str]
    token: NDArray[np.int32]
    """-1 for text. Else the piece is exactly this one id (BOS, EOS, a slot), and its text is empty."""
    role: NDArray[np.uint8]
    turn: NDArray[np.uint32]
    flags: NDArray[np.uint8]
    """The bits in `tokentint.core.spans`."""
    offsets: NDArray[np.int64]
    """Sequence s is pieces `offsets[s]` up to `offsets[s + 1]`."""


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
