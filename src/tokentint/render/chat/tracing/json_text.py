"""Reading and writing JSON just as Python's `json` does, but several times faster.

msgspec does the work. It spells some floats in another way, such as `1e16` for `1e+16`, and NaN as `null`.
So those are read as a subclass of `float`, which msgspec refuses to write, and which is left to `json`.

>>> json_writer()(parse_json('{"a":[1.50,1e16],"b":"é"}'))
'{"a": [1.5, 1e+16], "b": "é"}'
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import msgspec


class _OddFloat(float):
    """A float that Python does not write as plain digits."""


def _parse_float(text: str) -> float:
    number = float(text)
    return number if number == 0 or 1e-4 <= abs(number) < 1e15 else _OddFloat(number)


_decode = msgspec.json.Decoder(float_hook=_parse_float).decode


def parse_json(text: str) -> Any:
    try:
        return _decode(text)
    except ValueError:  # It has NaN, or half a surrogate pair.
        return json.loads(text, parse_float=_parse_float, parse_constant=_OddFloat)


@functools.lru_cache(maxsize=64)
def json_writer(
    ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> Callable[[Any], str]:
    """`json.dumps` with these settings, for strings and for what `parse_json` gave."""
    exact = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    ).encode
    is_usual_indent = indent is None or (type(indent) is int and indent > 0)
    if ensure_ascii or sort_keys or separators is not None or not is_usual_indent:
        return exact
    encode, lay_out, width = msgspec.json.encode, msgspec.json.format, indent or 0

    def write(value: Any) -> str:
        try:
            return lay_out(encode(value), indent=width).decode()
        except (TypeError, ValueError, OverflowError):
            return exact(value)

    return write
