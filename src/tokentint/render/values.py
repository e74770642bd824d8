"""A column's values as a field needs them: text, cleaned and capped, with every bad row named."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from tokentint.render.recipe import Field, Label
from tokentint.rows import MISSING, Problem, Records

_KINDS = {bool: "true or false", list: "a list", dict: "an object", bytes: "binary data"}
_LARGEST_CLASS = 100_000
_NO_CLASS = ("", "-1", "-1.0")


@dataclass
class Findings:
    """What is wrong with some records, or worth a warning. A row keeps its first problem."""

    records: Records
    recipe: str
    problems: dict[int, Problem]
    notes: dict[str, list[int]] = field(default_factory=dict)

    def note(self, phrase: str, rows: list[int]) -> None:
        if rows:
            self.notes.setdefault(phrase, []).extend(rows)

    def absent(self, row: int, name: str, column: str, value: Any, needed: str = "text") -> None:
        if row in self.problems:
            return
        needs = f"and the {self.recipe} recipe needs {needed} there."
        if value is MISSING:
            present = ", ".join(json.dumps(own, ensure_ascii=False) for own in self.records.names(row)[:40])
            self.problems[row] = Problem(
                "missing field",
                f'"{column}" is missing, {needs} The record has {present or "no fields"}; '
                f"to read another column, pass --field {name}=COLUMN.",
            )
        elif _is_null(value):
            self.problems[row] = Problem("null field", f'"{column}" is null, {needs}')
        else:
            kind = _KINDS.get(type(value), f"a {type(value).__name__}")
            self.problems[row] = Problem("wrong type", f'"{column}" is {kind}, {needs}')


def _is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def field_text(name: str, spec: Field, found: Findings, *, optional: bool) -> list[str]:
    """The cleaned text of each row; empty for a row with a problem."""
    column = spec.column or name
    values = found.records.columns[column]
    if column not in found.records.only_text:
        values = [
            value if isinstance(value, str) else _as_text(value, row, name, column, optional, found)
            for row, value in enumerate(values)
        ]
    for old, new in spec.replace.items():
        values = [value.replace(old, new) for value in values]
    return [value.strip() for value in values] if spec.strip else values


def _as_text(value: Any, row: int, name: str, column: str, optional: bool, found: Findings) -> str:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        found.note(f'"{column}" is a number, which was written as text', [row])
        return repr(value)
    if not (optional and (value is MISSING or _is_null(value))):
        found.absent(row, name, column, value)
    return ""


def capped(name: str, spec: Field, values: list[str], found: Findings) -> list[str]:
    cap = spec.max_chars
    if cap is None:
        return values
    over = [row for row, value in enumerate(values) if len(value) > cap]
    found.note(f'"{spec.column or name}" was cut to its cap of {cap:,} characters', over)
    head = spec.head_of(cap)
    values = list(values)
    for row in over:
        values[row] = values[row][:head] + values[row][len(values[row]) - (cap - head) :]
    return values


def class_names(spec: Label, found: Findings) -> list[str | None]:
    """Each row's class: a declared name, else as written. None where it has none."""
    names: list[str | None] = []
    for row, value in enumerate(found.records.columns[spec.column]):
        name = None
        if type(value) is float and value.is_integer():
            value = int(value)
        if isinstance(value, bool):
            value = next((own for own in spec.names if own.lower() == str(value).lower()), int(value))
        written = str(value).strip() if isinstance(value, str | int) else None
        if written is not None and (written not in _NO_CLASS or written.removesuffix(".0") in spec.names):
            name = _class_name(written, spec, row, found)
        elif spec.optional and (written is not None or value is MISSING or _is_null(value)):
            found.note(f'"{spec.column}" gives no class, so the label is -1', [row])
        elif written is not None:
            message = (
                f'"{spec.column}" is {written!r}, which stands for no class. Under [label] in the '
                f"{found.recipe} recipe, set `optional = true` or list it in `names`."
            )
            found.problems.setdefault(row, Problem("no class", message))
        else:
            found.absent(row, "label", spec.column, value, "a class")
        names.append(name)
    return names


def class_number(name: str) -> int | None:
    """The index that a class's name spells, if it is digits. pandas writes 1 as 1.0 in a column with gaps."""
    digits = name.removesuffix(".0")
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 19 else None


def _class_name(written: str, spec: Label, row: int, found: Findings) -> str | None:
    for name in (written, written.removesuffix(".0")):
        if name in spec.names:
            return name
    number = class_number(written)
    if not spec.names:
        if number is None or number < _LARGEST_CLASS:
            return written if number is None else str(number)
        known = f"below {_LARGEST_CLASS:,}"
    elif any(class_number(name) is not None for name in spec.names):
        known = ", ".join(spec.names)  # A number that is no name is not taken for a place among them.
    elif number is not None and number < len(spec.names):
        return spec.names[number]
    else:
        known = f"{', '.join(spec.names)}, or their numbers from 0"
    message = (
        f'"{spec.column}" is {written[:80]!r}, and the classes of the {found.recipe} recipe are {known}.'
    )
    found.problems.setdefault(row, Problem("unknown class", message))
    return None
