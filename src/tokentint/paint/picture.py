"""A sequence as a person can read it: runs of tokens that are alike, in whole characters."""

import codecs
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tokentint.core.arrays import Bools, Ints
from tokentint.core.escapes import printable

TokenBytes = Callable[[int], bytes]

_JOINER = "\u200d"
_NOT_SHOWN = "not shown"
_MOST_JOINED = 24
"""Tokens in one unit. Real characters need fewer, and a pile of accents must still wrap."""


@dataclass(frozen=True)
class Unit:
    """One token, or the several that share a character. Its text is safe to print."""

    text: str
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Note:
    """The view's own words among the tokens, such as where it leaves some out."""

    text: str


@dataclass(frozen=True)
class Run:
    role: int
    trained: bool
    cut: bool
    """Fitting removes these tokens."""
    count: int
    parts: tuple[Unit | Note, ...]


@dataclass(frozen=True)
class Panel:
    """One view of an example."""

    title: str
    rows: tuple[Run | Note, ...]


@dataclass(frozen=True)
class Picture:
    """One example. Every string in it but a `Unit`'s may hold anything, and is escaped when drawn."""

    title: str
    panels: tuple[Panel, ...]
    facts: tuple[tuple[str, str], ...] = ()
    """Names and values, such as the label, or why the example is dropped."""


@dataclass(frozen=True)
class Folding:
    """How much of a long sequence is drawn. Both ends of whatever is folded stay in view."""

    run_tokens: int = 1000
    cut_tokens: int = 40
    runs: int = 120


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "token"), counted(1200, "token")
    ('1 token', '1,200 tokens')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(text: str, most: int | None = None) -> str:
    r"""Text that can neither act on a terminal nor start a line of its own.

    >>> print(one_line("a\nb\x1b[0m"), one_line("abcdef", 4))
    a\nb\x1b[0m abc…
    """
    if most is not None and len(text) > most:
        text = text[: most - 1] + "…"
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def make_rows(
    ids: Ints,
    colors: Ints,
    trained: Bools,
    token_bytes: TokenBytes,
    folding: Folding | None,
    *,
    kept: Bools | None = None,
    chunks: Sequence[int] | Ints = (),
) -> tuple[Run | Note, ...]:
    """`kept` marks the tokens that fitting keeps, and `chunks` are the places where one starts."""
    if not len(ids):
        return ()
    kept = np.ones(len(ids), bool) if kept is None else kept
    chunks = np.asarray(chunks, np.int64)
    changes = (colors[1:] != colors[:-1]) | (trained[1:] != trained[:-1]) | (kept[1:] != kept[:-1])
    changes[chunks[chunks > 0] - 1] = True
    edges = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(ids)]])

    def rows(numbers: range) -> list[Run | Note]:
        found: list[Run | Note] = []
        for start, stop in (edges[number : number + 2].tolist() for number in numbers):
            if len(chunks) > 1 and len(starting := np.flatnonzero(chunks == start)):
                found.append(Note(f"chunk {starting[0] + 1:,} of {len(chunks):,}"))
            most = (folding.run_tokens if kept[start] else folding.cut_tokens) if folding else None
            parts = _folded(ids[start:stop], token_bytes, most)
            found.append(Run(int(colors[start]), bool(trained[start]), not kept[start], stop - start, parts))
        return found

    count = len(edges) - 1
    most = folding and (min(folding.runs, 8) if len(chunks) > 1 else folding.runs)
    if not most or count <= most + 2:
        return tuple(rows(range(count)))
    head, tail = most // 2, count - most // 2
    hidden = slice(edges[head], edges[tail])
    said = f"{counted(edges[tail] - edges[head], 'token')} {_NOT_SHOWN}: {trained[hidden].sum():,} trained"
    if not kept[hidden].all():
        said += f", {(~kept[hidden]).sum():,} cut"
    return (*rows(range(head)), Note(said), *rows(range(tail, count)))


def _folded(ids: Ints, token_bytes: TokenBytes, most: int | None) -> tuple[Unit | Note, ...]:
    if not most or len(ids) <= most * 5 // 4 + 16:
        return tuple(units(ids.tolist(), token_bytes))

    def at_character(place: int) -> int:
        starts = (n for n in range(place, place + 8) if not _continues(token_bytes(int(ids[n]))))
        return next(starts, place)

    head, tail = at_character(most // 2), at_character(len(ids) - max(most // 2, 8))
    return (
        *units(ids[:head].tolist(), token_bytes),
        Note(f"{counted(tail - head, 'token')} {_NOT_SHOWN}"),
        *units(ids[tail:].tolist(), token_bytes),
    )


def _continues(data: bytes) -> bool:
    return bool(data) and data[0] & 0xC0 == 0x80


def units(ids: list[int], token_bytes: TokenBytes) -> list[Unit]:
    r"""A character goes with the token that completes it. Bytes that make no character are escaped.

    >>> [(unit.text, unit.ids) for unit in units([97, 233, 155, 168, 233], lambda id_: bytes([id_]))]
    [('a', (97,)), ('雨', (233, 155, 168)), ('\\xe9', (233,))]
    """
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    found: list[Unit] = []
    first = 0
    for stop, id_ in enumerate(ids, 1):
        text = decoder.decode(token_bytes(id_), final=stop == len(ids))
        if text or stop == len(ids):
            unit, first = Unit(printable(text), tuple(ids[first:stop])), stop
            if found and len(found[-1].ids) < _MOST_JOINED and _joins(found[-1].text, text):
                before = found.pop()
                unit = Unit(before.text + unit.text, before.ids + unit.ids)
            found.append(unit)
    return found


def _joins(before: str, after: str) -> bool:
    """Whether a boundary here would break an accented letter, a flag or a composed emoji."""
    if not before or not after or before[-1] == "\n":
        return False
    half_flag = sum(map(_is_flag_letter, before)) % 2 == 1 and _is_flag_letter(after[0])
    skin_tone = "\U0001f3fb" <= after[0] <= "\U0001f3ff"
    return (
        half_flag
        or skin_tone
        or _JOINER in (before[-1], after[0])
        or unicodedata.category(after[0])[0] == "M"
    )


def _is_flag_letter(character: str) -> bool:
    return "\U0001f1e6" <= character <= "\U0001f1ff"


def roles_in(pictures: Sequence[Picture]) -> list[int]:
    return sorted({run.role for run in runs_in(pictures)})


def runs_in(pictures: Sequence[Picture]) -> list[Run]:
    return [row for own in pictures for panel in own.panels for row in panel.rows if isinstance(row, Run)]


def describe_example(
    label: int | None, label_names: Sequence[str], extra: Mapping[str, object], folding: Folding | None
) -> list[tuple[str, str]]:
    """The label, and what the recipe keeps beside the tokens. `text` only repeats them."""
    facts = []
    if label is not None:
        facts.append(("Label", f"{label_names[label]} ({label})" if label < len(label_names) else str(label)))
    most = 4 * folding.run_tokens if folding else None
    return facts + [
        (key.capitalize(), one_line(str(own), most)) for key, own in extra.items() if key != "text"
    ]


def has_folds(pictures: Sequence[Picture]) -> bool:
    rows = [row for picture in pictures for panel in picture.panels for row in panel.rows]
    parts = [part for run in runs_in(pictures) for part in run.parts]
    return any(isinstance(own, Note) and _NOT_SHOWN in own.text for own in (*rows, *parts))
