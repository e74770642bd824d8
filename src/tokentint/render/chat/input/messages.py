"""Messages in the many ways that people write them, brought to one form."""

import json
import re
from typing import Any, NamedTuple

from tokentint.core.notes import note
from tokentint.render.chat.input import formats, train_flags
from tokentint.render.chat.input.conversation import (
    SYSTEM,
    Item,
    Message,
    Parsed,
    PartedText,
    RowError,
    Words,
)
from tokentint.render.chat.input.json_fields import dump_json, kind_of, load_json, pack_json, without_nulls
from tokentint.render.chat.input.tools import order_of_results, parse_calls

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
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_ROLE_KEYS = ("role", "from", "author", "speaker", "type")
_CONTENT_KEYS = ("content", "value", "text", "message", "refusal")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
_READ_KEYS = {"role", "from", "content", "value", *_CALL_KEYS, *_REASONING_KEYS, *train_flags.FLAG_KEYS}
_OPENAI_KEYS = frozenset(["role", "content", "tool_calls", "tool_call_id", "name", *_REASONING_KEYS])
"""A message with no other keys has no flags. With text for its content, it is of no other format."""
_USUAL_CALL_KEYS = frozenset(["role", "content", "tool_calls"])
_MEDIA_KEYS = frozenset(["image", "images", "audio", "audios", "video", "videos"])
_INLINE = re.compile(r"(\s*<think>\s*)(.*?)</think>(\s*)(.*)", re.DOTALL)

PLAIN_MESSAGES = {
    name: Message(role) for name, role in _ROLES.items() if name not in (*_CALL_ROLES, "observation")
}
"""By its role as written, a message that has only text besides."""
REASONED_ANSWER = Message("assistant", has_reasoning=True)


class _Content(NamedTuple):
    text: str | None
    reasoning: str
    calls: list[Any]


def parse_messages(items: Any, column: str, words: Words, notes: list[str] | None = None) -> Parsed:
    """A list of messages, or its JSON. `column` is for errors, and warnings are added to `notes`.

    >>> messages, texts = parse_messages([{"from": "gpt", "value": "<think>Hm.</think> 4"}], "chat", ())
    >>> messages[0].role, messages[0].tags, texts
    ('assistant', ('<think>', '</think> '), ['Hm.', '4'])
    """
    if type(items) is not list:
        items = _as_list(items, column)
    messages: list[Message] = []
    texts: list[str] = []
    parser: _MessageParser | None = None
    for number, item in enumerate(items, 1):
        try:  # Shortcuts for the usual messages. The parser would give the same.
            if len(item) == 2:
                if "role" in item:
                    role, text = item["role"], item["content"]
                else:
                    role, text = item["from"], item["value"]
                message = PLAIN_MESSAGES[role]
                if type(text) is str and (
                    message.role != "assistant"
                    # One character is found ten times as fast as several.
                    or not (("<" in text and "</think>" in text) or (parser and parser.is_mid_answer))
                ):
                    messages.append(message)
                    texts.append(text)
                    continue
            elif len(item) == 3 and "reasoning_content" in item and not (parser and parser.is_mid_answer):
                reasoning, text = item["reasoning_content"], item["content"]
                if item["role"] == "assistant" and type(reasoning) is type(text) is str and reasoning:
                    messages.append(REASONED_ANSWER)
                    texts += reasoning, text
                    continue
        except (KeyError, TypeError):
            pass
        if parser is None:
            if all(isinstance(each, str) for each in items):
                return parse_messages(formats.turn_pairs.alternating(items), column, words, notes)
            parser = _MessageParser(messages, texts, words, [] if notes is None else notes)
        parser.add(item, f'message {number} of "{column}"')
    return messages, texts


def _as_list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str) and (transcript := formats.transcript.messages_in(value)):
        return transcript
    value = load_json(value, f'"{column}"')
    if isinstance(value, dict) and (by_column := formats.turn_pairs.from_parallel_lists(value)):
        return by_column
    if not isinstance(value, list | tuple):
        raise RowError("wrong type", f'"{column}" is {kind_of(value)}, and should be a list of messages.')
    return list(value)


