"""A record's values to and from JSON, with a `RowError` that names the place of a bad one."""

import json
from typing import Any

import msgspec

from tokentint.core import limits
from tokentint.render.chat.input.conversation import RowError


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", str: "text", list: "a list", dict: "an object", bool: "true or false"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def load_json(value: Any, where: str) -> Any:
    """A value that may have been saved as JSON text, as tables and OpenAI's API do."""
    if not isinstance(value, str):
        return value
    try:
        level = [loaded := msgspec.json.decode(value)]
    except (msgspec.DecodeError, RecursionError) as error:
        raise RowError("bad JSON", f"{where} should hold JSON, but does not: {error}.") from None
    for _ in range(limits.NESTING):
        level = [v for v in level if isinstance(v, list | dict)]
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
        if not level:
            return loaded
    raise RowError("too deep", f"{where} is nested more than {limits.NESTING} deep.")


def dump_json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError("wrong type", f"{where} cannot be written as JSON: {error}.") from None
