"""Splitting the pieces of a content whose parts are treated differently.

The template and the render cache see such a content as one text, so it is split only afterwards.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from tokentint.core.spans import DATA, FINAL, GENERATED, KEEP_HEAD, KEEP_TAIL, MUTED, REPEATED
from tokentint.render.chat.input.conversation import Conversation, PartedText, PartKind, RowError
from tokentint.render.chat.reusing.cache import LABEL, CachedRender, RenderCache
from tokentint.render.chat.roles import ROLES


def pieces_with_parts(cache: RenderCache, conversation: Conversation) -> tuple[CachedRender, list[str]]:
    """What `cache.pieces` gives, with a piece for each part of a `PartedText`.

    A piece's label ends in a byte for its role and one for its flags.
    """
    cached, texts = cache.pieces(conversation._replace(texts=list(map(str, conversation.texts))))
    parted = {at: text for at, text in enumerate(conversation.texts) if isinstance(text, PartedText)}

    new_texts: list[str] = []
    content_of: list[int] = []
    message_of: list[int] = []
    labels, lengths = bytearray(), []
    for first, end in pairwise(accumulate(cached.lengths, initial=0)):
        parts_of_piece: dict[int, list[tuple[str, PartKind]]] = {}
        sources = _sources(conversation, cached, texts, range(first, end))
        for at, content in parted.items():
            pieces = [piece for piece, source in sources.items() if source == at]
            written = [texts[piece] for piece in pieces]
            parts_of_piece.update(zip(pieces, _parts_of_each(content, written), strict=True))
        before = len(new_texts)
        for piece in range(first, end):
            label = cached.labels[piece * LABEL.itemsize : (piece + 1) * LABEL.itemsize]
            for text, kind in parts_of_piece.get(piece) or [(texts[piece], "plain")]:
                new_texts.append(text)
                content_of.append(cached.content_of[piece])
                message_of.append(cached.message_of[piece])
                labels += label
                labels[-1] = _flags_of_part(label[-1], kind)
        lengths.append(len(new_texts) - before)
    split = dataclasses.replace(
        cached,
        labels=bytes(labels),
        lengths=tuple(lengths),
        content_of=tuple(content_of),
        message_of=tuple(message_of),
    )
    return split, new_texts


def _sources(
    conversation: Conversation, cached: CachedRender, texts: Sequence[str], pieces: range
) -> dict[int, int]:
    """For those of an example's pieces that are content or reasoning, their place in `conversation.texts`.

    Reasoning is that of the nearest answer that has such text, from the last content that was written.
    """
    messages, given = conversation.messages, conversation.texts
    starts = list(accumulate((1 + message.has_reasoning for message in messages), initial=0))
    sources, latest = {}, 0
    for piece in pieces:
        role, flags = cached.labels[(piece + 1) * LABEL.itemsize - 2 : (piece + 1) * LABEL.itemsize]
        if cached.content_of[piece] >= 0:
            latest = cached.content_of[piece]
            sources[piece] = starts[latest + 1] - 1
        elif ROLES[role] == "reasoning" and flags & DATA:
            answers = [starts[at] for at in range(latest, len(messages)) if messages[at].role == "assistant"]
            # If the template has rewritten it, it may be any that has parts.
            holders = [at for at in answers if texts[piece] in given[at]]
            for at in (holders or [at for at in answers if isinstance(given[at], PartedText)])[:1]:
                sources[piece] = at
    return sources


def head_of(content: str, length: int) -> str:
    """The start of a content, with its parts if it has any."""
    if isinstance(content, PartedText):
        return PartedText(_parts_between(content, 0, length))
    return content[:length]


def _flags_of_part(flags: int, kind: PartKind) -> int:
    if kind == "untrained":
        return flags & ~(GENERATED | FINAL | REPEATED) | MUTED
    return flags & ~(KEEP_HEAD | KEEP_TAIL) if kind == "wording" else flags


def _parts_of_each(content: PartedText, written: Sequence[str]) -> Iterator[list[tuple[str, PartKind]]]:
    """The parts of each text that a template wrote for a content, which it may have trimmed or split.

    >>> content = PartedText([(" 41.", "untrained"), (" No; 42. ", "plain")])
    >>> list(_parts_of_each(content, ["41. No", "42."]))
    [[('41.', 'untrained'), (' No', 'plain')], [('42.', 'plain')]]
    """
    done = 0
    for number, text in enumerate(written, 1):
        # A template that keeps only some of a content keeps its end, such as what follows the reasoning.
        is_end = number == len(written) and content.rstrip().endswith(text.rstrip())
        start = content.rfind(text) if is_end else content.find(text, done)
        if start < 0:
            start = content.find(text)  # It is written a second time.
        if start >= 0:
            done = start + len(text)
            yield _parts_between(content, start, done)
        elif any(kind == "untrained" for _, kind in content.parts):
            raise RowError(
                "rewritten parts",
                "the chat template rewrites a message that is only partly trained, so its parts cannot be "
                "told apart.",
            )
        else:
            yield [(text, "wording")]  # The wording is somewhere in it, so none of it may be cut.


def _parts_between(content: PartedText, start: int, end: int) -> list[tuple[str, PartKind]]:
    parts, at = [], 0
    for text, kind in content.parts:
        if inside := text[max(start - at, 0) : max(end - at, 0)]:
            parts.append((inside, kind))
        at += len(text)
    return parts
