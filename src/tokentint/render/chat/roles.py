"""From an example's skeleton to its pieces: the role, turn and flags of every character."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tokentint.core import spans
from tokentint.render.chat.input.messages import COLOUR_OF_ROLE
from tokentint.render.chat.profile import Dialect
from tokentint.render.chat.traced_chat import Draft, Script
from tokentint.render.chat.tracing.trace import Slot
from tokentint.render.chat.turns import Example, Region

ROLES = ("template", "system", "user", "assistant", "reasoning", "tool_call", "tool", "tool_definition")
_ROLE_OF_KIND = {
    "reasoning": "reasoning",
    "call": "tool_call",
    "arguments": "tool_call",
    "tools": "tool_definition",
}


class Piece(NamedTuple):
    text: str | Slot
    role: str
    turn: int
    flags: int


def _role(script: Script, slot: Slot) -> str:
    source = slot.source
    if source.kind in _ROLE_OF_KIND:
        return _ROLE_OF_KIND[source.kind]
    if source.message < 0:
        return "system"
    message = script.messages[source.message]
    return "tool_call" if source.kind == "detail" and message.calls else COLOUR_OF_ROLE[message.role]


def _context_region(script: Script, dialect: Dialect, draft: Draft, message: int) -> Region:
    """An assistant message that is not trained here: from its first word through its stop token."""
    index = first = draft.firsts[message]
    written = []
    while True:
        written.append(draft.slots[index][1])
        start, end = draft.after(index), draft.before(index + 1)
        stop = dialect.stop.search(draft.text, start, end)
        is_last = index + 1 == len(draft.slots) or draft.slots[index + 1][1].source.message != message
        if is_last or (stop and not script.lost(message, written)):
            stop = stop or dialect.control.search(draft.text, start, end)
            return Region(message, draft.before(first), stop.end() if stop else start)
        index += 1


def _turn_starts(script: Script, draft: Draft, regions: list[Region]) -> list[int]:
    """Where turns 1, 2 and so on start."""
    messages = script.messages
    asked = next((at for at, message in enumerate(messages) if message.role == "user"), len(messages))
    positions = [position for position, _ in draft.slots]
    starts = [p for p, slot in draft.slots if slot.source[:2] == (asked, "content")][:1]
    for region, following in itertools.zip_longest(regions, regions[1:]):
        limit = following.start if following else len(draft.text)
        near = draft.slots[bisect.bisect_left(positions, region.end) : bisect.bisect_left(positions, limit)]
        later = (
            p for p, slot in near if slot.source.message > region.message and slot.source.kind != "detail"
        )
        start = next(later, limit)
        if start < len(draft.text) and (not starts or start > starts[-1]):
            starts.append(start)
    return starts


def _keeping_the_opening(script: Script, example: Example, starts: list[int]) -> list[int]:
    """Some templates put the system message or the tools beside a later question. No cut may lose them."""
    asked = [at for at, message in enumerate(script.messages[: example.count]) if message.role == "user"]
    if not asked or not starts:
        return starts
    slots = [(position, slot.source) for position, slot in example.draft.slots if position > starts[0]]
    moved = [position for position, source in slots if source.message < asked[0] and source.kind != "detail"]
    if not moved:
        return starts
    after = [start for start in starts if start > moved[-1]]
    question = next((position for position, source in slots if source[:2] == (asked[-1], "content")), None)
    if after[:1] == [question] and all(region.start > moved[-1] for region in example.regions):
        # They and the last question join the turn before. It leads to all that is trained, so it stays.
        return [start for start in starts if start < moved[0]] + after[1:]
    return after


def _inside(
    script: Script, dialect: Dialect, draft: Draft, region: Region, slots: list[int]
) -> Iterator[Piece]:
    """The pieces of an assistant's turn, where the template's text takes the role of what it wraps."""
    at, previous = region.start, None
    for position in slots:
        slot = draft.trace.slots[draft.text[position]]
        role, gap = _role(script, slot), draft.text[at:position]
        closing = len(gap) if previous == "tool_call" else 0
        if previous == "reasoning":
            tag = dialect.control.search(gap)
            closing = len(gap) - len(gap[tag.end() :].lstrip()) if tag else len(gap)
        yield Piece(gap[:closing], previous or role, 0, 0)
        yield Piece(gap[closing:], role, 0, 0)
        yield Piece(slot, role, 0, spans.DATA)
        at, previous = position + 1, role
    yield Piece(draft.text[at : region.end], "tool_call" if previous == "tool_call" else "assistant", 0, 0)


def _outside(script: Script, draft: Draft, start: int, end: int, slots: list[int]) -> Iterator[Piece]:
    for position in slots:
        slot = draft.trace.slots[draft.text[position]]
        role, flags = _role(script, slot), spans.DATA
        if slot.source.kind == "content" and role in ("user", "tool"):
            flags |= spans.KEEP_HEAD | spans.KEEP_TAIL
        if role == "tool_call":
            role = "tool"  # A result's header repeats the name or id of its call.
        elif role in ("assistant", "reasoning"):
            flags |= spans.REPEATED
        if slot.source.message >= 0 and script.messages[slot.source.message].use == "muted":
            flags = flags & ~spans.REPEATED | spans.MUTED
        yield Piece(draft.text[start:position], "template", 0, 0)
        yield Piece(slot, role, 0, flags)
        start = position + 1
    yield Piece(draft.text[start:end], "template", 0, 0)


def pieces_of(script: Script, dialect: Dialect, example: Example, is_last: bool) -> list[Piece]:
    draft = example.draft
    flags = {region.message: spans.GENERATED for region in example.regions}
    if is_last and example.regions:
        flags[example.regions[-1].message] |= spans.FINAL
    regions = list(example.regions)
    for at, message in enumerate(script.messages[: example.count]):
        if message.role == "assistant" and at not in flags and at in draft.firsts:
            flags[at] = spans.MUTED if message.use == "muted" else spans.REPEATED
            regions.append(_context_region(script, dialect, draft, at))
    regions.sort(key=lambda region: region.start)
    for at, following in enumerate(regions[1:]):
        regions[at] = regions[at]._replace(end=min(regions[at].end, following.start))

    positions = [position for position, _ in draft.slots]

    def between(start: int, end: int) -> list[int]:
        return positions[bisect.bisect_left(positions, start) : bisect.bisect_left(positions, end)]

    pieces: list[Piece] = []
    at = 0
    for region in regions:
        pieces += _outside(script, draft, at, region.start, between(at, region.start))
        for piece in _inside(script, dialect, draft, region, between(region.start, region.end)):
            pieces.append(Piece(piece.text, piece.role, 0, piece.flags | flags[region.message]))
        at = region.end
    pieces += _outside(script, draft, at, len(draft.text), between(at, len(draft.text)))

    starts = _keeping_the_opening(script, example, _turn_starts(script, draft, regions))
    at, numbered = 0, []
    for text, role, _, bits in pieces:
        if text:
            numbered.append(Piece(text, role, bisect.bisect_right(starts, at), bits))
            at += len(text) if isinstance(text, str) else 1
    return numbered
