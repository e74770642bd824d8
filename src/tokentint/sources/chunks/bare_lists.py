"""A list of messages with no object around it, which is read as a record with the column `messages`."""

from typing import Any

_ROLE_KEYS = frozenset(["role", "from", "speaker"])
_MESSAGE_KEYS = _ROLE_KEYS | {
    "content",
    "value",
    "parts",
    "type",
    "name",
    "weight",
    "loss",
    "train",
    "masked",
    "eot",
    "ipython",
    "tool_calls",
    "reasoning_content",
}
_FIRST_ROLES = frozenset(["system", "developer", "user", "human", "assistant", "gpt"])


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and not _ROLE_KEYS.isdisjoint(value)


def is_message_list(value: Any) -> bool:
    """Some items may have no role, as the calls in OpenAI's Responses API do.

    >>> is_message_list([{"role": "user", "content": "Hi"}]), is_message_list([{"text": "Hi"}])
    (True, False)
    """
    return (
        isinstance(value, list) and all(type(item) is dict for item in value) and any(map(is_message, value))
    )


def is_only_a_message(value: Any) -> bool:
    """Whether a list that starts with `value` is one chat, and not records that have a column `role`.

    >>> [is_only_a_message({"role": role, "content": "Hi"}) for role in ("user", "chef")]
    [True, False]
    """
    if not is_message(value) or not value.keys() <= _MESSAGE_KEYS:
        return False
    return any(str(value.get(key)).lower() in _FIRST_ROLES for key in _ROLE_KEYS)
