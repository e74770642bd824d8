"""The one request that checks a cached tokenizer. `hub_cache` says why it does without the client."""

import json
import os
import ssl
import urllib.error
from http.client import HTTPException
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from huggingface_hub import constants

from tokentint.tokenize.loading import hub_cache
from tokentint.web_requests import open_url

_WAIT_SECONDS = 10
"""How long to wait for the hub when the cache can answer instead."""

CacheState = Literal["current", "outdated", "busy", "unreachable", "unknown"]
"""How the cache compares with the hub. A cache that lacks a file is `outdated`, and a hub that answers 429 is
`busy`. Where it is `unknown`, the library's client may find out more."""


def compare_with_hub(snapshot: Path, repo: str, revision: str, ranks: bool) -> CacheState:
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
    try:
        with open_url(url, {}, _login(), min(constants.HF_HUB_ETAG_TIMEOUT, _WAIT_SECONDS)) as reply:
            info = json.load(reply)
        files = hub_cache.wanted([each["rfilename"] for each in info["siblings"]], ranks)
        whole = all((snapshot / file).is_file() for file in files)
        return "current" if whole and info["sha"] == snapshot.name else "outdated"
    except urllib.error.HTTPError as error:
        return "busy" if error.code == 429 else "unreachable" if error.code >= 500 else "unknown"
    except OSError as error:
        # The library's client has other certificates, and may get through.
        return "unknown" if isinstance(getattr(error, "reason", error), ssl.SSLError) else "unreachable"
    except (HTTPException, ValueError, KeyError, TypeError):
        return "unknown"


def _login() -> str | None:
    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return None
    path = Path(constants.HF_TOKEN_PATH)
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    token = (token or (path.read_text() if path.is_file() else "")).strip()
    return f"Bearer {token}" if token else None
