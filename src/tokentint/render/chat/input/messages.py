"""Messages in the many ways that people write them, brought to one form."""

import json
import re
from typing import Any

from tokentint.render.chat.input.conversation import SYSTEM, Message, Parsed, RowError, Words
from tokentint.render.chat.input.json_fields import dump_json, kind_of, load_json
from tokentint.render.chat.input.tools import parse_calls

COLOUR_OF_ROLE = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "ipython": "tool",
    "environment": "tool",
}
"""The roles that reach a template, and the role of their tokens."""

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in COLOUR_OF_ROLE},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_FLAG_KEYS = ("weight", "loss", "loss_mask", "trainable", "train", "training")
_CALL_KEYS = ("tool_calls", "function_call")
_READ_KEYS = {"role", "from", "content", "value", *_CALL_KEYS, *_REASONING_KEYS, *_FLAG_KEYS}
_INLINE = re.compile(r"(\s*<think>\s*)(.*?)</think>(\s*)(.*)", re.DOTALL)


_PLAIN = {name: Message(role) for name, role in _ROLES.items() if name not in (*_CALL_ROLES, "observation")}


def parse_messages(items: Any, column: str, words: Words) -> Parsed:
    """A list of messages, or its JSON. `column` is for errors.

    >>> messages, texts = parse_messages([{"from": "gpt", "value": "<think>Hm.</think> 4"}], "chat", ())
    >>> messages[0].role, messages[0].tags, texts
    ('assistant', ('<think>', '</think> '), ['Hm.', '4'])
    """
    if type(items) is not list:
        items = load_json(items, f'"{column}"')
        if not isinstance(items, list | tuple):
            raise RowError("wrong type", f'"{column}" is {kind_of(items)}, and should be a list of messages.')
    messages: list[Message] = []
    texts: list[str] = []
    for number, item in enumerate(items, 1):
        try:  # A shortcut for the usual message, a role and a text. `_add_message` would give the same.
            if len(item) == 2:
                if "role" in item:
                    role, text = item["role"], item["content"]
                else:
                    role, text = item["from"], item["value"]
                message = _PLAIN[role]
                if type(text) is str and (message.role != "assistant" or "</think>" not in text):
                    messages.append(message)
                    texts.append(text)
                    continue
        except (KeyError, TypeError):
            pass
        _add_message(item, f'message {number} of "{column}"', words, messages, texts)
    return messages, texts


def _add_message(item: Any, where: str, words: Words, messages: list[Message], texts: list[str]) -> None:
    """Parse one message of any form, and add it to `messages` and `texts`. `where` is for errors."""
    if not isinstance(item, dict):
        raise RowError("wrong type", f"{where} is {kind_of(item)}, and should have a role and a content.")
    item = {key: value for key, value in item.items() if value is not None}
    name = item.get("role", item.get("from"))
    if name is None:
        keys = ", ".join(map(str, item)) or "nothing"
        raise RowError("missing role", f'{where} has no "role" or "from". It has {keys}.')
    name = str(name).strip().lower()
    if name not in _ROLES:
        raise RowError("unknown role", f"{where} has the role {name[:40]!r}. Use one of {', '.join(_ROLES)}.")
    role, value = _ROLES[name], item.get("content", item.get("value"))
    calls = parse_calls(item.get("tool_calls") or item.get("function_call") or [], where)
    if name in _CALL_ROLES and not calls:
        value, calls = None, parse_calls(value, where)
    if role == "tool" and _is_result(value):
        value = dump_json(value, where)
    content, reasoning, part_calls = _content(value, where)
    calls += part_calls
    stated = next((item[key] for key in _REASONING_KEYS if item.get(key)), "")
    if not isinstance(stated, str):
        raise RowError("wrong type", f"the reasoning of {where} is {kind_of(stated)}, and should be text.")
    reasoning = reasoning if stated == reasoning else stated + reasoning
    if role != "assistant" and (calls or reasoning):
        raise RowError("wrong role", f"{where} has tool calls or reasoning, but is not the assistant's.")
    if role != "assistant" and content is None:
        raise RowError("null field", f"{where} has no content, and a {role} message needs text there.")
    tags = None
    if role == "assistant" and content and not reasoning and (inline := _INLINE.fullmatch(content)):
        reasoning, content = inline[2].rstrip(), inline[4]
        tags = (inline[1], f"{inline[2][len(reasoning) :]}</think>{inline[3]}")
    if name == "observation":
        item = {**_answered_call(messages), **item}
    details = {key: value for key, value in item.items() if key not in _READ_KEYS and key in words}
    message = Message(
        role,
        has_content=content is not None,
        has_reasoning=bool(reasoning or tags),
        tags=tags,
        calls=dump_json(calls, where) if calls else "",
        details=dump_json(details, where) if details else "",
        use="train" if _trained(item, where) else "muted",
    )
    last = messages[-1] if messages else SYSTEM
    if name in _CALL_ROLES and (last.role, last.use) == (role, message.use) and not (content or reasoning):
        # ShareGPT gives each call an entry of its own, after what the assistant said with it.
        messages[-1] = last._replace(calls=dump_json(json.loads(last.calls or "[]") + calls, where))
        return
    messages.append(message)
    texts += [reasoning, content or ""] if message.has_reasoning else [content or ""]


