"""Dotted paths, such as `extra_info.answer` or `instances.0.output`, wherever a column is named."""

import contextlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokentint.core.records import MISSING, Records
from tokentint.python_repr import parse_repr
from tokentint.sources.chunks.column_names import Unusable, candidates, value_problem

_INDEX = re.compile(r"-?[0-9]{1,9}")
_NOT_JSON = Unusable("bad JSON", "leads into text that starts as JSON does, and is not valid JSON.")
_UNPARSED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def _splits(path: str) -> list[tuple[str, str]]:
    """Each way to part a path into a name and the rest, since a name may have dots of its own.

    >>> _splits("a.b.c")
    [('a.b', 'c'), ('a', 'b.c')]
    """
    return [(path[:at], path[at + 1 :]) for at in reversed(range(1, len(path) - 1)) if path[at] == "."]


def _parsed(text: str) -> Any:
    """What a cell holds as JSON, or in Python's spelling, in which pandas saves lists and dicts."""
    text = text.strip()
    if not text.startswith(("{", "[")):
        return MISSING
    with contextlib.suppress(*_UNPARSED):
        return json.loads(text, strict=False)
    with contextlib.suppress(*_UNPARSED), warnings.catch_warnings(action="ignore"):
        return parse_repr(text)
    return _NOT_JSON


def _child(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        if name in value:
            return value[name]
        keys = list(value)
        matches = candidates(name, keys)
        return value[keys[matches[0]]] if len(matches) == 1 else MISSING
    if isinstance(value, list | tuple) and _INDEX.fullmatch(name) and -len(value) <= int(name) < len(value):
        return value[int(name)]
    return MISSING


def value_at(value: Any, path: str) -> Any:
    """What `path` leads to, or `MISSING`. A null on the way gives a null.

    >>> value_at({"tries": '[{"Answer": 41}, {"Answer": 42}]'}, "tries.-1.answer")
    42
    >>> value_at({"a.b": 1, "a": {"b": 2}}, "a.b"), value_at({"a": None}, "a.b")
    (1, None)
    """
    if isinstance(value, str):
        value = _parsed(value)
    if value is None or isinstance(value, Unusable):
        return value
    if (child := _child(value, path)) is not MISSING:
        return child
    for name, rest in _splits(path):
        if (child := _child(value, name)) is not MISSING and (inner := value_at(child, rest)) is not MISSING:
            return inner
    return MISSING


def has_column(record: Mapping[str, Any], name: str) -> bool:
    """Whether a reader would find something under this name or path, if only a null."""
    return value_at(record, name) is not MISSING


def with_paths(record: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A sample record with a column for each of `names` that is a path into it.

    >>> with_paths({"info": {"answer": 42}}, ["info.answer", "info.source"])
    {'info': {'answer': 42}, 'info.answer': 42}
    """
    return record | {
        name: value_at(record, name) for name in names if "." in name and has_column(record, name)
    }


def read_with_paths(parse: Callable[[Sequence[str]], Records], asked: Sequence[str]) -> Records:
    """`parse(asked)`, in which a row that has no column of a dotted name is searched by that path."""
    tops = [top for name in asked for top, _ in _splits(name)]
    if not tops:
        return parse(asked)
    records = parse(list(dict.fromkeys([*asked, *tops])))
    paths = [name for name in asked if records.columns[name].count(MISSING) > len(records.problems)]
    needed = list(dict.fromkeys([*asked, *(top for name in paths for top, _ in _splits(name))]))
    if any(_is_present(records, top) for top in tops if top not in needed):
        # The table has both `a.b` and `a`. Then `a` is not read, and may hold anything.
        records = parse(needed)

    columns, problems = {name: records.columns[name] for name in asked}, dict(records.problems)
    for path in paths:
        for top, rest in _splits(path):
            if not _is_present(records, top):
                continue
            values = columns[path] = list(columns[path])
            for row, outer in enumerate(records.columns[top]):
                if values[row] is MISSING and outer is not MISSING:
                    values[row] = value_at(outer, rest)
                    if problem := value_problem(path, values[row]):  # JSON text has not been checked yet.
                        problems[row] = problem
    return replace(records, columns=columns).with_problems(problems)


def _is_present(records: Records, column: str) -> bool:
    return records.columns[column].count(MISSING) < records.count
