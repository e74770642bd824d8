"""Strings that remember which of their characters came from the record.

Beside its text, a traced string holds a *skeleton*: the same text with each run of record data, a
*slot*, replaced by one unassigned character. Masks are worked out on skeletons alone, so nothing that
a message says can be taken for a header or a stop token.

The trace also logs each slot that is computed from a message and each question asked about one. Another
conversation of the same shape that gives the same answers has the same skeletons, so it needs no render.

>>> trace = Trace()
>>> text = "<user>" + trace.text(trace.variable(" hi ", Source(0, "content")))
>>> text, len(skeleton_of(text)), "bye" in text
('<user> hi ', 7, False)
"""

import operator
import re
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, SupportsIndex

_FIRST_CODE, _LAST_CODE = 0x40000, 0xDFFFF
SLOT = re.compile(f"([{chr(_FIRST_CODE)}-{chr(_LAST_CODE)}])")
"""Finds the slots in a skeleton. Unicode assigns nothing in these planes."""

COMPUTED = object()
"""In place of an answer, for a step that computes a slot."""

_MOST_LOGGED_SLOTS = 32
"""A question about a string with more slots than this costs more to ask again than a render does."""


class UntraceableError(Exception):
    """The template mixed the record's text with its own in a way that cannot be followed."""


class Source(NamedTuple):
    """A part of a conversation. `message` is -1 for what belongs to no message."""

    message: int
    kind: Literal["content", "reasoning", "call", "arguments", "tools", "detail"]
    number: int = 0


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: int | tuple[int, ...]
    """Places in the list of values, which starts as the conversation's texts and grows by each slot."""
    answer: Any


@dataclass(eq=False, slots=True)
class Slot:
    code: str
    value: str
    source: Source
    place: int
    """Its place in the list of values, or -1 if all conversations of this shape agree on it."""
    heirs: list[tuple["Slot", ...]] = field(default_factory=list)
    """Groups of slots, any of which holds all that this one says."""


class Trace:
    """The slots of one conversation, shared by all its renders."""

    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.steps: list[Step] = []
        self.reusable = True
        """Whether `steps` holds everything that was learnt about the conversation's texts."""
        self.containers: dict[int, Slot] = {}
        """The slot that stands for each list and object of the record, by `id`."""
        self._places = 0
        self._known: dict[Hashable, Any] = {}

    def fixed(self, value: str, source: Source) -> Slot:
        if _FIRST_CODE + len(self.slots) > _LAST_CODE:
            raise UntraceableError(f"it cuts the conversation into over {len(self.slots):,} pieces")
        slot = Slot(chr(_FIRST_CODE + len(self.slots)), value, source, -1)
        self.slots[slot.code] = slot
        return slot

    def variable(self, value: str, source: Source) -> Slot:
        slot = self.fixed(value, source)
        slot.place = self._places
        self._places += 1
        return slot

    def text(self, slot: Slot) -> str:
        return self.traced(slot.value, slot.code)

    def traced(self, value: str, skeleton: str) -> str:
        text = Traced(value)
        text._skeleton, text._trace = skeleton, self
        return text

    def fill(self, skeleton: str) -> str:
        """The plain text that a skeleton stands for."""
        parts = SLOT.split(skeleton)
        parts[1::2] = [self.slots[code].value for code in parts[1::2]]
        return "".join(parts)

    def revive(self, skeleton: str) -> str:
        return self.traced(self.fill(skeleton), skeleton) if SLOT.search(skeleton) else skeleton

    def pin(self, skeleton: str) -> None:
        """Note that these slots were read in a way that is not logged."""
        if self.reusable and any(self.slots[code].place >= 0 for code in SLOT.findall(skeleton)):
            self.reusable = False

    def derive(self, slot: Slot, key: Hashable, function: Callable[[str], str], whole: bool = True) -> Slot:
        """The slot `function(slot)`. `key` names the function; `whole` says that it loses nothing."""
        found: Slot | None = self._known.get((slot, key))
        if found is None:
            if slot.place < 0:
                found = self.fixed(function(slot.value), slot.source)
            else:
                found = self.variable(function(slot.value), slot.source)
                self.steps.append(Step(function, slot.place, COMPUTED))
            if whole:
                slot.heirs.append((found,))
            self._known[slot, key] = found
        return found

    def subject(self, skeleton: str) -> Slot:
        """One slot with a whole skeleton's text, to ask questions of. It is never written out."""
        found: Slot | None = self.slots.get(skeleton) or self._known.get(skeleton)
        if found is not None:
            return found
        parts = SLOT.split(skeleton)
        slots = [self.slots[code] for code in parts[1::2]]
        places = tuple(slot.place for slot in slots if slot.place >= 0)
        if len(slots) > _MOST_LOGGED_SLOTS:
            self.pin(skeleton)
            return Slot("", self.fill(skeleton), slots[0].source, -1)
        if places:
            parts[0::2] = [part.replace("%", "%%") for part in parts[0::2]]
            parts[1::2] = ["%s" if s.place >= 0 else s.value.replace("%", "%%") for s in slots]
            form = "".join(parts)
            self.steps.append(Step(lambda *values: form % values, places, COMPUTED))
        found = (self.variable if places else self.fixed)(self.fill(skeleton), Source(-1, "detail"))
        self._known[skeleton] = found
        return found

    def ask(self, skeleton: str, key: Hashable, question: Callable[[str], Any]) -> Any:
        """The answer to a question about a skeleton's text. `key` names the question."""
        slot = self.subject(skeleton)
        if slot.place < 0:
            return question(slot.value)
        if (slot, key) not in self._known:
            self._known[slot, key] = answer = question(slot.value)
            self.steps.append(Step(question, slot.place, answer))
        return self._known[slot, key]

    def equal(self, left: str, right: str) -> bool:
        """Whether two skeletons stand for the same text."""
        if left == right:
            return True
        one, other = self.subject(left), self.subject(right)
        if one.place < 0:
            one, other = other, one
        if one.place < 0:
            return one.value == other.value
        if other.place < 0:
            return bool(self.ask(one.code, ("==", other.value), other.value.__eq__))
        if (one, other) not in self._known:
            self._known[one, other] = one.value == other.value
            self.steps.append(Step(operator.eq, (one.place, other.place), one.value == other.value))
        return bool(self._known[one, other])

    def filled(self, code: str) -> bool:
        """Whether a slot has any text."""
        return bool(self.ask(code, "filled", bool))

    def blank(self, code: str) -> bool:
        return not self.filled(code) or bool(self.ask(code, "space", str.isspace))

    def kept(self, slot: Slot, written: Container[str]) -> bool:
        """Whether the slots with the codes `written` hold all that `slot` says, white space aside."""
        if slot.code in written or any(all(self.kept(h, written) for h in group) for group in slot.heirs):
            return True
        return self.blank(slot.code)

    def cut(self, skeleton: str, start: int, end: int) -> str:
        """The skeleton of characters `start` to `end` of a skeleton's text."""
        self.pin(skeleton)
        kept = []
        for odd, part in enumerate(SLOT.split(skeleton)):
            value = self.slots[part].value if odd % 2 else part
            piece = value[max(start, 0) : max(end, 0)]
            if odd % 2 and piece and piece != value:
                slot, span = self.slots[part], slice(max(start, 0), end)
                whole = piece.strip() == value.strip()
                kept.append(
                    self.derive(slot, ("cut", span.start, end), operator.itemgetter(span), whole).code
                )
            elif piece:
                kept.append(part if odd % 2 else piece)
            start, end = start - len(value), end - len(value)
        return "".join(kept)


