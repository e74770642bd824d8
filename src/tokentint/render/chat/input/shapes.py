"""The shapes in which records hold a conversation or a preference pair. Each record decides for itself."""

from collections.abc import Container, Iterator
from itertools import takewhile
from typing import Any, Literal

from tokentint.core.records import MISSING, Records
from tokentint.errors import SettingError
from tokentint.render.chat.input.messages import (
    SYSTEM,
    Conversation,
    Message,
    Parsed,
    RowError,
    dump_json,
    kind_of,
    load_json,
    parse_messages,
    parse_tools,
)

_SHARED = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system",),
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs",),
    "prompt": ("prompt", "inputs", "question"),
    "instruction": ("instruction",),
    "input": ("input",),
    "history": ("history",),
}
CHAT_FIELDS = {
    **_SHARED,
    "output": ("output",),
    "completion": ("completion", "targets", "response", "answer"),
    "label": ("label",),
}
PAIR_FIELDS = {
    **_SHARED,
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
"""The columns that each field is looked for in, in order."""

_LABELS = {"true": "true", "1": "true", "false": "false", "0": "false", "1.0": "true", "0.0": "false"}

Row = dict[str, tuple[str, Any]]
"""For each field that a record has, the column's name and its value."""


def looks_like(record: dict[str, Any]) -> Literal["chat", "preference"] | None:
    """The recipe for a record that needs a chat template, or None.

    >>> looks_like({"Conversations": []}), looks_like({"chosen": "a", "rejected": "b"})
    ('chat', 'preference')
    >>> looks_like({"prompt": "2+2?", "completion": "4"}) is None
    True
    """
    values = {str(key).strip().lower(): value for key, value in record.items()}
    if all(values.keys() & PAIR_FIELDS[side] for side in ("chosen", "rejected")):
        return "preference"
    if values.keys() & set(_SHARED["messages"]):
        return "chat"
    return "chat" if any(_as_messages(values.get(key)) for key in ("prompt", "completion")) else None


def columns_of(known: dict[str, tuple[str, ...]], fields: dict[str, str]) -> dict[str, tuple[str, ...]]:
    """`known` after `--field`. A column that the user gives to one field is taken from the others."""
    fields = {
        next((name for name, usual in known.items() if given in usual), given): column
        for given, column in fields.items()
    }
    for name in fields.keys() - known.keys():
        raise SettingError(f"--field {name}: this recipe has no such field. It has {', '.join(known)}.")
    if "messages" not in fields and fields.keys() & {"prompt", "instruction"} and "chosen" not in known:
        known = {**known, "messages": ()}
    return {
        name: (fields[name],) if name in fields else tuple(c for c in usual if c not in fields.values())
        for name, usual in known.items()
    }


def rows_of(records: Records, columns: dict[str, tuple[str, ...]]) -> Iterator[Row]:
    """Each record's fields. A null counts as absent: tables that mix shapes are full of them."""
    present = [
        (name, column, records.columns[column])
        for name, candidates in columns.items()
        for column in reversed(candidates)
        if records.columns[column].count(MISSING) < records.count
    ]
    for at in range(records.count):
        row: Row = {}
        for name, column, values in present:
            value = values[at]
            if value is not MISSING and value is not None and (value != "" or name not in row):
                row[name] = (column, value)
        yield row


class MissingFieldError(Exception):
    """A record has none of the shapes. The argument is the field that it lacks."""


def _as_messages(value: Any) -> list[Any] | None:
    """A value that holds messages, as a list; None for ordinary text."""
    if isinstance(value, str):
        if not value.startswith(("[", "{")) or ('"role"' not in value and '"from"' not in value):
            return None
        try:
            value = load_json(value, "")
        except RowError:
            return None
        items = value if isinstance(value, list) else [value]
        keys = ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"})
        is_chat = all(isinstance(item, dict) and any(pair <= item.keys() for pair in keys) for item in items)
        return items if is_chat else None
    items = value if isinstance(value, list) else [value]
    return items if items and isinstance(items[0], dict) else None


def _text(row: Row, name: str) -> str:
    column, value = row.get(name, ("", ""))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise RowError("wrong type", f'"{column}" is {kind_of(value)}, and should be text.')
    return value


def _side(row: Row, name: str, role: str, words: Container[str]) -> Parsed:
    """A field that holds either messages or the text of one."""
    if name not in row:
        raise MissingFieldError(name)
    column, value = row[name]
    return parse_messages(_as_messages(value) or [{"role": role, "content": _text(row, name)}], column, words)


def _prompt(row: Row, words: Container[str]) -> Parsed | None:
    """What comes before the answer, in a record that keeps the two apart."""
    if "instruction" in row and (row["instruction"][1] != "" or "prompt" not in row):
        asked = "\n\n".join(filter(None, (_text(row, "instruction"), _text(row, "input"))))
        messages, texts = [Message("user")], [asked]
    elif "prompt" in row or "input" in row:
        messages, texts = _side(row, "prompt" if "prompt" in row else "input", "user", words)
    else:
        return None
    messages = _as_prompt(messages)
    if "history" in row and row["history"][1]:
        column, history = row["history"]
        history = load_json(history, f'"{column}"')
        if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
            roles = ("user", "assistant")
            history = [
                {"role": r, "content": t} for pair in history for r, t in zip(roles, pair, strict=True)
            ]
        earlier, earlier_texts = parse_messages(history, column, words)
        # A prompt's system messages open the conversation. They have no reasoning, so one text each.
        at = len(list(takewhile(lambda message: message.role in ("system", "developer"), messages)))
        return messages[:at] + earlier + messages[at:], texts[:at] + earlier_texts + texts[at:]
    return messages, texts


def _as_prompt(messages: list[Message]) -> list[Message]:
    return [m._replace(use="prompt") if (m.role, m.use) == ("assistant", "train") else m for m in messages]


def _finish(row: Row, messages: list[Message], texts: list[str], system: str | None) -> Conversation:
    if len(row) == 1 and system is None:
        return Conversation(tuple(messages), texts)
    own, added = _text(row, "system"), 0
    if messages and messages[0].role in ("system", "developer"):
        if own and own != texts[0]:
            raise RowError(
                "two system messages",
                f'"{row["system"][0]}" differs from the system message. Keep one of them.',
            )
    elif own or system is not None:
        messages, texts, added = [SYSTEM, *messages], [own or system or "", *texts], 1
    tools = parse_tools(row["tools"][1], row["tools"][0]) if "tools" in row else ""
    column, variables = row.get("variables", ("", None))
    variables = load_json(variables or {}, f'"{column}"')
    if not isinstance(variables, dict):
        raise RowError("wrong type", f'"{column}" is {kind_of(variables)}, and should be an object.')
    variables = {name: value for name, value in variables.items() if value is not None}
    return Conversation(
        tuple(messages), texts, tools, dump_json(variables, column) if variables else "", added
    )


def conversation_of(row: Row, system: str | None, words: Container[str], need_answer: bool) -> Conversation:
    if "messages" in row and (row["messages"][1] != "" or not row.keys() & {"prompt", "instruction"}):
        column, items = row["messages"]
        messages, texts = parse_messages(items, column, words)
        if len(row) == 1 or (messages and messages[-1].role == "assistant"):
            return _finish(row, messages, texts, system)
        prompt: Parsed | None = (messages, texts)
        need_answer = False
    else:
        prompt = _prompt(row, words)
    if prompt is None:
        raise MissingFieldError("messages")
    answers = [name for name in ("output", "completion") if name in row]
    answers.sort(key=lambda name: row[name][1] == "")
    if not need_answer and (not answers or row[answers[0]][1] == ""):
        return _finish(row, *prompt, system)
    usual = "output" if "instruction" in row else "completion"
    messages, texts = _side(row, answers[0] if answers else usual, "assistant", words)
    return _finish(row, prompt[0] + messages, prompt[1] + texts, system)


def label_of(row: Row) -> str | None:
    """A record's boolean label; or "" for another kind, such as a topic; or None if it has none."""
    value = row["label"][1] if "label" in row else ""
    return None if value == "" else _LABELS.get(str(value).strip().lower(), "")


def pair_of(row: Row, system: str | None, words: Container[str]) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation, with only what follows their prompt to be trained."""
    if "input" in row and "instruction" not in row:
        column, value = row["input"]
        if isinstance(value, str) and value.startswith("{") and '"messages"' in value:
            value = load_json(value, f'"{column}"')
        if isinstance(value, dict) and "messages" in value:  # OpenAI's form
            row = {**row, **{name: (column, value[name]) for name in ("messages", "tools") if name in value}}
    sides = [_side(row, name, "assistant", words) for name in ("chosen", "rejected")]
    if all(messages[0].role != "assistant" for messages, _ in sides):
        prompt, sides = _shared_start(*sides)
    elif "messages" in row:
        prompt = parse_messages(row["messages"][1], row["messages"][0], words)
    elif (found := _prompt(row, words)) is not None:
        prompt = found
    else:
        raise MissingFieldError("prompt")
    if not prompt[0]:
        raise RowError("no shared prompt", "the chosen and rejected conversations differ from their start.")
    if prompt[0][-1].role == "assistant" and "messages" in row and prompt[1][-1] == sides[0][1][-1]:
        # Some sets keep a copy of the chosen answer at the end of `messages`.
        prompt = prompt[0][:-1], prompt[1][: -1 - prompt[0][-1].has_reasoning]
    chosen, rejected = (_finish(row, _as_prompt(prompt[0]) + m, prompt[1] + t, system) for m, t in sides)
    return chosen, rejected


def _shared_start(chosen: Parsed, rejected: Parsed) -> tuple[Parsed, list[Parsed]]:
    count = used = 0
    for one, other in zip(chosen[0][:-1], rejected[0][:-1], strict=False):
        end = used + 1 + one.has_reasoning
        if one != other or chosen[1][used:end] != rejected[1][used:end]:
            break
        count, used = count + 1, end
    rests = [(messages[count:], texts[used:]) for messages, texts in (chosen, rejected)]
    if any(messages[0].role != "assistant" for messages, _ in rests):
        raise RowError(
            "no shared prompt",
            f"the chosen and rejected conversations differ in message {count + 1}, a prompt.",
        )
    return (chosen[0][:count], chosen[1][:used]), rests


def without_answer(conversation: Conversation) -> tuple[Conversation, str | None]:
    """The prompt for a conversation's closing assistant message, and that message's text if there is one."""
    messages, texts, reference = list(conversation.messages), conversation.texts, None
    if messages and messages[-1].role == "assistant":
        answer = messages.pop()
        reference = "\n".join(filter(None, (texts[-1], answer.calls)))
        texts = texts[: -1 - answer.has_reasoning]
    if len(messages) <= conversation.added:
        raise RowError("no prompt", "the conversation has no message to answer.")
    return conversation._replace(messages=tuple(_as_prompt(messages)), texts=texts), reference
