"""Messages in the many ways that people write them, brought to one form."""

import json
import re
from collections.abc import Container
from typing import Any, Literal, NamedTuple

import msgspec

from tokentint.core import limits
from tokentint.core.records import Problem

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
_READ_KEYS = {
    "role",
    "from",
    "content",
    "value",
    "tool_calls",
    "function_call",
    *_REASONING_KEYS,
    *_FLAG_KEYS,
}
_INLINE = re.compile(r"(\s*<think>\s*)(.*?)</think>(\s*)(.*)", re.DOTALL)


class RowError(Exception):
    """A record that gives no example."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.problem = Problem(reason, message)


class Message(NamedTuple):
    """A message without its content and reasoning, which are kept apart so that shapes repeat."""

    role: str
    has_content: bool = True
    """False for a null or absent content; its text is then empty."""
    has_reasoning: bool = False
    tags: tuple[str, str] | None = None
    """For reasoning written inline, what stood before it and between it and the content."""
    calls: str = ""
    """The tool calls as JSON, in OpenAI's form but with objects for arguments."""
    details: str = ""
    """Other keys that the template may read, as JSON."""
    use: Literal["train", "muted", "prompt"] = "train"


class Conversation(NamedTuple):
    messages: tuple[Message, ...]
    texts: list[str]
    """For each message, its reasoning if it has any, and then its content."""
    tools: str = ""
    """As JSON, like `variables`."""
    variables: str = ""
    added: int = 0
    """How many messages were put before the record's own, which errors do not count."""


Parsed = tuple[list[Message], list[str]]
_PLAIN = {name: Message(role) for name, role in _ROLES.items() if name not in (*_CALL_ROLES, "observation")}
SYSTEM = _PLAIN["system"]


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", str: "text", list: "a list", dict: "an object", bool: "true or false"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def load_json(value: Any, where: str) -> Any:
    """A value that may have been saved as JSON text, as tables and OpenAI's API do."""
    if not isinstance(value, str):
        return value
    try:
        level = [loaded := msgspec.json.decode(value)]
    except (msgspec.DecodeError, RecursionError) as error:
        raise RowError("bad JSON", f"{where} should hold JSON, but does not: {error}.") from None
    for _ in range(limits.NESTING):
        level = [v for v in level if isinstance(v, list | dict)]
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
        if not level:
            return loaded
    raise RowError("too deep", f"{where} is nested more than {limits.NESTING} deep.")


def dump_json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError("wrong type", f"{where} cannot be written as JSON: {error}.") from None


def parse_messages(items: Any, column: str, words: Container[str]) -> Parsed:
    """A list of messages. `words` are those in the template: other keys of a message cannot matter.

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
        try:
            if len(item) == 2:
                role, text = (
                    (item["role"], item["content"]) if "role" in item else (item["from"], item["value"])
                )
                message = _PLAIN[role]
                if type(text) is str and (message.role != "assistant" or "</think>" not in text):
                    messages.append(message)
                    texts.append(text)
                    continue
        except (KeyError, TypeError):
            pass
        _add(item, f'message {number} of "{column}"', words, messages, texts)
    return messages, texts


def _add(item: Any, where: str, words: Container[str], messages: list[Message], texts: list[str]) -> None:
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
    calls = _calls(item.get("tool_calls") or item.get("function_call") or [], where)
    if name in _CALL_ROLES and not calls:
        value, calls = None, _calls(value, where)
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
        body = next(
            (part[key] for key in ("text", "value", kind, "content") if part.get(key) is not None), None
        )
        if kind in ("tool_call", "tool_use", "function_call"):
            calls += _calls(part if body is None else body, where)
        elif re.search("image|audio|video|file|document", kind):
            raise RowError(
                "not text", f"{where} has a part of type {kind[:40]!r}, and tokentint prepares only text."
            )
        elif kind not in ("text", "input_text", "output_text", "refusal", *_REASONING_KEYS):
            raise RowError(
                "unknown part",
                f"{where} has a part of type {kind[:40]!r}. The types are text, reasoning and tool_call.",
            )
        elif not isinstance(body, str):
            raise RowError("wrong type", f'a part of {where} needs text under "text", not {kind_of(body)}.')
        elif kind in _REASONING_KEYS:
            thoughts.append(body)
        else:
            texts.append(body)
    return "".join(texts) if texts or not value else None, "".join(thoughts), calls


def _calls(value: Any, where: str) -> list[Any]:
    value = load_json(value, f"the tool call in {where}")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if (
            not isinstance(function, dict)
            or not isinstance(function.get("name"), str)
            or not function["name"]
        ):
            raise RowError("bad tool call", f'a tool call in {where} has no "name".')
        keys = ("arguments", "parameters", "input", "args")
        arguments: Any = next((function[key] for key in keys if function.get(key) not in (None, "")), {})
        for _ in range(2):  # Some exports encode them twice.
            arguments = load_json(arguments, f'"arguments" of the tool call in {where}')
        if not isinstance(arguments, dict):
            raise RowError(
                "bad tool call",
                f"the arguments in {where} are {kind_of(arguments)}, and should be an object.",
            )
        known = {"id": call["id"]} if call.get("id") is not None else {}
        calls.append(
            {**known, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _trained(item: dict[str, Any], where: str) -> bool:
    flags = {key: item[key] for key in _FLAG_KEYS if key in item}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise RowError(
                "bad train flag", f'"{key}" in {where} is {flag!r:.40}, and must be 0, 1, true or false.'
            )
    return all(flags.values())


def parse_tools(value: Any, column: str) -> str:
    """Tool definitions as JSON, each in OpenAI's wrapper; or nothing, if there are none."""
    tools = load_json(value, f'"{column}"') if not isinstance(value, str) or value.strip() else None
    if not tools:
        return ""
    tools = [
        load_json(tool, f'a tool in "{column}"') for tool in (tools if isinstance(tools, list) else [tools])
    ]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("wrong type", f'"{column}" should be a list of objects, one for each tool.')
    wrapped = [{"type": "function", "function": t} if "name" in t and "type" not in t else t for t in tools]
    return dump_json(wrapped, f'"{column}"')
