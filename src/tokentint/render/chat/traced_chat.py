"""One conversation as a template sees it, and the skeletons that the template writes for parts of it."""

import datetime
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tokentint.render.chat.input.messages import Conversation, Message
from tokentint.render.chat.tracing.sandbox import compile_template
from tokentint.render.chat.tracing.strings import plain
from tokentint.render.chat.tracing.trace import SLOT, Slot, Source, Trace, UntraceableError, skeleton_of

Null = Literal["absent", "empty", "none"]
"""How a message with tool calls and no content shows that."""

_ALL_TOOLS = Source(-1, "tools")


@dataclass(frozen=True)
class Form:
    """A template, and the way in which it wants its messages."""

    source: str
    variables: dict[str, Any]
    date: datetime.date
    needs_tools: bool = False
    """It renders nothing without tools, as some `tool_use` templates do."""
    parts: bool = False
    """Content goes as a list of typed parts, not as text."""
    text_arguments: bool = False
    null_content: Null = "absent"
    empty_as_null: bool = False
    """An empty content beside tool calls must be given as `null_content` too."""
    reasoning: Literal["field", "part"] = "field"
    keep_inline: bool = True
    """Reasoning between `<think>` tags stays in the content."""


class Draft:
    """One render, as a skeleton without empty slots."""

    def __init__(self, trace: Trace, skeleton: str) -> None:
        parts = SLOT.split(skeleton)
        parts[1::2] = [code if trace.filled(code) else "" for code in parts[1::2]]
        self.trace, self.text = trace, "".join(parts)

    @cached_property
    def slots(self) -> list[tuple[int, Slot]]:
        """Each slot and its position."""
        return [(match.start(), self.trace.slots[match[0]]) for match in SLOT.finditer(self.text)]

    @cached_property
    def firsts(self) -> dict[int, int]:
        """For each message that is written, the index in `slots` of its first."""
        return {slot.source.message: at for at, (_, slot) in reversed(list(enumerate(self.slots)))}

    def after(self, index: int) -> int:
        """Where the text that follows `slots[index]` starts; for -1, the start."""
        return self.slots[index][0] + 1 if index >= 0 else 0

    def before(self, index: int) -> int:
        """Where the text that precedes `slots[index]` ends; past the last, the end."""
        return self.slots[index][0] if index < len(self.slots) else len(self.text)


