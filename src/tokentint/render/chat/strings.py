"""What a template can do to a traced string: methods, joining, printing and JSON.

Each function gives what Python gives for plain strings. It logs what it learns from the record's text,
or else marks the trace as not reusable.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from operator import methodcaller
from typing import Any

from tokentint.render.chat.trace import SLOT, Trace, Traced, UntraceableError, skeleton_of

_QUESTIONS = ("startswith", "endswith", "count", "find", "rfind")
_SPLITS = ("split", "rsplit", "splitlines", "partition", "rpartition")
_CASES = ("upper", "lower", "title", "capitalize", "casefold", "swapcase")
_BETWEEN = "\ud800"
"""Joins the items of a list, to compare it as one string. No record holds a lone surrogate."""


def plain(text: str) -> str:
    return str.__str__(text)


def concat(items: Iterable[str]) -> str:
    items = list(items)
    value = "".join(items)
    for item in items:
        if type(item) is Traced:
            return item._trace.traced(value, "".join(map(skeleton_of, items)))
    return value


def join(separator: str, items: Iterable[str]) -> str:
    return concat([part for item in items for part in (separator, item)][1:])


def traced_in(value: Any) -> Iterator[Traced]:
    """Every traced string in a value, at any depth."""
    if type(value) is Traced:
        yield value
    elif isinstance(value, Mapping):
        yield from traced_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from traced_in(item)


def _disguise(value: Any, as_text: Callable[[str], str], sort: bool = False) -> Any:
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, dict):
        keys = sorted(value) if sort else value
        return {_disguise(key, as_text): _disguise(value[key], as_text, sort) for key in keys}
    if type(value) in (list, tuple):
        return type(value)(_disguise(item, as_text, sort) for item in value)
    return value


def follow(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that knows nothing of tracing, and find the record's text in what it gives."""
    found = list(traced_in((args, kwargs)))
    if not found:
        return function(*args, **kwargs)
    trace, skeletons = found[0]._trace, "".join(map(skeleton_of, found))
    trace.pin(skeletons)
    result = function(*args, **kwargs)
    if not isinstance(result, str) or type(result) is Traced:
        return result
    result = plain(result)
    if len(found) == 1 and skeletons in trace.slots and args and args[0] is found[0]:
        slot = trace.slots[skeletons]
        changed = trace.fixed(result, slot.source)
        if _letters(slot.value) <= _letters(result):
            slot.heirs.append((changed,))
        return trace.text(changed)
    # A function that only copies the record's text does the same to a skeleton, line by line.
    for as_text in (skeleton_of, _by_line):
        guess = function(*_disguise(args, as_text), **_disguise(kwargs, as_text))
        if isinstance(guess, str) and trace.fill(plain(guess)) == result:
            return trace.revive(plain(guess))
    raise UntraceableError(f"it passes the record's text, mixed with its own, to `{name}`")


def _letters(text: str) -> int:
    return sum(map(len, text.split()))


def _by_line(text: str) -> str:
    if type(text) is not Traced:
        return text

    def lines(match: re.Match[str]) -> str:
        slot = text._trace.slots[match[0]]
        heirs = tuple(text._trace.fixed(line, slot.source) for line in slot.value.split("\n"))
        slot.heirs.append(heirs)
        return "\n".join(heir.code if heir.value else "" for heir in heirs)

    return SLOT.sub(lines, text._skeleton)


