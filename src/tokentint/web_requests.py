"""What requests for tokenizers and for data share: safe redirects, and the waits that servers ask for.

Import it only where a request is made, since urllib and ssl would slow every start.
"""

import re
import time
import urllib.request
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit


def open_url(url: str, headers: dict[str, str], login: str | None, timeout: float) -> Any:
    """The response to a GET. `login` is the value of its Authorization header."""
    request = urllib.request.Request(url, headers={"User-Agent": "tokentint"} | headers)
    if login:
        request.add_unredirected_header("Authorization", login)
    return urllib.request.build_opener(_Redirects).open(request, timeout=timeout)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Credentials follow a redirect within one server, or its step from http to https, and no other."""

    def redirect_request(self, request: urllib.request.Request, *answer: Any) -> Any:
        following = super().redirect_request(request, *answer)
        if following and (login := request.get_header("Authorization")):
            old, new = (urlsplit(each.full_url.lower()) for each in (request, following))
            if old.netloc == new.netloc and new.scheme in (old.scheme, "https"):
                following.add_unredirected_header("Authorization", login)
        return following


def timestamp(date: str | None) -> float | None:
    """The time that a header gives as a date, or None if it gives none."""
    try:
        return parsedate_to_datetime(date or "").timestamp()
    except (ValueError, OverflowError):
        return None


def asked_wait(status: int | None, headers: Any) -> float | None:
    """The seconds that `Retry-After` or the hub's `RateLimit` asks for, if any, but one at least.

    >>> asked_wait(503, {"Retry-After": "20"}), asked_wait(429, {"RateLimit": '"api";r=0;t=55'})
    (20.0, 55)
    >>> asked_wait(429, {"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}), asked_wait(429, {})
    (1, None)
    """
    after = (headers.get("Retry-After") or "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return max(float(after), 1)
    if until := timestamp(after):
        return max(until - (timestamp(headers.get("Date")) or time.time()), 1)
    reset = re.search(r"\bt=([0-9]+)", headers.get("RateLimit") or "")
    return max(int(reset[1]), 1) if reset and status == 429 else None
