"""The shapes in which records hold a conversation or a preference pair. Each record decides for itself.

To read another column name, add it to `CHAT_FIELDS` or `PAIR_FIELDS`. To read another way of writing a
prompt, add a function to `_PROMPT_SHAPES`. Another way of writing one message belongs in `messages`.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, Literal

from tokentint.core.records import MISSING, Records
from tokentint.errors import SettingError
from tokentint.render.chat.input.conversation import SYSTEM, Conversation, Message, Parsed, RowError, Words
from tokentint.render.chat.input.json_fields import dump_json, kind_of, load_json
from tokentint.render.chat.input.messages import parse_messages
from tokentint.render.chat.input.tools import parse_tools
from tokentint.wording import option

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

FieldColumns = dict[str, tuple[str, ...]]
"""For each field, the columns that may hold it."""
RecordFields = dict[str, tuple[str, Any]]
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


def columns_of(known: FieldColumns, fields: dict[str, str]) -> FieldColumns:
    """`known` after the `fields` setting. A column that is given to one field is taken from the others."""
    fields = {
        next((name for name, usual in known.items() if given in usual), given): column
        for given, column in fields.items()
    }
    for name in fields.keys() - known.keys():
        message = f"{option('fields', {name: fields[name]})}: this recipe has no such field."
        raise SettingError(f"{message} It has {', '.join(known)}.", code="unknown_field", name=name)
    if "messages" not in fields and fields.keys() & {"prompt", "instruction"} and "chosen" not in known:
        known = {**known, "messages": ()}
    return {
        name: (fields[name],)
        if name in fields
        else tuple(column for column in usual if column not in fields.values())
        for name, usual in known.items()
    }


def rows_of(records: Records, columns: FieldColumns) -> Iterator[RecordFields]:
    """Each record's fields. A null counts as absent: tables that mix shapes are full of them."""
    present = [
        (name, column, records.columns[column])
        for name, candidates in columns.items()
        for column in reversed(candidates)
        if records.columns[column].count(MISSING) < records.count
    ]
    for at in range(records.count):
        row: RecordFields = {}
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


def _text(row: RecordFields, name: str) -> str:
    column, value = row.get(name, ("", ""))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise RowError("wrong type", f'"{column}" is {kind_of(value)}, and should be text.')
    return value


def _text_or_messages(row: RecordFields, name: str, role: str, words: Words) -> Parsed:
    """A field that holds either messages or the text of one."""
    if name not in row:
        raise MissingFieldError(name)
    column, value = row[name]
    return parse_messages(_as_messages(value) or [{"role": role, "content": _text(row, name)}], column, words)


def _alpaca_prompt(row: RecordFields, words: Words) -> Parsed | None:
    """`instruction`, and `input` after a blank line."""
    if "instruction" not in row or (row["instruction"][1] == "" and "prompt" in row):
        return None
    return [Message("user")], ["\n\n".join(filter(None, (_text(row, "instruction"), _text(row, "input"))))]


def _single_field_prompt(row: RecordFields, words: Words) -> Parsed | None:
    """`prompt`, or else `input`, as text or as messages."""
    name = "prompt" if "prompt" in row else "input"
    return _text_or_messages(row, name, "user", words) if name in row else None


_PROMPT_SHAPES = (_alpaca_prompt, _single_field_prompt)
"""Tried in order. Each gives None for a record of another shape."""


def _prompt(row: RecordFields, words: Words, missing_field: str) -> Parsed:
    """What comes before the answer, in a record that keeps the two apart."""
    for read_shape in _PROMPT_SHAPES:
        if prompt := read_shape(row, words):
            return _with_history(row, _as_prompt(prompt[0]), prompt[1], words)
    raise MissingFieldError(missing_field)


def _with_history(row: RecordFields, messages: list[Message], texts: list[str], words: Words) -> Parsed:
    """A prompt with the record's `history`, which is messages or `[question, answer]` pairs."""
    column, history = row.get("history", ("", None))
    if not history:
        return messages, texts
    history = load_json(history, f'"{column}"')
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
        history = [{"role": role, "content": text} for role, text in turns]
    earlier, earlier_texts = parse_messages(history, column, words)
    # A prompt's system messages open the conversation. They have no reasoning, so one text each.
    at = len(list(takewhile(lambda message: message.role in ("system", "developer"), messages)))
    return messages[:at] + earlier + messages[at:], texts[:at] + earlier_texts + texts[at:]


def _as_prompt(messages: list[Message]) -> list[Message]:
    """The same messages, with none of them trained."""
    return [message._replace(use="prompt") if message.is_trained else message for message in messages]