class Script:
    """Renders any selection of a conversation's messages, all under one trace."""

    def __init__(self, form: Form, conversation: Conversation) -> None:
        self.form, self.conversation, self.messages = form, conversation, conversation.messages
        self.template = compile_template(form.source)
        self.trace = Trace()
        self.needed: dict[int, list[Slot]] = {at: [] for at in range(-1, len(self.messages))}
        """For each message, and -1 for the tools, what must reach an example."""
        self._chars = sum(map(len, conversation.texts)) + len(conversation.tools)
        self._chars += sum(len(message.calls) + len(message.details) for message in self.messages)
        texts = iter(conversation.texts)
        for at, message in enumerate(self.messages):
            if message.has_reasoning:
                self.needed[at].append(self.trace.variable(next(texts), Source(at, "reasoning")))
            self.needed[at].append(self.trace.variable(next(texts), Source(at, "content")))
        self._inputs = [self._message(at, message) for at, message in enumerate(self.messages)]
        self._variables: dict[str, Any] = {"documents": None, **form.variables, "tools": None}
        for name, value in json.loads(conversation.variables or "{}").items():
            self._variables[name] = self._data(value, Source(-1, "detail"))[0]
        if conversation.tools:
            definitions = enumerate(json.loads(conversation.tools), 1)
            tools = [self._data(tool, Source(-1, "tools", number)) for number, tool in definitions]
            self.needed[-1] = [slot for _, slot in tools]
            self._variables["tools"] = listed = [tool for tool, _ in tools]
            self.trace.containers[id(listed)] = self.trace.fixed("...", _ALL_TOOLS)

    def _data(self, value: Any, source: Source) -> tuple[Any, Slot]:
        """A JSON value with every string traced, and the slot that stands for all of it."""
        if isinstance(value, str):
            slot = self.trace.fixed(value, source)
            return self.trace.text(slot), slot
        if not isinstance(value, list | dict) or not value:
            return value, Slot("", "", source, -1, [()])
        items = [self._data(item, source) for item in (value.values() if isinstance(value, dict) else value)]
        copy: Any = [item for item, _ in items]
        if isinstance(value, dict):
            copy = {self._data(key, source)[0]: item for key, item in zip(value, copy, strict=True)}
        slot = self.trace.containers[id(copy)] = self.trace.fixed("...", source)
        slot.heirs.append(tuple(heir for _, heir in items))
        return copy, slot

    def _message(self, at: int, message: Message) -> dict[str, Any]:
        form = self.form
        *thoughts, content = (self.trace.text(slot) for slot in self.needed[at])
        result: dict[str, Any] = {"role": message.role}
        parts = []
        if message.tags and form.keep_inline:
            content = message.tags[0] + thoughts[0] + message.tags[1] + content
        elif thoughts and form.reasoning == "part":
            parts.append({"type": "thinking", "thinking": thoughts[0]})
        elif thoughts:
            result.update(reasoning_content=thoughts[0], thinking=thoughts[0], reasoning=thoughts[0])
        if message.has_content and not (message.calls and form.empty_as_null and not content):
            parts.append({"type": "text", "text": content})
            result["content"] = parts if form.parts or len(parts) > 1 else content
        elif parts:
            result["content"] = parts
        elif form.null_content != "absent" or not message.calls:
            nothing: Any = [] if form.parts else ""
            result["content"] = None if form.null_content == "none" and message.calls else nothing
        if message.calls:
            result["tool_calls"] = [
                self._call(at, n, call) for n, call in enumerate(json.loads(message.calls))
            ]
        for key, value in json.loads(message.details or "{}").items():
            result[key] = self._data(value, Source(at, "detail"))[0]
        return result

    def _call(self, at: int, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments, any_arguments = function["arguments"], bool(function["arguments"])
        if self.form.text_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function["name"], name_slot = self._data(function["name"], Source(at, "call", number))
        function["arguments"], slot = self._data(arguments, Source(at, "arguments", number))
        self.needed[at] += [name_slot, slot] if any_arguments else [name_slot]
        if "id" in call:
            call["id"] = self._data(call["id"], Source(at, "detail"))[0]
        return call

    def _run(self, inputs: Sequence[Any], variables: dict[str, Any], prompt: bool) -> str:
        variables = {**variables, "messages": inputs, "add_generation_prompt": prompt}
        return self.template.render(variables, self.form.date, self._chars)

    def draft(self, chosen: Iterable[int], prompt: bool = False, verify: bool = False) -> Draft:
        """Render these messages. With `verify`, render them untraced too, and insist on the same text."""
        inputs = [self._inputs[at] for at in chosen]
        skeleton = skeleton_of(self._run(inputs, self._variables, prompt))
        if not self.trace.slots.keys() >= set(SLOT.findall(skeleton)):
            raise UntraceableError("it writes a character that Unicode has not assigned")
        if verify:
            untraced = self._run(_untraced(inputs), _untraced(self._variables), prompt)
            if self.trace.fill(skeleton) != untraced:
                raise UntraceableError("its output changes when the record's text is traced")
        return Draft(self.trace, skeleton)

    def lost(self, message: int, written: Iterable[Slot]) -> list[Source]:
        """The parts of a message that these slots do not hold."""
        if not isinstance(written, Written):
            written = Written(written)
        return [slot.source for slot in self.needed[message] if not self._kept(slot, written)]

    def _kept(self, slot: Slot, written: "Written") -> bool:
        if slot.source.kind == "tools":  # Templates rightly leave out parts of a schema.
            return slot.source in written.sources or _ALL_TOOLS in written.sources
        if slot.source.kind == "arguments" and slot.source not in written.sources:
            return False
        return self.trace.kept(slot, written.codes)


class Written(list[Slot]):
    """Some slots, indexed for `Script.lost`."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        super().__init__(slots)
        self.codes = {slot.code for slot in self}
        self.sources = {slot.source for slot in self}


def _untraced(value: Any) -> Any:
    if isinstance(value, dict):
        return {_untraced(key): _untraced(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untraced(item) for item in value]
    return plain(value) if isinstance(value, str) else value