class _MessageParser:
    """Parses messages of any form, and adds them to `messages` and `texts`. `where` is for errors."""

    def __init__(self, messages: list[Message], texts: list[str], words: Words, notes: list[str]) -> None:
        self._messages, self._texts, self._words, self._notes = messages, texts, words, notes
        self._calls: list[Any] = []
        """Those of the last message that had any, which is number `_caller`."""
        self._caller = -1
        self._results: list[Item] = []
        """The results that have followed it so far."""

    @property
    def is_mid_answer(self) -> bool:
        """Whether the last message is reasoning alone, which the Responses API gives an entry of its own."""
        last = self._messages[-1] if self._messages else SYSTEM
        return last.has_reasoning and not (last.has_content or last.calls)

    def _add_usual_call(self, item: Item, where: str) -> bool:
        """A shortcut for the usual call in an agent trace. Say whether it applied."""
        text = item["content"]
        is_plain = text is None or (type(text) is str and "</think>" not in text)
        if item["role"] != "assistant" or not (is_plain and item["tool_calls"]) or self.is_mid_answer:
            return False
        calls = parse_calls(item["tool_calls"], where)
        if calls:
            self._calls, self._caller, self._results = calls, len(self._messages), []
            self._messages.append(Message("assistant", text is not None, calls=pack_json(calls, where)))
            self._texts.append(text or "")
        return bool(calls)

    def add(self, item: Any, where: str) -> None:
        if type(item) is dict and item.keys() == _USUAL_CALL_KEYS and self._add_usual_call(item, where):
            return
        if isinstance(item, list | tuple) and len(item) == 2:
            item = {"user": item[0], "assistant": item[1]}
        if not isinstance(item, dict):
            raise RowError("wrong type", f"{where} is {kind_of(item)}, and should have a role and a content.")
        item = without_nulls(item)
        if item.keys() <= _OPENAI_KEYS and type(item.get("content", "")) is str:
            self._add_message(item, None, where)
            return
        if media := [key for key in item if key in _MEDIA_KEYS and item[key]]:
            raise RowError("not text", f'{where} has "{media[0]}", and tokentint prepares only text.')
        weight = train_flags.stated_weight(item, where)
        for each in formats.messages_of(item, where):
            inner_weight = None if each is item else train_flags.stated_weight(without_nulls(each), where)
            self._add_message(without_nulls(each), weight if inner_weight is None else inner_weight, where)

    def _add_message(self, item: Item, weight: float | None, where: str) -> None:
        name = _role_name(item, where)
        role = _ROLES[name]
        content, reasoning, calls = _content_of(item, name, where)
        tags = None
        if role != "assistant":
            if calls or reasoning:
                raise RowError(
                    "wrong role", f"{where} has tool calls or reasoning, but is not the assistant's."
                )
            if content is None:
                raise RowError(
                    "null field", f"{where} has no content, and a {role} message needs text there."
                )
            if weight:
                self._notes.append(note("prompt_flagged_trained"))
            content = str(content)  # Without its parts: none of it is trained.
        elif content and not reasoning and (inline := _INLINE.fullmatch(content)):
            end = inline.start(2) + len(inline[2].rstrip())
            tags = (inline[1], content[end : inline.start(4)])
            reasoning = train_flags.stretch_of(content, inline.start(2), end)
            content = train_flags.stretch_of(content, inline.start(4), len(content))
        texts = [reasoning, content or ""] if reasoning or tags else [content or ""]
        if PartedText in map(type, texts) and not calls and train_flags.is_all_untrained(texts):
            weight, texts = 0, [*map(str, texts)]
        if name == "observation":
            item = {**_answered_call(self._messages), **item}
        details = {key: value for key, value in item.items() if key not in _READ_KEYS and key in self._words}
        message = Message(
            role,
            has_content=content is not None,
            has_reasoning=len(texts) == 2,
            tags=tags,
            calls=pack_json(calls, where) if calls else "",
            details=pack_json(details, where) if details else "",
            use="muted" if weight == 0 else "train",
            weight=weight or 1,
        )
        last = self._messages[-1] if self._messages else SYSTEM
        continues_answer = (last.role, last.use) == (role, message.use) and role == "assistant"
        if continues_answer and name in _CALL_ROLES and not (content or reasoning):
            # ShareGPT and the Responses API give each call an entry of its own.
            _require_same_weight(last, message, where)
            calls = json.loads(last.calls or "[]") + calls
            self._messages[-1] = last._replace(calls=pack_json(calls, where))
        elif continues_answer and self.is_mid_answer and not tags:
            _require_same_weight(last, message, where)
            self._messages[-1] = message._replace(has_reasoning=True)
            self._texts[-2:] = [
                f"{self._texts[-2]}\n\n{reasoning}" if reasoning else self._texts[-2],
                texts[-1],
            ]
        else:
            self._messages.append(message)
            self._texts += texts
        if calls:
            self._calls, self._caller, self._results = calls, len(self._messages) - 1, []
        elif len(self._calls) > 1 and COLOUR_OF_ROLE[role] == "tool":
            self._place_result(item)

    def _place_result(self, result: Item) -> None:
        """Keep the results of several calls in the order of those calls."""
        self._results.append(result)
        count = len(self._results)
        if count > 1 and self._caller + count == len(self._messages) - 1:
            order = order_of_results(self._calls, self._results)
            self._messages[-count:] = [self._messages[at - count] for at in order]
            self._texts[-count:] = [self._texts[at - count] for at in order]
            self._results = [self._results[at] for at in order]