def _with_system_and_tools(
    row: RecordFields, messages: list[Message], texts: list[str], system: str | None
) -> Conversation:
    """The finished conversation. `system` is for a record that has no system message of its own."""
    if len(row) == 1 and system is None:
        return Conversation(tuple(messages), texts)
    system_field, added = _text(row, "system"), 0
    if messages and messages[0].role in ("system", "developer"):
        if system_field and system_field != texts[0]:
            message = f'"{row["system"][0]}" differs from the system message. Keep one of them.'
            raise RowError("two system messages", message)
    elif system_field or system is not None:
        messages, texts, added = [SYSTEM, *messages], [system_field or system or "", *texts], 1
    tools = parse_tools(row["tools"][1], row["tools"][0]) if "tools" in row else ""
    column, variables = row.get("variables", ("", None))
    variables = load_json(variables or {}, f'"{column}"')
    if not isinstance(variables, dict):
        raise RowError("wrong type", f'"{column}" is {kind_of(variables)}, and should be an object.')
    variables = {name: value for name, value in variables.items() if value is not None}
    as_json = dump_json(variables, column) if variables else ""
    return Conversation(tuple(messages), texts, tools, as_json, added)


def conversation_of(row: RecordFields, system: str | None, words: Words, need_answer: bool) -> Conversation:
    """A record's conversation: its `messages`, or a prompt followed by an answer.

    >>> row = {"prompt": ("question", "2+2?"), "completion": ("answer", 4)}
    >>> conversation = conversation_of(row, "Be brief.", (), need_answer=True)
    >>> [message.role for message in conversation.messages], conversation.texts
    (['system', 'user', 'assistant'], ['Be brief.', '2+2?', '4'])
    """
    if "messages" in row and (row["messages"][1] != "" or not row.keys() & {"prompt", "instruction"}):
        column, items = row["messages"]
        messages, texts = parse_messages(items, column, words)
        if len(row) == 1 or (messages and messages[-1].role == "assistant"):
            return _with_system_and_tools(row, messages, texts, system)
        prompt, need_answer = (messages, texts), False
    else:
        prompt = _prompt(row, words, "messages")
    answers = [name for name in ("output", "completion") if name in row]
    answers.sort(key=lambda name: row[name][1] == "")
    if not need_answer and (not answers or row[answers[0]][1] == ""):
        return _with_system_and_tools(row, *prompt, system)
    usual = "output" if "instruction" in row else "completion"
    messages, texts = _text_or_messages(row, answers[0] if answers else usual, "assistant", words)
    return _with_system_and_tools(row, prompt[0] + messages, prompt[1] + texts, system)


def label_of(row: RecordFields) -> str | None:
    """A record's boolean label; or "" for another kind, such as a topic; or None if it has none."""
    value = row["label"][1] if "label" in row else ""
    return None if value == "" else _LABELS.get(str(value).strip().lower(), "")


def _unpack_openai_pair(row: RecordFields) -> RecordFields:
    """OpenAI's pairs keep `messages` and `tools` inside `input`. Make them fields of the record."""
    column, value = row.get("input", ("", None))
    if "instruction" in row:
        return row
    if isinstance(value, str) and value.startswith("{") and '"messages"' in value:
        value = load_json(value, f'"{column}"')
    if isinstance(value, dict) and "messages" in value:
        return row | {name: (column, value[name]) for name in ("messages", "tools") if name in value}
    return row


def pair_of(row: RecordFields, system: str | None, words: Words) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation, with only what follows their prompt to be trained."""
    row = _unpack_openai_pair(row)
    sides = [_text_or_messages(row, name, "assistant", words) for name in ("chosen", "rejected")]
    if all(messages[0].role != "assistant" for messages, _ in sides):
        prompt, sides = _shared_start(*sides)
    elif "messages" in row:
        prompt = parse_messages(row["messages"][1], row["messages"][0], words)
    else:
        prompt = _prompt(row, words, "prompt")
    messages, texts = _as_prompt(prompt[0]), prompt[1]
    if not messages:
        raise RowError("no shared prompt", "the chosen and rejected conversations differ from their start.")
    _, chosen_texts = sides[0]
    if messages[-1].role == "assistant" and "messages" in row and texts[-1] == chosen_texts[-1]:
        # Some sets keep a copy of the chosen answer at the end of `messages`.
        messages, texts = messages[:-1], texts[: -1 - messages[-1].has_reasoning]
    whole = [(messages + answer, texts + answer_texts) for answer, answer_texts in sides]
    return _with_system_and_tools(row, *whole[0], system), _with_system_and_tools(row, *whole[1], system)


def _shared_start(chosen: Parsed, rejected: Parsed) -> tuple[Parsed, list[Parsed]]:
    """For two whole conversations: the messages with which both start, and the rest of each."""
    count = used = 0
    for one, other in zip(chosen[0][:-1], rejected[0][:-1], strict=False):
        end = used + 1 + one.has_reasoning
        if one != other or chosen[1][used:end] != rejected[1][used:end]:
            break
        count, used = count + 1, end
    rests = [(messages[count:], texts[used:]) for messages, texts in (chosen, rejected)]
    if any(messages[0].role != "assistant" for messages, _ in rests):
        message = f"the chosen and rejected conversations differ in message {count + 1}, a prompt."
        raise RowError("no shared prompt", message)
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
