"""A hub model's tokenizer files, in huggingface_hub's own cache.

When the cache is up to date this costs one request, made without importing the library's client.
"""

import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote

from tokentint.errors import TokenizerError

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
RANK_FILES = ("*.tiktoken", "tiktoken.model", "original/tokenizer.model", "tokenizer.model")
_OTHER_VOCABULARIES = (
    *RANK_FILES,
    "sp*.model",
    "sentencepiece*.model",
    "*.spm",
    "vocab.*",
    "merges.txt",
    "bpe.codes",
    "tekken.json",
)
_WAIT_SECONDS = 10
"""How long to wait for the hub when the cache can answer instead."""


def is_hub_name(name: str) -> bool:
    """
    >>> is_hub_name("openai-community/gpt2"), is_hub_name("./gpt2"), is_hub_name("x/tokenizer.json")
    (True, False, False)
    """
    file_like = name.endswith((".json", ".model", ".tiktoken"))
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not file_like


def fetch(repo: str, revision: str | None, ranks: bool = False) -> Path:
    """The folder that holds the tokenizer files of `repo`; with `ranks`, its rank file too."""
    from huggingface_hub import constants

    revision = revision or "main"
    cached = _cached(Path(constants.HF_HUB_CACHE), repo, revision)
    if constants.HF_HUB_OFFLINE:
        if cached is None:
            raise TokenizerError(
                f"{repo} is not a file or folder, is not in the hub's cache, and HF_HUB_OFFLINE is set.\n"
                "Unset it, or pass a local folder to --tokenizer."
            )
        return cached
    if cached is not None and _can_use(cached, repo, revision, ranks):
        return cached
    return _download(repo, revision, ranks, cached)


def _wanted(files: Iterable[str], ranks: bool) -> list[str]:
    files = list(files)
    vocabularies = ("tokenizer.json",) if "tokenizer.json" in files else _OTHER_VOCABULARIES
    patterns = (*_SETTINGS, *vocabularies, *(RANK_FILES if ranks else ()))
    return [
        file
        for file in files
        if any(fnmatch(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns)
    ]


def _cached(cache: Path, repo: str, revision: str) -> Path | None:
    root = cache / "--".join(["models", *repo.split("/")])
    try:
        commit = (
            revision if re.fullmatch("[0-9a-f]{40}", revision) else (root / "refs" / revision).read_text()
        )
    except (OSError, ValueError):
        return None
    folder = root / "snapshots" / commit.strip()
    vocabularies = ("tokenizer.json", *_OTHER_VOCABULARIES)
    return folder if any(any(folder.glob(pattern)) for pattern in vocabularies) else None


def _can_use(cached: Path, repo: str, revision: str, ranks: bool) -> bool:
    """Whether `cached` is whole and current, or is all there is because the hub does not answer."""
    import urllib.error
    import urllib.request
    from http.client import HTTPException

    from huggingface_hub import constants

    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "tokentint"})
        if not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and (token := _token(Path(constants.HF_TOKEN_PATH))):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(
            request, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _WAIT_SECONDS)
        ) as reply:
            info = json.load(reply)
        files = _wanted((each["rfilename"] for each in info["siblings"]), ranks)
        return info["sha"] == cached.name and all((cached / file).is_file() for file in files)
    except urllib.error.HTTPError as error:
        return error.code == 429 or error.code >= 500
    except OSError as error:
        import ssl

        # The library's client has other certificates, and may get through.
        return not isinstance(getattr(error, "reason", error), ssl.SSLError)
    except (HTTPException, ValueError, KeyError, TypeError):
        return False


def _token(path: Path) -> str:
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    return (token or (path.read_text() if path.is_file() else "")).strip()


def _download(repo: str, revision: str, ranks: bool, cached: Path | None) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        info = huggingface_hub.model_info(repo, revision=revision, timeout=60)
        files = _wanted((each.rfilename for each in info.siblings or ()), ranks)
        # The vocabulary comes last, so that a download that breaks off is never taken for a whole one.
        files.sort(key=lambda file: not any(fnmatch(file, pattern) for pattern in _SETTINGS))
        paths = [huggingface_hub.hf_hub_download(repo, file, revision=revision) for file in files]
    except errors.RevisionNotFoundError:
        fault = f"{repo} has no revision {revision!r} on the hub.\nCheck --tokenizer-revision."
    except errors.GatedRepoError:
        fault = f"{repo} is gated.\nAccept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fault = (
            f"{repo} is not a file or folder, and the hub has no such model that you may see.\n"
            "Check --tokenizer. For a private model, set HF_TOKEN or run `hf auth login`."
        )
    except Exception as error:  # The library's HTTP client, and so its errors, change between releases.
        fault = (
            f"{repo} is not a file or folder, and cannot be fetched from the hub: {_first_line(error)}\n"
            "Check the name, the connection and HF_TOKEN, or pass a local folder to --tokenizer."
        )
    else:
        if paths:
            return Path(paths[0]).parents[files[0].count("/")]
        fault = f"{repo} has no tokenizer files.\nPass the model that it was made from to --tokenizer."
    if cached is not None:
        return cached
    raise TokenizerError(fault)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
