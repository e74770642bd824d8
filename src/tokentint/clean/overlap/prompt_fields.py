"""Finding the prompt in a test set's records. Nothing is rendered or tokenized, and answers are not read."""

import json
from collections.abc import Iterator
from typing import Any

from tokentint.core.records import MISSING, Problem, Records
from tokentint.render.chat.input import fields, formats
from tokentint.render.chat.input.conversation import Conversation, MissingFieldError, RecordFields, RowError
from tokentint.render.chat.input.pairs import pair_of
from tokentint.render.chat.input.shapes import ShapeReader

_NOT_READ = {"system", "tools", "variables", "output", "completion", *fields.VARIABLE_COLUMNS}
_FIELDS = {name: columns for name, columns in fields.PAIR_FIELDS.items() if name not in _NOT_READ}
_OTHER_COLUMNS = (
    "problem",
    "problem_statement",
    "turns",
    "text",
    "ctx",
    "goal",
    "sentence",
    "article",
    "review",
)
"""Tried in order, for a record in no shape that the chat recipe reads."""


class PromptReader:
    """A prompt is what the user says: an instruction with its input, or all user messages of a chat.

    With `column`, it is that column's text, or the user's messages in it.
    """

    def __init__(self, column: str | None) -> None:
        self._column, self._shapes = column, ShapeReader(None, ())
        usual = (column for columns in _FIELDS.values() for column in columns)
        self.columns = list(dict.fromkeys([*usual, *_OTHER_COLUMNS])) if column is None else [column]
        self.taken: dict[str, None] = {}
        """The columns that have given a prompt, in order."""

    def prompts(self, records: Records) -> Iterator[list[str] | Problem]:
        """For each row its prompt, or one for each path of a tree of replies; or why it has none."""
        rows = fields.rows_of(records, _FIELDS if self._column is None else {}, range(records.count))
        for at, row in enumerate(rows):
            try:
                yield records.problems.get(at) or self._prompts_of(row, records, at)
            except RowError as error:
                yield Problem(error.problem.reason, error.cause)
            self._shapes.notes.clear()

    def _prompts_of(self, row: RecordFields, records: Records, at: int) -> list[str]:
        if self._column is None:
            try:
                return [*map(_said_by_user, self._conversations(fields.in_usual_fields(row)))]
            except MissingFieldError:
                pass
        for column in _OTHER_COLUMNS if self._column is None else [self._column]:
            value = records.columns[column][at]
            if value is not MISSING and value is not None:
                self.taken[column] = None
                return [self._text_in(value, column)]
        names = ", ".join(json.dumps(name, ensure_ascii=False) for name in records.names(at)[:40])
        lacks = (
            "no column is known to hold a prompt" if self._column is None else f'"{self._column}" is empty'
        )
        raise RowError("no prompt", f"{lacks}. The record has {names or 'no fields'}.")

    def _conversations(self, row: RecordFields) -> list[Conversation]:
        filled = [name for name in ("messages", *fields.PROMPT_FIELDS) if name in row and row[name][1] != ""]
        if root := formats.trees.root_of(row):
            self.taken[root[0]] = None
            return self._shapes.tree(row, *root)
        if not filled and "chosen" in row:
            self.taken[row["chosen"][0]] = None
            return [pair_of(row, self._shapes)[0]]
        conversation = self._shapes.conversation(row, need_answer=False)
        beside = ["input"] if filled[:1] == ["instruction"] else []
        beside += ["history"] if filled[:1] == ["messages"] else ["history", "context", "documents"]
        self.taken.update(
            {row[name][0]: None for name in filled[:1] + beside if name in row and row[name][1]}
        )
        return [conversation]

    def _text_in(self, value: Any, column: str) -> str:
        items = fields.as_messages(value, column)
        if items and all(item.keys() == {"content"} for item in items):  # Turns, without their roles.
            value = [item["content"] for item in items]
        elif items:
            messages, texts = self._shapes.parse(items, column)
            return _said_by_user(Conversation(tuple(messages), texts))
        if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
            return "\n\n".join(value)
        return fields.text_of({"prompt": (column, value)}, "prompt")


def _said_by_user(conversation: Conversation) -> str:
    said, used = [], 0
    for message in conversation.messages:
        used += 1 + message.has_reasoning
        if message.role == "user":
            said.append(conversation.texts[used - 1])
    return "\n\n".join(said)
