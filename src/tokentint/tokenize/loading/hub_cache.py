"""Which of a model's files a tokenizer needs, and what huggingface_hub's cache has of them.

The cache's layout is read here because the library's client costs about 0.2 s of processor time to import
and open, on every start.
"""

import contextlib
import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

_EXPECTED = ("tokenizer_config.json", "config.json", "generation_config.json")
"""Files that most models have, and whose loss would change tokens without an error."""
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_SETTINGS = (*_EXPECTED, *_TEMPLATES, "special_tokens_map.json", "added_tokens.json")

RANK_FILES = ("*.tiktoken", "tiktoken.model", "original/tokenizer.model", "tokenizer.model")
_SENTENCEPIECE = ("sp*.model", "sentencepiece*.model", "*.spm")
_OTHER_VOCABULARIES = (*RANK_FILES, *_SENTENCEPIECE, "vocab.*", "merges.txt", "bpe.codes", "tekken.json")


def wanted(files: Collection[str], ranks: bool) -> list[str]:
    """The vocabulary comes last, so that a download that breaks off is never taken for a whole one.

    >>> wanted(["vocab.json", "tokenizer.json", "model.safetensors", "config.json"], ranks=False)
    ['config.json', 'tokenizer.json']
    """

    def matching(patterns: tuple[str, ...]) -> list[str]:
        return [file for file in files if any(_matches(file, pattern) for pattern in patterns)]

    vocabularies = ("tokenizer.json",) if "tokenizer.json" in files else _OTHER_VOCABULARIES
    return matching(_SETTINGS) + matching((*vocabularies, *(RANK_FILES if ranks else ())))


def _matches(file: str, pattern: str) -> bool:
    """As `fnmatch`, but a star does not reach into folders."""
    return fnmatch(file, pattern) and file.count("/") == pattern.count("/")


def find_snapshot(cache: Path, repo: str, revision: str) -> Path | None:
    """The cached folder of a revision, if it has a vocabulary."""
    root = cache / "--".join(["models", *repo.split("/")])
    commit = revision
    if not re.fullmatch("[0-9a-f]{40}", revision):
        try:
            commit = (root / "refs" / revision).read_text()
        except (OSError, ValueError):
            return None
    folder = root / "snapshots" / commit.strip()
    vocabularies = ("tokenizer.json", *_OTHER_VOCABULARIES)
    return folder if any(any(folder.glob(pattern)) for pattern in vocabularies) else None


def never_fetched(snapshot: Path) -> list[str]:
    """Files that the snapshot lacks and the model may have. `AutoTokenizer` fetches no generation config."""
    lacking = [file for file in _EXPECTED if not (snapshot / file).is_file()]
    return [file for file in lacking if not _absence(snapshot, file).is_file()]


def note_absences(snapshot: Path) -> None:
    """Record that the model has none of the files that this whole snapshot lacks."""
    with contextlib.suppress(OSError):  # The cache may be read-only.
        for file in never_fetched(snapshot):
            _absence(snapshot, file).parent.mkdir(parents=True, exist_ok=True)
            _absence(snapshot, file).touch()


def _absence(snapshot: Path, file: str) -> Path:
    """The empty file by which huggingface_hub remembers that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file