def skeleton_of(text: str) -> str:
    return text._skeleton if type(text) is Traced else text


def _ordering(compare: Callable[[str, str], bool]) -> Callable[["Traced", str], bool]:
    def method(self: "Traced", other: str) -> bool:
        self._trace.pin(self._skeleton + (skeleton_of(other) if isinstance(other, str) else ""))
        return compare(self, other)

    return method


class Traced(str):
    """A string with a skeleton. Its operators are followed here, and its methods in `strings`."""

    _skeleton: str
    _trace: Trace
    _markup = False
    """It went through Jinja's `safe`, after which `+` escapes HTML in the other operand."""

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        if not isinstance(other, str):
            return NotImplemented
        return self._trace.traced(str.__add__(self, other), self._skeleton + skeleton_of(other))

    def __radd__(self, other: str) -> str:
        if not isinstance(other, str):
            return NotImplemented
        return self._trace.traced(str.__add__(other, self), other + self._skeleton)

    def __mul__(self, times: SupportsIndex) -> str:
        return self._trace.traced(str.__mul__(self, times), self._skeleton * times)

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return any(code not in self._trace.slots or self._trace.filled(code) for code in self._skeleton)

    def __len__(self) -> int:
        self._trace.pin(self._skeleton)
        return str.__len__(self)

    def __hash__(self) -> int:
        self._trace.pin(self._skeleton)
        return str.__hash__(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return NotImplemented
        slot = self._trace.slots.get(self._skeleton)
        if slot is not None and slot.place < 0 and type(other) is str:
            return slot.value == other
        return self._trace.equal(self._skeleton, skeleton_of(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __lt__, __le__ = _ordering(str.__lt__), _ordering(str.__le__)
    __gt__, __ge__ = _ordering(str.__gt__), _ordering(str.__ge__)

    def __contains__(self, part: object) -> bool:
        if type(part) is str:
            return bool(self._trace.ask(self._skeleton, ("in", part), lambda text: part in text))
        if isinstance(part, str):
            self._trace.pin(self._skeleton + skeleton_of(part))
        return str.__contains__(self, part)  # type: ignore[operator]

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if isinstance(key, str):
            raise TypeError("string indices must be integers")
        self._trace.pin(self._skeleton)
        value, trace = str.__getitem__(self, key), self._trace
        places = range(str.__len__(self))[key]
        if isinstance(places, int):
            return trace.traced(value, trace.cut(self._skeleton, places, places + 1))
        if places.step == 1:
            return trace.traced(value, trace.cut(self._skeleton, places.start, places.stop))
        return trace.traced(value, "".join(trace.cut(self._skeleton, at, at + 1) for at in places))

    def __iter__(self) -> Iterator[str]:
        self._trace.pin(self._skeleton)
        for code in self._skeleton:
            slot = self._trace.slots.get(code)
            if slot is None:
                yield code
                continue
            letters = tuple(self._trace.fixed(letter, slot.source) for letter in slot.value)
            slot.heirs.append(letters)
            yield from map(self._trace.text, letters)
