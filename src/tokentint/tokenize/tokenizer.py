"""The tokenizer that users hold."""

import os
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokentint.core.pieces import Pieces, TokenizerFacts
from tokentint.core.spans import DATA
from tokentint.errors import DataError, TokenizerError
from tokentint.tokenize.backends.spec import Spec
from tokentint.tokenize.encoding.encoder import Encoder
from tokentint.tokenize.encoding.engines import reference_of
from tokentint.tokenize.save import save

Specials = Collection[str] | Literal["all"]

_WORTH_FAST_PATH = 100_000
"""Characters. On less, the reference is done before fastokens has loaded."""


class Tokenizer:
    """Any kind of tokenizer behind one interface. Get one from `load_tokenizer`.

    It pickles as plain data, and builds a library's tokenizer only when it first needs one.
    """

    def __init__(self, name: str, spec: Spec) -> None:
        self.name = name
        self.spec = spec
        self._encoders: dict[tuple[frozenset[str], bool], Encoder] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.name, self.spec)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included: the size to resize a model to."""
        return self.spec.size

    @property
    def bos_id(self) -> int | None:
        return self.spec.named_id("bos_token")

    @property
    def eos_id(self) -> int | None:
        return self.spec.named_id("eos_token")

    @property
    def pad_id(self) -> int | None:
        return self.spec.named_id("pad_token")

    @property
    def unk_id(self) -> int | None:
        return self.spec.named_id("unk_token")

    @property
    def mask_id(self) -> int | None:
        return self.spec.named_id("mask_token")

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that stop generation: EOS, and those of the generation config or the preset."""
        ids = (self.eos_id, *map(self.token_id, self.spec.stops))
        return [id for id in dict.fromkeys(ids) if id is not None]

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: token.id for token in self.spec.added if token.special}

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.spec.warnings

    @cached_property
    def facts(self) -> TokenizerFacts:
        spec = self.spec
        others = {spelling: spec.token_id(spelling) for spelling in (*spec.named.values(), *spec.stops)}
        return TokenizerFacts(
            named=dict(spec.named),
            added=spec.added_ids | {spelling: id for spelling, id in others.items() if id is not None},
            special=frozenset(self.special_tokens),
            adds_bos=spec.adds_bos,
            generation_stops=spec.stops,
            chat_templates=dict(spec.chat_templates),
            max_length=spec.max_length,
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its content. Its name and its place play no part."""
        spec = self.spec
        settings = (
            spec.added,
            spec.named,
            spec.post_processor,
            spec.stops,
            spec.chat_templates,
            spec.max_length,
        )
        digest = xxhash.xxh3_128()
        for part in (*spec.model.content, msgspec.json.encode(settings, order="sorted")):
            digest.update(len(part).to_bytes(8, "little"))
            digest.update(part)
        return digest.hexdigest()

    def token_id(self, spelling: str) -> int | None:
        """The id of an added token or of one entry of the vocabulary, or None."""
        return self.spec.token_id(spelling)

    def token_bytes(self, id: int) -> bytes:
        """A token's text, for display. A word-start marker becomes a space."""
        if not 0 <= id < self.vocab_size:
            raise self._no_such_id(id)
        if id in self.spec.added_by_id:
            return self.spec.added_by_id[id].content.encode()
        return self.spec.model.piece_bytes(id) if id < self.spec.model.size else b""

    def encode(
        self,
        text: str,
        bos: bool = False,
        eos: bool = False,
        allowed_special: Specials = (),
        disallowed_special: Specials = (),
    ) -> list[int]:
        """The ids of a text of any length.

        A special token's spelling is ordinary text, unless it is in `allowed_special`, which makes it that
        token, or in `disallowed_special`, which makes it an error. Either may be `"all"`.
        """
        if not isinstance(text, str):
            raise DataError(f"encode needs one str, not a {type(text).__name__}.")
        allowed = self._specials(allowed_special, "allowed_special")
        for spelling in sorted(self._specials(disallowed_special, "disallowed_special") - allowed):
            if spelling in text:
                raise DataError(
                    f"The text holds the special token {spelling!r}, which is disallowed.\nPut it in "
                    "allowed_special for its id, or leave it out of disallowed_special to keep it as text."
                )
        head = [self._needed("bos")] if bos else []
        tail = [self._needed("eos")] if eos else []
        key = (allowed, len(text) >= _WORTH_FAST_PATH)
        if key not in self._encoders:
            self._encoders[key] = Encoder(self, allowed=allowed, fast=key[1])
        one = np.ones(1, np.uint8)
        pieces = Pieces(
            [text], np.array([-1], np.int32), one, one.astype(np.uint32), one * DATA, np.arange(2)
        )
        ids = self._encoders[key].encode(pieces).ids
        # Shared int objects take a fifth of the memory on a long text.
        body: list[int] = (self._ints[ids] if len(ids) > self.vocab_size else ids).tolist()
        body[:0] = head
        body += tail
        return body

    def decode(self, ids: Any) -> str:
        """The text of a list, array or tensor of ids, with special tokens spelt out."""
        array = self._checked(ids)
        if array.ndim > 1 and array.size != array.shape[-1]:
            raise TokenizerError(f"decode takes one sequence, and was given the shape {array.shape}.")
        array = array.ravel()
        if not (known := self._byte_counts[array] > 0).all():
            raise self._no_such_id(int(array[~known][0]))
        return reference_of(self.spec, frozenset()).decode(self._ints[array].tolist())

    def count_bytes(self, ids: Any) -> int:
        """The bytes of text that the ids stand for, a special token counting 1: for bits per byte."""
        return int(self._byte_counts[self._checked(ids)].sum(dtype=np.int64))

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        chat_templates: dict[str, str] | None = None,
        stop_tokens: Sequence[str] = (),
    ) -> None:
        """Write a folder from which `AutoTokenizer` gives the same ids, and `load_tokenizer` this tokenizer.

        `chat_templates` replace its own. `stop_tokens` go before its own in `generation_config.json`.
        """
        save(self.spec, Path(folder), chat_templates or self.spec.chat_templates, stop_tokens)

    # Megatron's names.

    def tokenize(self, text: str, eos: bool = True) -> list[int]:
        """`encode`, with BOS wherever the tokenizer has one."""
        return self.encode(text, bos=self.bos_id is not None, eos=eos)

    def detokenize(self, ids: Any) -> str:
        return self.decode(ids)

    @cached_property
    def inv_vocab(self) -> dict[int, str]:
        """One distinct string for each id. Byte-level tokens are spelt as in a `tokenizer.json`."""
        pieces = self.spec.model.pieces
        names = dict(enumerate(pieces + [""] * (self.vocab_size - len(pieces))))
        names |= {token.id: token.content for token in self.spec.added}
        return {id: name or f"<|unused_{id}|>" for id, name in names.items()}

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {name: id for id, name in self.inv_vocab.items()}

    eod = eos_token_id = eos_id
    bod = bos_id
    pad_token_id = pad_id

    @cached_property
    def _ints(self) -> NDArray[np.object_]:
        return np.arange(self.vocab_size).astype(object)

    @cached_property
    def _byte_counts(self) -> NDArray[np.int32]:
        counts = np.fromiter(map(len, map(self.token_bytes, range(self.vocab_size))), np.int32)
        counts[list(self.special_tokens.values())] = 1
        return counts

    def _checked(self, ids: Any) -> NDArray[np.integer[Any]]:
        array = np.asarray(ids.detach().cpu() if hasattr(ids, "detach") else ids)
        if array.size == 0:
            return np.zeros(0, np.int64)
        if array.dtype.kind not in "iu":
            raise TokenizerError(f"Ids must be whole numbers, and these are {array.dtype}.")
        for id in (int(array.min()), int(array.max())):
            if not 0 <= id < self.vocab_size:
                raise self._no_such_id(id)
        return array

    def _no_such_id(self, id: int) -> TokenizerError:
        hint = " Labels hold -100 where nothing is trained: leave those out." if id == -100 else ""
        return TokenizerError(f"{self.name} has no token with the id {id}.{hint}")

    def _needed(self, name: str) -> int:
        id = self.spec.named_id(f"{name}_token")
        if id is None:
            raise TokenizerError(
                f"{self.name} has no {name.upper()} token.\n"
                f"Name one with --{name}-token, or with {name}_token= in load_tokenizer."
            )
        return id

    def _specials(self, given: Specials, argument: str) -> frozenset[str]:
        if given == "all":
            return self.facts.special
        if isinstance(given, str):
            raise TokenizerError(f'{argument} takes "all" or a set of spellings: write {{{given!r}}}.')
        return frozenset(given)
