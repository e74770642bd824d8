"""Telling a record's fields from the fixed words around them, where spans alone cannot.

The words of the `messages` and `system` settings lie in the same spans as the fields. And a token at the edge
of a recipe's field can hold some of the template: GPT-2 has one token for `?"`, whoever wrote the quote.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tokentint.config.recipe import Recipe

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


class Surroundings(NamedTuple):
    """The texts that a recipe writes just before a role's fields, and just after them."""

    before: list[bytes]
    after: list[bytes]

    def trim(self, previous: bytes, field: bytes, following: bytes) -> bytes:
        """A field's tokens without what they hold of the template. The other two are the spans around it.

        >>> Surroundings([b'Q: "'], [b'" A:']).trim(b"Q:", b' "(Why?"', b" A:")
        b'(Why?'
        """
        backwards = [text[::-1] for text in self.before]
        start = _taken(backwards, field[::-1], previous[::-1])
        return field[start : len(field) - _taken(self.after, field[start:], following)]


def _taken(texts: list[bytes], field: bytes, following: bytes) -> int:
    """How many bytes at the end of `field` are the start of one of the texts, whose rest follows."""
    for count in range(min(max(map(len, texts), default=0) + 1, len(field))):
        for text in texts:
            if count <= len(text) and field.endswith(text[:count]) and following.startswith(text[count:]):
                return count
    return 0


def recipe_in(settings: Mapping[str, Any]) -> Recipe | None:
    """From a manifest's settings. None for chats, and for rows that came as ids or segments."""
    saved = settings.get("renderer", {}).get("recipe", "")
    return msgspec.json.decode(saved, type=Recipe) if saved.startswith("{") else None


def surroundings_of(recipe: Recipe) -> dict[str, Surroundings]:
    """By role. Only for roles whose fields touch more than white space."""
    by_role: dict[str, Surroundings] = {}
    for given in (recipe.template, *(view.template or () for view in recipe.views.values())):
        for template in (given,) if isinstance(given, str) else given:
            texts, names = _taken_apart(template)
            for before, name, after in zip(texts, names, texts[1:], strict=False):
                if field := recipe.fields.get(name):
                    around = by_role.setdefault(field.role or name, Surroundings([], []))
                    around.before.extend([before] if before else [])
                    around.after.extend([after] if after else [])
    return {
        role: around
        for role, around in by_role.items()
        if any(text[-1:].strip() for text in around.before) or any(text[:1].strip() for text in around.after)
    }


def phrases_of(settings: Mapping[str, Any]) -> dict[str, list[bytes]]:
    """By the keys of `messages`, the user's words before, between and after the fields, if there are any."""
    phrases = {role: _taken_apart(text)[0] for role, text in (settings.get("messages") or {}).items()}
    if system := settings.get("renderer", {}).get("system"):
        phrases["system"] = [system.encode()]
    return {role: texts for role, texts in phrases.items() if any(texts)}


def fields_between(phrases: list[bytes], message: bytes, field_ends: Sequence[int] = ()) -> list[slice]:
    """Where the fields are in a message that was written with these phrases. Any other is one field.

    `field_ends` say about where each field ends, if that is known.

    >>> def fields(phrases, message, field_ends=()):
    ...     return [message[field] for field in fields_between(phrases, message, field_ends)]
    >>> fields([b"Put ", b" into ", b"."], b" Put it into French.")
    [b' it', b'French']
    >>> fields([b"", b" ", b""], b"a b c d", [3, 7])
    [b'a b', b'c d']
    >>> fields([b"Be brief."], b"Be brief.\\n"), fields([b"Be brief."], b"Rhyme.")
    ([], [b'Rhyme.'])
    """
    opening, closing = phrases[0].strip(), phrases[-1].strip()
    start, end = len(message) - len(message.lstrip()), len(message.rstrip())
    if len(phrases) == 1:
        return [] if message[start:end] == opening else [slice(0, len(message))]
    if not message.startswith(opening, start) or not message.endswith(closing, start + len(opening), end):
        return [slice(0, len(message))]
    start, end = start + len(opening), end - len(closing)
    fields, ends_are_known = [], len(field_ends) == len(phrases) - 1
    for number, phrase in enumerate(phrases[1:-1]):
        if ends_are_known:
            earliest = max(start, field_ends[number] - len(phrase))
        elif phrase.strip():
            earliest = start
        else:
            continue  # White space alone could be anywhere, and joining two fields changes no word.
        for spelling in (phrase, phrase.strip()):  # A template may have trimmed the message.
            if spelling and (place := message.find(spelling, earliest, end)) >= 0:
                fields.append(slice(start, place))
                start = place + len(spelling)
                break
    return [*fields, slice(start, end)]


def _taken_apart(template: str) -> tuple[list[bytes], list[str]]:
    """A template's fixed texts, and the names in braces between them.

    >>> _taken_apart("Put {a} in {{braces}}:{generate} {b}")
    ([b'Put ', b' in {braces}:', b' ', b''], ['a', 'generate', 'b'])
    """
    texts, names = [b""], []
    for number, piece in enumerate(_BRACES.split(template)):
        if number % 2 == 0:
            texts[-1] += piece.encode()
        elif piece in ("{{", "}}"):
            texts[-1] += piece[0].encode()
        else:
            names.append(piece[1:-1])
            texts.append(b"")
    return texts, names
