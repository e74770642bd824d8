"""Writing a conversation as its template expects it, where that does not change what it says."""

import hashlib
import json
import string
from typing import NamedTuple

from tokentint.core.notes import note
from tokentint.render.chat.input.conversation import Conversation, Message
from tokentint.render.chat.profile import CALL_ID_LENGTH, TemplateProfile

_ID_LETTERS = string.ascii_letters + string.digits
_USUAL_TAGS = ("<think>\n", "\n</think>\n\n")


class Respelt(NamedTuple):
    conversation: Conversation
    notes: tuple[str, ...]


def respell(conversation: Conversation, profile: TemplateProfile) -> Respelt | None:
    """The conversation as the template expects it, or None if it already is."""
    messages, notes = list(conversation.messages), []
    if not profile.knows_developer and any(message.role == "developer" for message in messages):
        messages = [each._replace(role="system") if each.role == "developer" else each for each in messages]
        notes.append(note("developer_as_system"))
    if profile.call_ids in ("needed", "short") and _give_ids(messages, short=profile.call_ids == "short"):
        notes.append(note("call_ids_respelt"))
    if not profile.knows_reasoning and any(each.has_reasoning and not each.tags for each in messages):
        messages = [*map(_with_reasoning_in_content, messages)]
        notes.append(note("reasoning_in_content"))
    texts = conversation.texts
    if profile.thought:
        texts = _part_unopened_reasoning(messages, texts, *profile.thought.tags)
    if not notes and len(texts) == len(conversation.texts):
        return None
    return Respelt(conversation._replace(messages=tuple(messages), texts=texts), tuple(notes))


def _with_reasoning_in_content(message: Message) -> Message:
    if message.has_reasoning and not message.tags:
        return message._replace(tags=_USUAL_TAGS, has_content=True)
    return message


def _short_id(seed: str) -> str:
    """Letters and digits that look as random as a server's, but are the same in every run.

    >>> len(_short_id("call_Ab3dEf6hIj9kLm2n")), _short_id("a") == _short_id("a") != _short_id("b")
    (9, True)
    """
    digest = hashlib.blake2b(seed.encode(errors="replace"), digest_size=CALL_ID_LENGTH).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest)


def _give_ids(messages: list[Message], short: bool) -> bool:
    """Give each call and result an id that the template takes. Say whether any has changed.

    A result without an id answers the first call that has no result yet.
    """

    def accepted(given: object) -> str:
        fits = isinstance(given, str) and (not short or len(given) == CALL_ID_LENGTH)
        return str(given) if fits else _short_id(str(given))

    changed = False
    unanswered: list[str] = []
    for at, message in enumerate(messages):
        if message.calls:
            calls = json.loads(message.calls)
            unanswered = [
                accepted(call["id"]) if "id" in call else _short_id(f"{at} {number} {message.calls}")
                for number, call in enumerate(calls)
            ]
            if unanswered != [call.get("id") for call in calls]:
                calls = [{**call, "id": id_} for call, id_ in zip(calls, unanswered, strict=True)]
                messages[at], changed = message._replace(calls=json.dumps(calls, ensure_ascii=False)), True
        elif message.role == "tool":
            details = json.loads(message.details or "{}")
            given = details.get("tool_call_id")
            id_ = next(iter(unanswered), None) if given is None else accepted(given)
            if id_ in unanswered:
                unanswered.remove(id_)
            if id_ != given:
                linked = json.dumps({**details, "tool_call_id": id_}, ensure_ascii=False)
                messages[at], changed = message._replace(details=linked), True
    return changed


def _part_unopened_reasoning(
    messages: list[Message], texts: list[str], opening: str, closing: str
) -> list[str]:
    """The texts, with reasoning apart from each answer that only closes it. `messages` is updated.

    A model whose prompt opens the block generates `six sevens</think>42`, and logs keep it so.
    """
    remaining, parted = iter(texts), []
    for at, message in enumerate(messages):
        if message.has_reasoning:
            parted += [next(remaining), next(remaining)]
            continue
        text = next(remaining)
        # A subclass of `str` is a text in parts, which must stay whole.
        if message.role != "assistant" or type(text) is not str or closing not in text or opening in text:
            parted.append(text)
            continue
        before, _, after = text.partition(closing)
        reasoning, answer = before.rstrip(), after.lstrip()
        between = text[len(reasoning) : len(text) - len(answer)]
        messages[at] = message._replace(has_reasoning=True, tags=("", between))
        parted += [reasoning, answer]
    return parted
