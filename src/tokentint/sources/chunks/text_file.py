"""A text file as a stream of UTF-8, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import importlib
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, cast

from tokentint.sources.chunks.raw_file import RawFile, open_raw
from tokentint.sources.explaining import source_error, unreadable
from tokentint.wording import option

HEAD_BYTES = 2**18
"""The start of a file, from which its format is judged."""

_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_MARKED_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
"""Those that a byte-order mark tells. UTF-32 is tried first, since its mark starts as that of UTF-16 does."""


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    """Leave an invalid byte for the row's reader to find, so that only that row is lost."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + max(*error.object[error.start : error.end], 0x80)), error.end


def _read_as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "surrogateescape"), error.end


codecs.register_error("tokentint-mark", _mark_undecodable)
codecs.register_error("tokentint-cp1252", _read_as_windows)


def from_windows(data: bytes) -> bytes:
    """Windows-1252 as UTF-8. What is UTF-8 already stays, as files get joined from both."""
    return data.decode("utf-8", "tokentint-cp1252").encode("utf-8", "surrogateescape")


def looks_like_windows(data: bytes, name: str) -> bool | None:
    """Whether `data` is Windows-1252 rather than UTF-8, or None if it is ASCII and could be either.

    >>> [looks_like_windows(data, "") for data in (b"cafe", b"caf\\xc3\\xa9", b"caf\\xe9", b"bad \\xff")]
    [None, False, True, False]
    """
    if data.isascii():
        return None
    first = re.search(rb"[\x80-\xff]", data)
    assert first
    start = max(first.start() - 1, 0)
    sample = data[start : start + 4 * HEAD_BYTES]
    is_whole = len(sample) < 4 * HEAD_BYTES
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, is_whole)
    invalid = len(text) - len(text.encode("utf-8", "ignore").decode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if valid >= invalid:
        return False
    # Western text has accents among ASCII letters. Long runs of high bytes are another script.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample)))
    if in_runs >= 8 and in_runs * 2 > invalid:
        fault = "is not UTF-8, and its encoding cannot be told.\nSave it as UTF-8, or pass "
        fault += f"{option('encoding')} with one such as gb18030, big5, shift_jis, euc_kr or cp1251."
        raise source_error("source_encoding", name, fault)
    # Bytes that Windows-1252 lacks or that text hardly uses, and stumps of UTF-8, mean damage.
    damage = re.findall("[\udc81\udc8d\udc8f\udc90\udc9d\udcfe\udcff]|\udcc3(?![A-Z])|\udce2\udc80", text)
    return valid * 4 < invalid and len(damage) * 4 < invalid


class _Recoder(io.RawIOBase):
    """A stream in another encoding, or whose lines end in CR alone, as a stream of UTF-8 with line feeds."""

    def __init__(self, stream: IO[bytes], encoding: str, lone_returns: bool) -> None:
        newline = None if lone_returns else ""
        self._text = io.TextIOWrapper(stream, encoding, "tokentint-mark", newline)
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._ready:
            text = self._text.read(2**18)
            try:
                self._ready = memoryview(text.encode("utf-8", "surrogateescape"))
            except UnicodeEncodeError:
                self._ready = memoryview(text.encode("utf-8", "surrogatepass"))
        size = min(len(buffer), len(self._ready))
        buffer[:size] = self._ready[:size]
        self._ready = self._ready[size:]
        return size


def _decompressed(file: IO[bytes], compression: str) -> Any:
    if module := {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}.get(compression):
        return importlib.import_module(module).open(file)
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


@dataclass(frozen=True)
class TextFile:
    """How to get UTF-8 out of a file. Offsets count from the start of that UTF-8."""

    path: RawFile
    name: str
    compression: str | None = None
    mark: int = 0
    """The length of the byte-order mark."""
    encoding: str | None = None
    """None if nothing says: then it is UTF-8, or Windows-1252 where `looks_like_windows` finds so."""
    lone_returns: bool = False
    """Lines end in CR alone."""
    warnings: tuple[str, ...] = ()

    @property
    def recoded(self) -> bool:
        return self.lone_returns or self.encoding not in (None, "utf-8")

    @property
    def plain(self) -> bool:
        """The stream's bytes are the file's, so that a worker can seek to them."""
        return not (self.compression or self.recoded)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        damage: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, UnicodeError)
        if self.compression == "xz":
            import lzma

            damage += (lzma.LZMAError,)
        try:
            with contextlib.ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(open_raw(self.path))
                if self.compression:
                    stream = stack.enter_context(_decompressed(stream, self.compression))
                stream.read(self.mark)
                if self.recoded:
                    recoder = _Recoder(stream, self.encoding or "utf-8", self.lone_returns)
                    stream = cast(IO[bytes], io.BufferedReader(recoder, 2**18))
                yield stream
        except damage as error:
            if isinstance(error, UnicodeError):
                fault = f"is not {self.encoding}: {error}.\nCheck {option('encoding')}."
                raise source_error("source_encoding", self.name, fault) from None
            if not self.compression or getattr(error, "errno", None):
                raise unreadable(self.name, error) from None
            fault = f"is a damaged or cut-off {self.compression} file ({error})."
            raise source_error("source_damaged", self.name, f"{fault}\nCopy or download it again.") from None

    def head(self, size: int = HEAD_BYTES) -> bytes:
        with self.open() as stream:
            return stream.read(size)


def open_text(path: RawFile, name: str, encoding: str | None) -> TextFile:
    """Find out from a file's first bytes how it is stored. A byte-order mark outranks `encoding`."""
    magic = TextFile(path, name).head(16)
    compression = next((kind for kind, sign in _COMPRESSIONS.items() if sign.match(magic)), None)
    file = TextFile(path, name, compression)
    head = file.head(4096)
    if marked := next((each for each in _MARKED_ENCODINGS if head.startswith("\ufeff".encode(each))), None):
        file = replace(file, mark=len("\ufeff".encode(marked)), encoding=marked)
    elif encoding:
        file = replace(file, encoding=codecs.lookup(encoding).name.removesuffix("-sig"))
    elif wide := _unmarked_utf16(head):
        guess = f"{name} has no byte-order mark, and was read as {wide}."
        file = replace(file, encoding=wide, warnings=(f"{guess} Pass {option('encoding')} if it is not.",))
    head = file.head()
    line_end = re.search(rb"\r*\n|\r", head)
    returns, feeds = head.count(b"\r"), head.count(b"\n")
    # A spreadsheet that ends rows with CR still breaks lines inside a cell with LF.
    lone = line_end and line_end[0] == b"\r" and returns * 10 > feeds and returns > 2 * head.count(b"\r\n")
    return replace(file, lone_returns=bool(lone))


def _unmarked_utf16(head: bytes) -> str | None:
    """ASCII letters in UTF-16 have a zero in every other byte."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) * 16 < len(head) or max(even, odd) <= max(8 * min(even, odd), 1):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