def call_method(text: Traced, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`text.name(*args, **kwargs)`."""
    trace, skeleton = text._trace, text._skeleton
    if next(traced_in((args, kwargs)), None) is not None:
        trace.pin("".join(map(skeleton_of, traced_in((text, args, kwargs)))))
        if name == "replace" and len(args) == 2 and args[0]:
            return join(args[1], call_method(text, "split", (plain(args[0]),), {}))
        args, kwargs = _disguise(args, plain), _disguise(kwargs, plain)
    method, key = methodcaller(name, *args, **kwargs), (name, repr(args), repr(kwargs))
    if name in _QUESTIONS or name.startswith("is"):
        return trace.ask(skeleton, key, method)
    if name in ("strip", "lstrip", "rstrip"):
        return trace.traced(method(text), _strip(trace, skeleton, name, args))
    if name in _CASES and skeleton in trace.slots:
        return trace.text(trace.derive(trace.slots[skeleton], key, method))
    if name in (*_SPLITS, *_CASES, "replace", "removeprefix", "removesuffix"):
        guess = method(skeleton)
        if _leaves_slots_alone(trace, skeleton, key, method, guess):
            return trace.revive(guess) if isinstance(guess, str) else type(guess)(map(trace.revive, guess))
        return _edit(text, name, args, method)
    return follow(name, method, text)


def _strip(trace: Trace, skeleton: str, name: str, args: tuple[Any, ...]) -> str:
    if skeleton in trace.slots:
        return trace.derive(trace.slots[skeleton], (name, args), methodcaller(name, *args)).code
    for side in ("lstrip", "rstrip") if name == "strip" else (name,):
        method, left = methodcaller(side, *args), side == "lstrip"
        while skeleton := method(skeleton):
            edge, rest = (skeleton[0], skeleton[1:]) if left else (skeleton[-1], skeleton[:-1])
            if edge in trace.slots:
                edge = trace.derive(trace.slots[edge], (side, args), method).code
                if not trace.filled(edge):
                    skeleton = rest
                    continue
            skeleton = edge + rest if left else rest + edge
            break
    return skeleton


def _leaves_slots_alone(
    trace: Trace, skeleton: str, key: Hashable, method: Callable[[str], Any], guess: Any
) -> bool:
    def flat(result: Any) -> str:
        return result if isinstance(result, str) else _BETWEEN.join(result)

    if skeleton in trace.slots and flat(guess) == skeleton:
        return bool(trace.ask(skeleton, key, lambda text: flat(method(text)) == text))
    real = trace.derive(trace.subject(skeleton), ("flat", key), lambda text: flat(method(text)), whole=False)
    return trace.equal(real.code, flat(guess))


def _edit(text: Traced, name: str, args: tuple[Any, ...], method: Callable[[str], Any]) -> Any:
    """A method that changes or divides the record's own text."""
    trace, skeleton = text._trace, text._skeleton
    trace.pin(skeleton)
    value = plain(text)
    result = method(value)
    if name == "replace" and args and args[0]:
        pieces = _edit(text, "split", args[:1], methodcaller("split", args[0], *args[2:]))
        if skeleton not in trace.slots:
            return join(args[1], pieces)
        return trace.text(trace.derive(trace.slots[skeleton], (name, args), method))
    if name in ("removeprefix", "removesuffix"):
        start = len(value) - len(result) if name == "removeprefix" else 0
        return _pieces(text, [(start, start + len(result))])[0]
    if name in _SPLITS:
        gap = len(args[0]) if name in ("split", "rsplit") and args and args[0] else 0
        spans, at = [], 0
        for piece in result:
            start = at if gap else value.index(piece, at)
            spans.append((start, start + len(piece)))
            at = start + len(piece) + gap
        return type(result)(_pieces(text, spans))
    if name in _CASES:
        guess = SLOT.sub(lambda m: trace.derive(trace.slots[m[0]], name, method).code, method(skeleton))
        if trace.fill(guess) == result:
            return trace.revive(guess)
    return follow(name, method, text)


def _pieces(text: Traced, spans: list[tuple[int, int]]) -> list[str]:
    """Parts of a string that together say all that it does: only separators lie between them."""
    trace = text._trace
    skeletons = [trace.cut(text._skeleton, start, end) for start, end in spans]
    heirs = [trace.slots[code] for code in SLOT.findall("".join(skeletons))]
    for code in SLOT.findall(text._skeleton):
        slot = trace.slots[code]
        if slot not in heirs:
            own = tuple(h for h in heirs if h.source == slot.source and h.code not in text._skeleton)
            slot.heirs.append(own)
    return [trace.revive(skeleton) for skeleton in skeletons]


def _whole(value: Any, key: Hashable, write: Callable[[Any], str]) -> str | None:
    """One of the record's own lists or objects, written out as one slot."""
    first = next(traced_in(value), None)
    if first is None:
        return write(value)
    slot = first._trace.containers.get(id(value))
    if slot is None:
        return None
    return first._trace.text(first._trace.derive(slot, key, lambda _: write(value)))


def show(value: Any) -> str:
    """`str(value)`."""
    if isinstance(value, str):
        return value
    return _represent(value) if type(value) in (dict, list, tuple) else str(value)


def _represent(value: Any) -> str:
    if type(value) is Traced:
        return follow("repr", repr, value)
    whole = _whole(value, "repr", repr)
    if whole is not None:
        return whole
    if isinstance(value, dict):
        return "{" + join(", ", (_represent(k) + ": " + _represent(v) for k, v in value.items())) + "}"
    items = join(", ", map(_represent, value))
    return "[" + items + "]" if isinstance(value, list) else "(" + items + ",)"[len(value) != 1 :]


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter as transformers defines it: no HTML escapes, and keys in their own order."""
    layout = {"indent": indent, "separators": separators}
    key = ("json", ensure_ascii, sort_keys, repr(layout))
    whole = _whole(
        value, key, lambda v: json.dumps(v, ensure_ascii=ensure_ascii, sort_keys=sort_keys, **layout)
    )
    if whole is not None:
        return whole
    trace = next(traced_in(value))._trace

    def escape(text: str) -> str:
        return json.dumps(text, ensure_ascii=ensure_ascii)[1:-1]

    def letter(match: re.Match[str]) -> str:
        slot = trace.slots.get(match[0])
        if slot is None:
            return escape(match[0])
        return trace.derive(slot, ("escape", ensure_ascii), escape).code

    skeleton = json.dumps(_disguise(value, skeleton_of, sort_keys), ensure_ascii=False, **layout)
    return trace.revive(re.sub(r"[^\x00-\x7e]", letter, skeleton))
