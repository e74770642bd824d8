"""Downloads that are made once, retried, and never seen half done, however many processes ask."""

import base64
import http.client
import os
import re
import string
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from tokentint.cache import cache_folder
from tokentint.errors import DataError
from tokentint.records.chunk import digest_of
from tokentint.records.options import Progress, ReadOptions

RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0)
"""The wait before each further try."""

TIMEOUT_SECONDS = 60.0

_BLOCK = 2**20

T = TypeVar("T")


def shown(url: str) -> str:
    """A URL without the parts that may hold a secret.

    >>> shown("https://me:secret@example.com/a.csv?token=secret")
    'https://example.com/a.csv'
    """
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)


def download_folder(options: ReadOptions) -> Path:
    folder = options.download_dir
    return (cache_folder("downloads") if folder is None else Path(os.path.expanduser(folder))).absolute()


def target_for(url: str, options: ReadOptions) -> Path:
    """A place of its own for `url`, under its own file name."""
    last = urllib.parse.unquote(shown(url).rstrip("/").rpartition("/")[2])
    return (
        download_folder(options)
        / digest_of(url)[:16]
        / (re.sub(r"[^\w.-]", "_", last)[-60:].strip(".") or "data")
    )


def fetch_once(target: Path, origin: object, write: Callable[[IO[bytes]], None]) -> Path:
    """Have `write` fill `target`, unless it is there already, whole, and from the same `origin`.

    A hidden receipt beside the file says so. It is written last, so a file without one is fetched again.
    """
    receipt, partial, lock = (target.with_name(f".{target.name}.{kind}") for kind in ("done", "part", "lock"))

    def expected() -> str:
        return f"{digest_of(origin)} {target.stat().st_size}\n"

    def is_there() -> bool:
        try:
            return receipt.read_text(errors="replace") == expected()
        except OSError:
            return False

    if is_there():
        return target
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if is_there():
                return target
            try:
                with open(partial, "wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                receipt.unlink(missing_ok=True)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            receipt.write_text(expected())
    except OSError as error:
        raise DataError(
            f"{target} cannot be written: {error.strerror}.\nPass --download-dir with a folder that has room."
        ) from None
    return target


class Interrupted(Exception):
    """A transfer failed in a way that may pass."""


def with_retries(attempt: Callable[[], T], label: str) -> T:
    for wait in (*RETRY_SECONDS, None):
        try:
            return attempt()
        except Interrupted as error:
            if wait is None:
                raise DataError(
                    f"{label} could not be downloaded in {len(RETRY_SECONDS) + 1} tries: {error}.\n"
                    "Check the address and the connection, and run again: finished files are kept."
                ) from None
            time.sleep(wait)
    raise AssertionError("unreachable")


def download(url: str, target: Path, progress: Progress | None) -> Path:
    """Fetch an http or https `url`, unless that was done before."""

    def write(file: IO[bytes]) -> None:
        with_retries(_Transfer(url, file, progress).attempt, shown(url))

    return fetch_once(target, url, write)


class _Transfer:
    """One download over all its tries. A later try goes on from where the last broke off if it safely can."""

    def __init__(self, url: str, file: IO[bytes], progress: Progress | None) -> None:
        self.url, self.file, self.progress = url, file, progress
        self.label = shown(url).rpartition("/")[2]
        self.etag: str | None = None
        self.unconfirmed: int | None = None

    def attempt(self) -> None:
        with self._request() as response:
            resumed = response.headers.get("Content-Range", "").startswith(f"bytes {self.file.tell()}-")
            if response.status == 206 and not resumed:
                self.etag = None
                raise Interrupted("the server sent another part of the file than was asked for")
            if response.status != 206:
                self.file.seek(0)
                self.file.truncate()
                self.etag = response.headers.get("ETag")
            total = None if response.length is None else self.file.tell() + response.length
            while True:
                if self.progress:
                    self.progress(self.label, self.file.tell(), total)
                try:
                    data = response.read(_BLOCK)
                except (OSError, http.client.HTTPException) as error:
                    raise Interrupted(f"the connection broke ({type(error).__name__})") from None
                if not data:
                    break
                self.file.write(data)
            size = self.file.tell()
            if total is not None and size != total:
                raise Interrupted(f"the connection closed after {size:,} of {total:,} bytes")
            if total is None and not response.chunked and size != self.unconfirmed:
                # Only a second response of the same size tells this one's end from a broken connection.
                self.unconfirmed, self.etag = size, None
                raise Interrupted("the server gives no length, and no two downloads were of one size")

    def _request(self) -> http.client.HTTPResponse:
        try:
            request = _request_for(self.url)
            if self.etag and not self.etag.startswith("W/") and self.file.tell():
                request.add_header("Range", f"bytes={self.file.tell()}-")
                request.add_header("If-Range", self.etag)
            response: http.client.HTTPResponse = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            error.close()
            self.etag = None if error.code == 416 else self.etag
            if error.code in (408, 416, 429) or error.code >= 500:
                raise Interrupted(f"the server answered {error.code}") from None
            advice = "Check that you have access." if error.code in (401, 403) else "Check the address."
            raise DataError(f"{shown(self.url)}: the server answered {error.code}.\n{advice}") from None
        except (ValueError, http.client.InvalidURL):
            raise DataError(f"{shown(self.url)} is not a valid address.") from None
        except (OSError, http.client.HTTPException) as error:
            raise Interrupted(str(getattr(error, "reason", error))) from None
        return response


def _request_for(url: str) -> urllib.request.Request:
    """A request whose credentials, from the URL or for the hub, do not follow a redirect to another host."""
    parts = urllib.parse.urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(
        urllib.parse.quote(bare, safe=string.punctuation), headers={"User-Agent": "tokentint"}
    )
    if parts.username:
        login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    elif url.startswith(hub_endpoint() + "/"):
        from huggingface_hub import constants, get_token

        if constants.HF_HUB_OFFLINE:
            raise DataError(f"{shown(url)} has not been downloaded, and HF_HUB_OFFLINE is set.\nUnset it.")
        if token := get_token():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
