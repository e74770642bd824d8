"""The one request that checks a cached tokenizer. `hub_cache` says why it does without the client."""

import email.utils
import json
import os
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urlsplit

from huggingface_hub import constants

from tokentint.tokenize.loading import hub_cache

_WAIT_SECONDS = 10
"""How long to wait for the hub when the cache can answer instead."""

CacheState = Literal["current", "outdated", "busy", "unreachable", "unknown"]
"""How the cache compares with the hub. A cache that lacks a file is `outdated`, and a hub that answers 429 is
`busy`. Where it is `unknown`, the library's client may find out more."""


def compare_with_hub(snapshot: Path, repo: str, revision: str, ranks: bool) -> CacheState:
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "tokentint"})
        if token := _token():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        opener = urllib.request.build_opener(_KeepTokenOnSameHost)
        with opener.open(request, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _WAIT_SECONDS)) as reply:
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


class _KeepTokenOnSameHost(urllib.request.HTTPRedirectHandler):
    """The hub redirects a model's old name to its new one. No other scheme, host or port gets the token."""

    def redirect_request(self, request: urllib.request.Request, *reply: Any) -> urllib.request.Request | None:
        redirected = super().redirect_request(request, *reply)
        token = request.get_header("Authorization")
        if redirected and token and urlsplit(redirected.full_url)[:2] == urlsplit(request.full_url)[:2]:
            redirected.add_unredirected_header("Authorization", token)
        return redirected


def _token() -> str:
    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return ""
    path = Path(constants.HF_TOKEN_PATH)
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    return (token or (path.read_text() if path.is_file() else "")).strip()


def seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    """What the headers of a 429 ask for, if anything, but a second at least.

    >>> seconds_to_wait({"Retry-After": "20"}), seconds_to_wait({"RateLimit": '"api";r=0;t=55'})
    (20, 55)
    >>> seconds_to_wait({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}), seconds_to_wait({})
    (1, None)
    """
    stated = headers.get("Retry-After", "").strip()
    if stated.isdecimal():
        return max(int(stated), 1)
    if date := email.utils.parsedate_tz(stated):
        return max(email.utils.mktime_tz(date) - time.time(), 1)
    reset = re.search(r";\s*r=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return max(int(reset[1]), 1) if reset else None