def _answered_call(messages: list[Message]) -> dict[str, str]:
    """The name of the call that the next result answers: ShareGPT tells it only by their order."""
    for results, message in enumerate(reversed(messages)):
        if message.role != "tool":
            calls = json.loads(message.calls or "[]")
            return {"name": calls[results]["function"]["name"]} if results < len(calls) else {}
    return {}


def _is_result(value: Any) -> bool:
    """Whether a tool's content is a JSON value of its own, and not text or typed parts."""
    if not isinstance(value, list):
        return value is not None and not isinstance(value, str)
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in value]
    return not any(re.fullmatch(r"(input_|output_)?(text|image|audio|video)(_url)?", kind) for kind in kinds)


def _content(value: Any, where: str) -> tuple[str | None, str, list[Any]]:
    """The text, the reasoning and the tool calls in a message's content."""
    if value is None or isinstance(value, str):
        return value, "", []
    if not isinstance(value, list | dict):
        raise RowError("wrong type", f"the content of {where} is {kind_of(value)}, and should be text.")
    texts, thoughts, calls = [], [], []
    for part in value if isinstance(value, list) else [value]:
        part = part if isinstance(part, dict) else {"text": part}
        untyped = "text" if part.keys() & {"text", "value"} else next(iter(part), "text")
        kind = str(part.get("type") or untyped)
        keys = ("text", "value", kind, "content")
        body = next((part[key] for key in keys if part.get(key) is not None), None)
        has_part = f"{where} has a part of type {kind[:40]!r}"
        if kind in ("tool_call", "tool_use", "function_call"):
            calls += parse_calls(part if body is None else body, where)
        elif re.search("image|audio|video|file|document", kind):
            raise RowError("not text", f"{has_part}, and tokentint prepares only text.")
        elif kind not in ("text", "input_text", "output_text", "refusal", *_REASONING_KEYS):
            raise RowError("unknown part", f"{has_part}. The types are text, reasoning and tool_call.")
        elif not isinstance(body, str):
            raise RowError("wrong type", f'a part of {where} needs text under "text", not {kind_of(body)}.')
        elif kind in _REASONING_KEYS:
            thoughts.append(body)
        else:
            texts.append(body)
    return "".join(texts) if texts or not value else None, "".join(thoughts), calls


def _trained(item: dict[str, Any], where: str) -> bool:
    flags = {key: item[key] for key in _FLAG_KEYS if key in item}
    for key, flag in flags.items():
        if flag not in (0, 1):
            message = f'"{key}" in {where} is {flag!r:.40}, and must be 0, 1, true or false.'
            raise RowError("bad train flag", message)
    return all(flags.values())
