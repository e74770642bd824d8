"""A record's fields become a conversation. Each record decides its shape for itself.

By now `fields.in_usual_fields` has undone what is particular to a format.
"""

from itertools import takewhile
from typing import Any

from tokentint.core.notes import note
from tokentint.render.chat.input import formats, surroundings
from tokentint.render.chat.input.answers import as_prompt
from tokentint.render.chat.input.conversation import (
    SYSTEM,
    Conversation,
    Message,
    MissingFieldError,
    Parsed,
    RecordFields,
    RowError,
    Words,
)
from tokentint.render.chat.input.fields import PROMPT_FIELDS, VARIABLE_COLUMNS, as_messages, text_of
from tokentint.render.chat.input.json_fields import dump_json
from tokentint.render.chat.input.messages import parse_messages
from tokentint.render.chat.input.tools import parse_tools
from tokentint.render.chat.input.train_flags import FLAG_KEYS
from tokentint.wording import option

_USER = Message("user")
_SURROUNDINGS = frozenset(["history", "context", "documents"])
_VARIABLES = frozenset(["variables", "documents", *VARIABLE_COLUMNS])


class ShapeReader:
    """`system` is for records that have no system message of their own."""

    def __init__(self, system: str | None, words: Words) -> None:
        self._system, self._words = system, words
        self.notes: list[str] = []
        """Warnings about the record at hand. The caller empties it."""

    def conversation(self, row: RecordFields, need_answer: bool) -> Conversation:
        """A record's `messages`, or its prompt followed by its answer.

        >>> row = {"prompt": ("question", "2+2?"), "completion": ("answer", 4)}
        >>> conversation = ShapeReader("Be brief.", ()).conversation(row, need_answer=True)
        >>> [message.role for message in conversation.messages], conversation.texts
        (['system', 'user', 'assistant'], ['Be brief.', '2+2?', '4'])
        """
        if "messages" in row and (row["messages"][1] != "" or not row.keys() & {"prompt", "instruction"}):
            column, items = row["messages"]
            messages, texts = parse_messages(items, column, self._words, self.notes)
            is_answered = bool(messages) and messages[-1].role == "assistant"
            if is_answered and len(row) == 1 and self._system is None:
                return Conversation(tuple(messages), texts)
            prompt = self.with_surroundings(row, (messages, texts))
            if is_answered:
                return self.finished(row, *prompt)
            if need_answer and messages and not row.keys() & {"output", "completion"}:
                _require_an_answer(prompt[0])
            need_answer = False
        else:
            prompt = self.prompt(row, "messages")
        answers = [name for name in ("output", "completion") if name in row]
        if len(answers) == 2 and row["output"][1] == "" and row["completion"][1] != "":
            answers.reverse()
        if not need_answer and (not answers or row[answers[0]][1] == ""):
            return self.finished(row, *prompt)
        if not answers and "input" in row and prompt[0][-1:] and prompt[0][-1].role == "assistant":
            return self.conversation(row | {"messages": row["input"]}, need_answer)  # It is the whole chat.
        usual = "output" if "instruction" in row else "completion"
        messages, texts = self.text_or_messages(row, answers[0] if answers else usual, "assistant")
        return self.finished(row, prompt[0] + messages, prompt[1] + texts)

    def tree(self, row: RecordFields, column: str, root: dict[str, Any]) -> list[Conversation]:
        """A conversation for each path of a reply tree. An answer is trained in the first that has it."""
        conversations, seen = [], set[int]()
        for path in formats.trees.paths_of(root, column):
            shared = sum(id(node) in seen for node in path)
            seen.update(map(id, path))
            entries = [
                {"role": node.get("role"), "content": node.get("text", node.get("content"))}
                | {key: node[key] for key in node if key in FLAG_KEYS}
                for node in path
            ]
            messages, texts = self.parse(entries, column)
            messages[:shared] = as_prompt(messages[:shared])
            while messages and messages[-1].role != "assistant":
                del messages[-1], texts[-1]
            if any(message.is_trained for message in messages):
                conversations.append(self.finished(row, messages, texts))
        if not conversations:
            raise RowError("nothing to train", "no reply in the tree is the assistant's.")
        return conversations

    def parse(self, items: Any, column: str) -> Parsed:
        return parse_messages(items, column, self._words, self.notes)

    def text_or_messages(self, row: RecordFields, name: str, role: str) -> Parsed:
        """A field that holds either messages or the text of one."""
        if name not in row:
            raise MissingFieldError(name)
        column, value = row[name]
        if "tools" in row and (calls := formats.xlam.answer_in(column, value)):
            return self.parse(calls, column)
        return self.parse(
            as_messages(value, column) or [{"role": role, "content": text_of(row, name)}], column
        )

    def prompt(self, row: RecordFields, missing_field: str) -> Parsed:
        """What comes before the answer, in a record that keeps the two apart."""
        names = [name for name in PROMPT_FIELDS if name in row]
        if not names:
            if earlier := surroundings.earlier_messages(row):
                messages, texts = self.parse(earlier[1], earlier[0])
                if messages and messages[-1].role != "assistant":
                    return as_prompt(messages), texts
            raise MissingFieldError(missing_field)
        name, *others = [name for name in names if row[name][1] != ""] or names[:1]
        column, value = row[name]
        if name == "instruction":  # As in Alpaca, the input follows a blank line.
            parts = (text_of(row, "instruction"), text_of(row, "input"))
            others = [each for each in others if each != "input"]
            messages, texts = [_USER], ["\n\n".join(filter(None, parts))]
        elif isinstance(value, str) and (transcript := formats.transcript.prompt_in(value)):
            messages, texts = self.parse(transcript, column)
        else:
            messages, texts = self.text_or_messages(row, name, "user")
        for other_column, other in map(row.__getitem__, others):
            if isinstance(other, str) and not _holds(texts, other) and str(value) not in other:
                advice = option("fields", {"instruction": column, "input": other_column})
                self.notes.append(note("column_left_out", column=other_column, way=advice))
        return self.with_surroundings(row, (as_prompt(messages), texts), is_one_question=len(messages) == 1)

    def with_surroundings(self, row: RecordFields, prompt: Parsed, is_one_question: bool = False) -> Parsed:
        """The messages with the record's passages and history, where they do not hold those already."""
        if _SURROUNDINGS.isdisjoint(row):
            return prompt
        messages, texts = prompt
        for column, passages in surroundings.passages_of(row, self._words):
            if passages is not None and all(_holds(texts, passage) for passage in passages):
                continue
            if passages and is_one_question and messages[0].role == "user":
                # An instruction comes before its material, as in Alpaca and Dolly, and a question after it.
                parts = [*texts, *passages] if "instruction" in row else [*passages, *texts]
                texts = ["\n\n".join(parts)]
                self.notes.append(note("passage_joined", column=column))
            else:
                way = option("fields", {"system": column}) if passages else option("transform")
                self.notes.append(note("column_left_out", column=column, way=way))
        history = surroundings.earlier_messages(row)
        if not history:
            return messages, texts
        earlier, earlier_texts = self.parse(history[1], history[0])
        # A prompt's system messages open the conversation. They have no reasoning, so one text each.
        at = len(list(takewhile(lambda message: message.role in ("system", "developer"), messages)))
        if len(messages) > 1 and earlier_texts in (
            texts[: len(earlier_texts)],
            texts[at : at + len(earlier_texts)],
        ):
            return messages, texts
        return messages[:at] + earlier + messages[at:], texts[:at] + earlier_texts + texts[at:]

    def finished(self, row: RecordFields, messages: list[Message], texts: list[str]) -> Conversation:
        """The conversation, with the record's system message, tools and variables."""
        column, stated, added = "", "", 0
        if "system" in row:
            column, stated = row["system"][0], surroundings.system_text(row)
        if messages and messages[0].role in ("system", "developer"):
            if stated and stated != texts[0]:
                if column == "system":
                    message = f'"{column}" differs from the system message. Keep one of them.'
                    raise RowError("two system messages", message)
                if column in ("instructions", "request", "responses_create_params"):  # The API sends both.
                    messages, texts, added = [SYSTEM, *messages], [stated, *texts], 1
                elif not _holds(texts[:1], stated):
                    self.notes.append(note("column_left_out", column=column, way=option("transform")))
        elif stated and column != "system" and texts and texts[0].startswith(stated):
            pass  # The first message has it already.
        elif stated or self._system is not None:
            messages, texts, added = [SYSTEM, *messages], [stated or self._system or "", *texts], 1
        tools = parse_tools(row["tools"][1], row["tools"][0]) if "tools" in row else ""
        if tools and texts and messages[0].role == "system" and formats.hermes.lists_tools(texts[0], tools):
            tools = ""  # The template would list them again.
            if "tool_response" in self._words:
                messages, texts = formats.hermes.with_results_unwrapped(messages, texts)
        variables = "" if _VARIABLES.isdisjoint(row) else self._variables(row)
        return Conversation(tuple(messages), texts, tools, variables, added)

    def _variables(self, row: RecordFields) -> str:
        for name in VARIABLE_COLUMNS:
            if name in row and row[name][1] != "" and name not in self._words:
                self.notes.append(note("variable_unread", column=row[name][0]))
        variables = surroundings.variables_of(row, self._words)
        return dump_json(variables, "a template variable") if variables else ""


def _require_an_answer(messages: list[Message]) -> None:
    if all(message.role != "assistant" for message in messages):
        advice = (
            f" If a column has the answer, name it with {option('fields', {'completion': 'COLUMN'})}. "
            f"For the prompts alone, pass {option('prompt_only', True)}."
        )
        raise RowError(
            "nothing to train", "the conversation has no assistant message that may be trained.", advice
        )


def _holds(texts: list[str], part: str) -> bool:
    return any(part.strip() in text for text in texts)
