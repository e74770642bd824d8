"""The `transform` setting: the user's function, run on each record.

What it gives is hashed, and never the function. So a store is reused only for the very same records, whatever
globals, files or other code the function depends on.
"""

import contextlib
import importlib
import itertools
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tokentint.config.user_paths import start_of_paths, to_open
from tokentint.core.records import Problem
from tokentint.errors import DataError, SettingError
from tokentint.sources.chunks.bare_lists import is_message_list, is_only_a_message
from tokentint.sources.chunks.chunk import SourcePart
from tokentint.sources.explaining import counted, listed, quoted
from tokentint.sources.reshaping.remade import PackedRow, Row, records_of, remade_part
from tokentint.wording import option

Transform = Callable[[dict[str, Any]], Any]

_LEFT_OUT = Problem("left out by the transform", "the transform gave no record for it.", is_fault=False)


def _cannot_load(named: str, cause: str) -> SettingError:
    return SettingError(f"{option('transform', named)}: {cause}", code="bad_transform", name=named)


def _described(error: BaseException) -> str:
    """An exception in one line."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")[:300]
    return " ".join(text.encode("utf-8", "backslashreplace").decode().split())


def load_transform(named: str) -> Transform:
    """The function that `FILE.py:NAME` or `module:NAME` names. Its code may import what lies beside it."""
    home, _, name = named.rpartition(":")
    if not home or not name.isidentifier():
        raise _cannot_load(named, "it names no function.\nWrite it as FILE.py:NAME or module:NAME.")
    path = os.path.abspath(to_open(home)) if home.endswith(".py") else None
    if path and not os.path.isfile(path):
        raise _cannot_load(named, f"there is no file {home}.")
    folder = os.path.dirname(path) if path else start_of_paths()
    sys.path.insert(0, folder)
    try:
        # `run_path` leaves no compiled copy, which could hide an edit that is made within the same second.
        defined = runpy.run_path(path) if path else vars(importlib.import_module(home))
    except (Exception, SystemExit) as error:
        raise _cannot_load(named, f"loading {home} raised {_described(error)}") from error
    finally:
        sys.path.remove(folder)
    if not callable(defined.get(name)):
        functions = listed(key for key, value in defined.items() if callable(value) and key[0] != "_")
        raise _cannot_load(named, f"{home} has no function {quoted(name)}.\nIt has {functions or 'none'}.")
    function: Transform = defined[name]
    return function


class Transformer:
    """Runs a transform over the parts of one source, in order."""

    def __init__(self, function: Transform, limit: int | None, stops_at_error: bool) -> None:
        self._function, self._limit, self._stops_at_error = function, limit, stops_at_error
        self._read = self._left_out = 0
        self._class_columns: set[str] = set()

    def transformed(self, part: SourcePart, size: int, stack: contextlib.ExitStack) -> SourcePart:
        room = None if self._limit is None else self._limit - self._read
        self._class_columns = set(part.class_names)
        records = (self._rows_from(part.name, row) for (row,) in itertools.islice(records_of(part), room))
        made = remade_part(part, records, size, stack)
        return replace(
            made, class_names={k: v for k, v in part.class_names.items() if k in self._class_columns}
        )

    def check_anything_is_left(self) -> None:
        if 0 < self._read == self._left_out:
            raise DataError(
                f"There is nothing to train on: the transform gave no record for any of "
                f"{counted(self._read, 'record')}.\nCheck that it ends by returning the record.",
                code="nothing_to_train_on",
                records=self._read,
            )

    def _rows_from(self, source: str, row: Row) -> list[PackedRow]:
        self._read += 1
        if isinstance(row.value, Problem):
            return [PackedRow.of(row)]
        classes, rows = {name: row.value.get(name) for name in self._class_columns}, []
        try:
            for given in _each_record(self._function(row.value)):
                # Packed at once, since a generator may change the same dict and give it again.
                rows.append(PackedRow.of(Row(row.position, given)))
                if classes and isinstance(given, dict):
                    # The source's names for its classes hold only for numbers that stay as they were.
                    self._class_columns -= {name for name in classes if given.get(name) != classes[name]}
        except Exception as error:
            return [PackedRow.of(Row(row.position, self._failure(source, row, error)))]
        if not rows:
            self._left_out += 1
        return rows or [PackedRow.of(Row(row.position, _LEFT_OUT))]

    def _failure(self, source: str, row: Row, error: Exception) -> Problem:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        line = f", at line {frames[0].lineno} of its code" if frames else ""
        problem = Problem("transform failed", f"the transform raised {_described(error)}{line}.")
        if self._stops_at_error:
            advice = (
                f"Fix the row or the transform, or pass {option('on_error', 'skip')} to leave out such rows."
            )
            message = f"{source}, {row.where()}: {problem.message}\n{advice}"
            fields = {"source": source, "position": row.where(), "reason": problem.reason}
            raise DataError(message, code="bad_row", **fields) from error
        return problem


def _each_record(given: Any) -> Iterator[dict[str, Any] | Problem]:
    """The records in what a transform gave. A list of messages is one chat, as it is in a file."""
    is_chat = is_message_list(given) and is_only_a_message(given[0])
    is_several = isinstance(given, list | tuple | Iterator) and not is_chat
    for each in given if is_several else [given]:
        if isinstance(each, Mapping):
            yield dict(each)
        elif is_message_list(each):
            yield {"messages": each}
        elif each is not None:
            message = f"the transform gave a {type(each).__name__}, and must give a dict, several or None."
            yield Problem("transform failed", message)
