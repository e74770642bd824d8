"""Cutting a long text where its ids cannot change, so that memory stays small."""

import re
from collections.abc import Callable
from itertools import islice

STEP = 2**17
"""Characters from one cut to the next, at least."""
LONG = 2 * STEP
"""No shorter text is cut."""

_CONTEXT = 500
_TRIES = 20
_END_OF_WORD = re.compile(r"(?<=\S)\s")
_PLACES = (
    re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])"),  # Between two words.
    re.compile(r"(?<=\w)\s"),
    _END_OF_WORD,
    re.compile(r"(?<=\n)\w"),
    re.compile(r"(?<=[^\W\d_])[,.;:!?，。、；：！？]"),  # For scripts that have no spaces.
)
"""Where to try a cut, best first."""


def long_cuts(text: str, encode: Callable[[str], list[int]], longest_run: int) -> list[int]:
    """The places at which to cut `text`, in order.

    A place is the end of a word, where the text around it gives the same ids cut as whole. Only a run of
    spaces or of non-spaces longer than `longest_run` is cut anywhere else.
    """
    cuts: list[int] = []
    last = 0
    for start in range(STEP, len(text) - STEP, STEP):
        places = (
            match.start()
            for place in _PLACES
            for match in islice(place.finditer(text, start, start + STEP), _TRIES)
        )
        cut = next((at for at in places if _is_safe(text, at, encode)), None)
        is_overdue = start + STEP - last >= longest_run
        if cut is None and is_overdue and not _END_OF_WORD.search(text, start, start + STEP):
            cut = _middle_of_run(text, start)
        if cut is not None:
            cuts.append(last := cut)
    return cuts


def _is_safe(text: str, at: int, encode: Callable[[str], list[int]]) -> bool:
    left, right = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
    return encode(left) + encode(right) == encode(left + right)


def _middle_of_run(text: str, start: int) -> int:
    """The `STEP` characters from `start` are spaces and then non-spaces: a place inside the longer run."""
    spaces = STEP - len(text[start : start + STEP].lstrip())
    return start + (STEP // 4 if spaces >= STEP // 2 else 3 * STEP // 4)
