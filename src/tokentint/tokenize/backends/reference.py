"""The reference for a `tokenizer.json`. No other module imports tokenizers, whose API is about to change."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from tokentint.errors import TokenizerError
from tokentint.tokenize.backends import alphabet
from tokentint.tokenize.backends.pipeline import Pipeline
from tokentint.tokenize.backends.spec import Added
from tokentint.tokenize.backends.token_spans import DropFinder, Located, from_char_spans, spans_over


class PipelineReference:
    def __init__(self, pipeline: Pipeline, added: Sequence[Added]) -> None:
        self._pipeline = pipeline
        self._added = added
        self._drops = DropFinder(lambda char: self.ids(char, False))
        self._can_drop = not pipeline.byte_level or any(step["type"] != "NFC" for step in pipeline.normalizer)

    @cached_property
    def _whole(self) -> Any:
        return self._build(self._pipeline)

    @cached_property
    def _bare(self) -> Any:
        return (
            self._whole if self._pipeline.prefix == "never" else self._build(self._pipeline.without_prefix())
        )

    @cached_property
    def _missing(self) -> bytes:
        """The bytes that a byte-level vocabulary lacks."""
        if not self._pipeline.byte_level:
            return b""
        return bytes(n for n in range(256) if self._pipeline.find(alphabet.spell(bytes([n]))) is None)

    def _build(self, pipeline: Pipeline) -> Any:
        try:
            built = tokenizers.Tokenizer.from_buffer(pipeline.to_json(self._added))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A Rust panic is not an Exception.
            raise TokenizerError(
                f"The tokenizers library cannot load this tokenizer: {error}.\n"
                "Download it again, or pass another to --tokenizer."
            ) from None
        built.encode_special_tokens = True
        return built

    def _encode(self, text: str, prefixed: bool) -> Any:
        return (self._whole if prefixed else self._bare).encode(text, add_special_tokens=False)

    def ids(self, text: str, prefixed: bool) -> list[int]:
        ids: list[int] = self._encode(text, prefixed).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._whole.decode(ids, skip_special_tokens=False)
        return text

    def locate(self, texts: list[str], prefixed: list[bool]) -> Located:
        encodings = list(map(self._encode, texts, prefixed))
        dropped = [self._can_drop and self._drops(text) for text in texts]
        located = from_char_spans(
            texts, [each.ids for each in encodings], [each.offsets for each in encodings], dropped
        )
        if self._missing:
            self._account_for_missing(texts, located)
        return located

    def _account_for_missing(self, texts: list[str], located: Located) -> None:
        """Mend the spans after a dropped byte, which the library shifts to the left."""
        base = 0
        for n, text in enumerate(texts):
            data = text.encode()
            if (left := len(data.translate(None, self._missing))) < len(data):
                located.dropped[n] = True
                tokens = slice(located.offsets[n], located.offsets[n + 1])
                lengths = self._pipeline.lengths.take(located.ids[tokens], mode="clip")
                if lengths.sum() == left:
                    kept = ~np.isin(np.frombuffer(data, np.uint8), list(self._missing))
                    starts, ends = spans_over(lengths, kept)
                    located.starts[tokens], located.ends[tokens] = base + starts, base + ends
            base += len(data)
