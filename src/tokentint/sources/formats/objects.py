"""Dicts from Python, packed as MessagePack so that they can be hashed and sent to workers."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tokentint.core import limits
from tokentint.core.records import Problem, Records
from tokentint.sources.chunks.chunk import Chunk, SourcePart
from tokentint.sources.chunks.column_names import (
    RECORD_TOO_DEEP,
    TOO_DEEP,
    Places,
    Unusable,
    records_from_objects,
)
from tokentint.sources.chunks.spool import packed_blocks, spool

_BIG_INTEGER, _BAD_TEXT, _FOREIGN, _DEEP_VALUE, _UNUSABLE = range(5)
_UNPACKABLE = (ValueError, TypeError, OverflowError, RecursionError, msgspec.EncodeError)


def _plain(value: Any) -> Any:
    """Stand in for a type that MessagePack lacks."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Unusable):
        return msgspec.msgpack.Ext(_UNUSABLE, msgspec.msgpack.encode((value.reason, value.predicate)))
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ == "NAType":
        return None
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    return msgspec.msgpack.Ext(_FOREIGN, type(value).__name__.encode())


_pack = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def _mended(value: Any, above: tuple[int, ...] = ()) -> Any:
    """`value` with markers in place of all that cannot be packed, so that the other fields survive."""
    if isinstance(value, Mapping | list | tuple):
        if len(above) > limits.NESTING or id(value) in above:
            return msgspec.msgpack.Ext(_DEEP_VALUE, b"")
        above += (id(value),)
        if isinstance(value, Mapping):
            fields = {_valid(str(key)): _mended(item, above) for key, item in value.items()}
            # A broken key spoils the field that it is inside of. A field's own name is only escaped.
            broken = [key for key in map(str, value) if key not in fields]
            return _mended(broken[0]) if broken and len(above) > 1 else fields
        return [_mended(item, above) for item in value]
    with contextlib.suppress(*_UNPACKABLE):
        _pack(value)
        return value
    if isinstance(value, str):
        return msgspec.msgpack.Ext(_BAD_TEXT, value.encode("utf-8", "surrogatepass"))
    if isinstance(value, int):
        return msgspec.msgpack.Ext(_BIG_INTEGER, hex(value).encode())
    return msgspec.msgpack.Ext(_FOREIGN, type(value).__name__.encode())


def _valid(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def pack_object(row: Any) -> bytes:
    try:
        return _pack(row)
    except _UNPACKABLE:
        return _pack(_mended(row))


def unpack_objects(packed: Iterable[bytes]) -> tuple[list[Any], set[int]]:
    """The objects, and the numbers of those in which something could not be packed as it was."""
    objects: list[Any] = []
    suspects: list[int] = []

    def unmark(code: int, data: memoryview) -> Any:
        suspects.append(len(objects))
        if code == _BIG_INTEGER:
            return int(bytes(data), 16)
        if code == _BAD_TEXT:
            return str(data, "utf-8", "surrogatepass")
        if code == _UNUSABLE:
            return Unusable(*msgspec.msgpack.decode(data))
        if code == _DEEP_VALUE:
            return TOO_DEEP
        return Unusable("unusable value", f"holds a {str(data, 'utf-8', 'replace')} object, not text.")

    decode = msgspec.msgpack.Decoder(ext_hook=unmark).decode
    for data in packed:
        try:
            objects.append(decode(data))
        except RecursionError:
            objects.append(RECORD_TOO_DEEP)
        except (msgspec.DecodeError, TypeError):
            objects.append(Problem("unusable value", "the record has a key that is not text."))
    return objects, set(suspects)


@dataclass(frozen=True, repr=False)
class ObjectsChunk(Chunk):
    first: int
    unit: str

    def parse(self, columns: Sequence[str]) -> Records:
        objects, suspects = unpack_objects(msgspec.msgpack.decode(self.load()))
        places = Places.consecutive(self.name, self.unit, self.first, len(objects))
        return records_from_objects(objects, columns, places, suspects)


def open_objects(
    name: str,
    rows: Iterable[Any],
    size: int,
    stack: contextlib.ExitStack,
    first: int = 0,
    unit: str = "index",
) -> SourcePart:
    """Read `rows` once. Messages call each a `unit`, and number them from `first`."""

    def chunk(data: bytes, before: int) -> ObjectsChunk:
        return ObjectsChunk(name, len(data), data, first + before, unit)

    return spool(name, packed_blocks(name, map(pack_object, rows), size), chunk, stack)
