"""A column's values as a field needs them: text, cleaned and capped, with every bad row named."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from tokentint.render.recipe import Field, Label
from tokentint.rows import MISSING, Problem, Records

_KINDS = {bool: "true or false", list: "a list", dict: "an object", bytes: "binary data"}
_LARGEST_CLASS = 100_000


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
    if set(map(type, values)) != {str}:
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
            value = str(value).lower() if str(value).lower() in spec.names else int(value)
        if isinstance(value, str | int) and str(value).strip() not in ("", "-1"):
            name = _class_name(str(value).strip(), spec, row, found)
        elif spec.optional and (isinstance(value, str | int) or value is MISSING or _is_null(value)):
            found.note(f'"{spec.column}" gives no class, so the label is -1', [row])
        else:
            found.absent(
                row, "label", spec.column, None if isinstance(value, str | int) else value, "a class"
            )
        names.append(name)
    return names


def class_number(name: str) -> int | None:
    """The index that a class's name spells, if it is digits. pandas writes 1 as 1.0 in a column with gaps."""
    digits = name.removesuffix(".0")
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 19 else None


def _class_name(written: str, spec: Label, row: int, found: Findings) -> str | None:
    if written in spec.names:
        return written
    number = class_number(written)
    if number is None and not spec.names:
        return written
    if number is not None and number < (len(spec.names) or _LARGEST_CLASS):
        return spec.names[number] if spec.names else str(number)
    known = f"{', '.join(spec.names)}, or their numbers from 0" if spec.names else f"below {_LARGEST_CLASS:,}"
    message = (
        f'"{spec.column}" is {written[:80]!r}, and the classes of the {found.recipe} recipe are {known}.'
    )
    found.problems.setdefault(row, Problem("unknown class", message))
    return None