def _require_same_weight(start: Message, rest: Message, where: str) -> None:
    if start.weight != rest.weight:
        raise RowError(
            "bad train flag",
            f"{where} has the weight {rest.weight}, and continues an answer of weight {start.weight}.",
            " Give them the same weight.",
        )


def _role_name(item: Item, where: str) -> str:
    for key in _ROLE_KEYS:
        if key in item:
            name = str(item[key]).strip().lower()
            if name not in _ROLES:
                message = f"{where} has the {'role' if key == 'from' else key} {name[:40]!r}."
                raise RowError("unknown role", f"{message} Use one of {', '.join(_ROLES)}.")
            return name
    keys = ", ".join(map(str, item)) or "nothing"
    raise RowError("missing role", f'{where} has no "role" or "from". It has {keys}.')


def _content_of(item: Item, role_name: str, where: str) -> _Content:
    """A message's text, reasoning and calls, from its keys and from the parts of its content."""
    value = (
        item["content"]
        if "content" in item
        else next((item[key] for key in _CONTENT_KEYS if key in item), None)
    )
    calls = item.get("tool_calls") or item.get("function_call")
    calls = parse_calls(calls, where) if calls else []
    if role_name in _CALL_ROLES and not calls:
        value, calls = None, parse_calls(value, where)
    if _ROLES[role_name] == "tool" and _is_result(value):
        value = dump_json(value, where)
    text, reasoning, part_calls = _parts(value, where)
    if item.get("train_detail"):
        text = train_flags.with_train_detail(text or "", load_json(item["train_detail"], where), where)
    stated = item.get("reasoning_content") or item.get("thinking") or item.get("reasoning") or ""
    if not isinstance(stated, str):
        raise RowError("wrong type", f"the reasoning of {where} is {kind_of(stated)}, and should be text.")
    if stated and stated != reasoning:
        more = reasoning.parts if isinstance(reasoning, PartedText) else [(reasoning, "plain")]
        reasoning = train_flags.joined(
            [(stated, True), *((part, kind != "untrained") for part, kind in more)]
        )
    return _Content(text, reasoning, calls + part_calls)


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


def _parts(value: Any, where: str) -> _Content:
    """The text, the reasoning and the tool calls in a message's content."""
    if value is None or isinstance(value, str):
        return _Content(value, "", [])
    if not isinstance(value, list | dict):
        raise RowError("wrong type", f"the content of {where} is {kind_of(value)}, and should be text.")
    texts, thoughts, calls = [], [], []
    for part in value if isinstance(value, list) else [value]:
        part = without_nulls(part) if isinstance(part, dict) else {"text": part}
        untyped = "text" if part.keys() & {"text", "value"} else next(iter(part), "text")
        kind = str(part.get("type") or untyped)
        body = next((part[key] for key in ("text", "value", kind, "content") if key in part), None)
        has_part = f"{where} has a part of type {kind[:40]!r}"
        trained = train_flags.is_part_trained(part, where)
        if kind in ("tool_call", "tool_use", "function_call"):
            if not trained:
                raise RowError("bad train flag", f"{has_part} with a flag. Put the flag on its message.")
            calls += parse_calls(part if body is None else body, where)
        elif re.search("image|audio|video|file|document|inline_?data", kind, re.IGNORECASE):
            raise RowError("not text", f"{has_part}, and tokentint prepares only text.")
        elif kind not in ("text", "input_text", "output_text", "refusal", *_REASONING_KEYS):
            raise RowError("unknown part", f"{has_part}. The types are text, reasoning and tool_call.")
        elif not isinstance(body, str):
            raise RowError("wrong type", f'a part of {where} needs text under "text", not {kind_of(body)}.')
        elif kind in _REASONING_KEYS:
            thoughts.append((body, trained))
        else:
            texts.append((body, trained))
    return _Content(
        train_flags.joined(texts) if texts or not value else None, train_flags.joined(thoughts), calls
    )
