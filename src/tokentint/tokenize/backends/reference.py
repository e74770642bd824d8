"""The reference for a `tokenizer.json`. No other module imports tokenizers, whose API is about to change."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tokentint.tokenize.backends import alphabet
from tokentint.tokenize.backends.pipeline import Pipeline
from tokentint.tokenize.backends.spec import Added
from tokentint.tokenize.backends.token_spans import TokenSpans, drop_finder, from_char_spans, spans_over
from tokentint.tokenize.mistakes import failures_as, unreadable

_CANNOT_LOAD = "The tokenizers library cannot load this tokenizer: {}.\nDownload it again, or use another."


class PipelineReference:
    def __init__(self, pipeline: Pipeline, added: Sequence[Added]) -> None:
        self._pipeline = pipeline
        self._added = added
        self._drops = drop_finder(lambda char: self.ids(char, False))
        self._can_drop = not pipeline.byte_level or any(step["type"] != "NFC" for step in pipeline.normalizer)

    @cached_property
    def _with_prefix(self) -> Any:
        return self._build(self._pipeline)

    @cached_property
    def _without_prefix(self) -> Any:
        if self._pipeline.prefix == "never":
            return self._with_prefix
        return self._build(self._pipeline.without_prefix())

    @cached_property
    def _missing(self) -> bytes:
        """The bytes that a byte-level vocabulary lacks."""
        if not self._pipeline.byte_level:
            return b""
        return bytes(n for n in range(256) if self._pipeline.find(alphabet.spell(bytes([n]))) is None)

    def _build(self, pipeline: Pipeline) -> Any:
        import tokenizers

        with failures_as(unreadable, _CANNOT_LOAD):
            built = tokenizers.Tokenizer.from_buffer(pipeline.to_quick_json(self._added))
        built.encode_special_tokens = True
        return built

    def _encode(self, text: str, prefixed: bool) -> Any:
        tokenizer = self._with_prefix if prefixed else self._without_prefix
        return tokenizer.encode(text, add_special_tokens=False)

    def ids(self, text: str, prefixed: bool) -> list[int]:
        ids: list[int] = self._encode(text, prefixed).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._with_prefix.decode(ids, skip_special_tokens=False)
        return text

    def locate(self, texts: list[str], prefixed: list[bool]) -> TokenSpans:
        encodings = list(map(self._encode, texts, prefixed))
        dropped = [self._can_drop and self._drops(text) for text in texts]
        ids, char_spans = [each.ids for each in encodings], [each.offsets for each in encodings]
        spans = from_char_spans(texts, ids, char_spans, dropped)
        if self._missing:
            self._account_for_missing(texts, spans)
        return spans

    def _account_for_missing(self, texts: list[str], spans: TokenSpans) -> None:
        """Mend the spans after a dropped byte, which the library shifts to the left."""
        text_start = 0
        for n, text in enumerate(texts):
            data = text.encode()
            if (kept_bytes := len(data.translate(None, self._missing))) < len(data):
                spans.dropped[n] = True
                tokens = slice(spans.offsets[n], spans.offsets[n + 1])
                lengths = self._pipeline.lengths.take(spans.ids[tokens], mode="clip")
                if lengths.sum() == kept_bytes:
                    kept = ~np.isin(np.frombuffer(data, np.uint8), list(self._missing))
                    starts, ends = spans_over(lengths, kept)
                    spans.starts[tokens], spans.ends[tokens] = text_start + starts, text_start + ends
            text_start += len(data)
