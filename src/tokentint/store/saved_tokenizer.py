"""The tokenizer that is saved with a build."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokentint.core.characters import CharacterEdges
from tokentint.store.checking import checked_file
from tokentint.store.format.manifest import TOKENIZER

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer


class SavedTokenizer:
    """Loads it when first needed, once for a store and all selections from it."""

    def __init__(self, build: Path, checksums: Mapping[str, str], vocab_size: int) -> None:
        self._build = build
        self._checksums = {name: sum_ for name, sum_ in checksums.items() if name.startswith(f"{TOKENIZER}/")}
        self.edges = CharacterEdges(vocab_size, self._token_bytes) if self._checksums else None
        """It is pickled with what it has learnt, so a loader's workers need not load the tokenizer."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loaded"}

    @functools.cached_property
    def path(self) -> Path:
        for name, checksum in self._checksums.items():
            checked_file(self._build / name, checksum)
        return self._build / TOKENIZER

    @functools.cached_property
    def loaded(self) -> "Tokenizer":
        from tokentint.tokenize import load_tokenizer

        return load_tokenizer(self.path)

    def _token_bytes(self, id_: int) -> bytes:
        return self.loaded.token_bytes(id_)
