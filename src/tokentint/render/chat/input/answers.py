"""A conversation's answers: making them context, taking off the last, and dealing with empty ones."""

import json
from itertools import accumulate, pairwise

from tokentint.render.chat.input.conversation import Conversation, Message, RowError


def as_prompt(messages: list[Message]) -> list[Message]:
    """The same messages, with none of them trained."""
    return [message._replace(use="prompt") if message.is_trained else message for message in messages]


def without_answer(conversation: Conversation) -> tuple[Conversation, str | None]:
    """The prompt for a conversation's closing assistant message, and that message's text if there is one."""
    messages, texts, reference = list(conversation.messages), conversation.texts, None
    if messages and messages[-1].role == "assistant":
        answer = messages.pop()
        calls = json.dumps(json.loads(answer.calls), ensure_ascii=False) if answer.calls else ""
        reference = "\n".join(filter(None, (texts[-1], calls)))
        texts = texts[: -1 - answer.has_reasoning]
    if len(messages) <= conversation.added:
        raise RowError("no prompt", "the conversation has no message to answer.")
    return conversation._replace(messages=tuple(as_prompt(messages)), texts=texts), reference


def empty_answers_of(conversation: Conversation) -> set[int]:
    """The numbers of the answers to be trained that have no text but white space, and no call."""
    return {
        at
        for at, (message, texts) in enumerate(
            zip(conversation.messages, _texts_by_message(conversation), strict=True)
        )
        if message.is_trained and not message.calls and not "".join(texts).strip()
    }


def with_answers_muted(conversation: Conversation, answers: set[int]) -> Conversation:
    messages = [
        message._replace(use="muted", has_content=True) if at in answers else message
        for at, message in enumerate(conversation.messages)
    ]
    return conversation._replace(messages=tuple(messages))


def without_exchanges(conversation: Conversation, answers: set[int]) -> Conversation:
    """Leave out these answers, and the questions that only they answered."""
    messages, dropped = conversation.messages, set(answers)
    for answer in answers:
        is_answered_later = answer + 1 < len(messages) and messages[answer + 1].role == "assistant"
        question = answer - 1
        while question in answers:
            question -= 1
        while not is_answered_later and question >= 0 and messages[question].role == "user":
            dropped.add(question)
            question -= 1
    kept = [at for at in range(len(messages)) if at not in dropped]
    texts = _texts_by_message(conversation)
    return conversation._replace(
        messages=tuple(messages[at] for at in kept), texts=[text for at in kept for text in texts[at]]
    )


def _texts_by_message(conversation: Conversation) -> list[list[str]]:
    bounds = [0, *accumulate(1 + message.has_reasoning for message in conversation.messages)]
    return [conversation.texts[start:end] for start, end in pairwise(bounds)]
