"""From a chunk's records to their conversations."""

from collections.abc import Iterator
from typing import NamedTuple

from tokentint.config.preparing import PrepareSettings
from tokentint.core.records import Problem, Records
from tokentint.render.chat.input import shapes
from tokentint.render.chat.input.conversation import Conversation, RowError, Words
from tokentint.wording import option


class Reading(NamedTuple):
    """What is to be rendered. A record gives one, or several if it branches."""

    views: tuple[Conversation, ...]
    """One conversation, or the chosen and the rejected one."""
    label: str | None = None
    """`true` or `false`; or empty, for a label of another kind."""
    reference: str | None = None
    """If only prompts are wanted, the answer that was taken off."""


class ConversationReader:
    """Reads records of any known shape, for the `chat` or the `preference` recipe."""

    def __init__(self, recipe: str, settings: PrepareSettings, words: Words) -> None:
        self._recipe, self._settings, self._words = recipe, settings, words
        usual = shapes.PAIR_FIELDS if recipe == "preference" else shapes.CHAT_FIELDS
        self._fields = shapes.columns_of(usual, dict(settings.fields or {}))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that `read` needs in its records."""
        return tuple(dict.fromkeys(column for columns in self._fields.values() for column in columns))

    def read(
        self, records: Records, problems: dict[int, Problem], notes: dict[str, list[int]]
    ) -> Iterator[tuple[int, list[Reading]]]:
        """Each usable row with its readings. The others go into `problems`, and warnings into `notes`."""
        for at, row in enumerate(shapes.rows_of(records, self._fields)):
            if at in problems:
                continue
            try:
                reading = self._read_row(row)
            except RowError as error:
                problems[at] = error.problem
            except shapes.MissingFieldError as error:
                problems[at] = self._missing(records, at, error.args[0])
            else:
                yield at, [reading]

    def _read_row(self, row: shapes.RecordFields) -> Reading:
        system, prompt_only = self._settings.system, self._settings.prompt_only
        if self._recipe == "preference":
            return Reading(shapes.pair_of(row, system, self._words))
        conversation, reference = shapes.conversation_of(row, system, self._words, not prompt_only), None
        if prompt_only:
            conversation, reference = shapes.without_answer(conversation)
        return Reading((conversation,), shapes.label_of(row) if "label" in row else None, reference)

    def _missing(self, records: Records, at: int, field: str) -> Problem:
        """The problem of a record that lacks a field: one of its columns is null, or none is there."""
        usual = ("prompt", "instruction") if field == "messages" else ()
        others = {"output": ("completion",), "completion": ("output",)}.get(field, usual)
        columns = [column for name in (field, *others) for column in self._fields[name]]
        for column in columns:
            if records.columns[column][at] is None:
                return Problem("null field", f'"{column}" is null, and the {self._recipe} recipe needs it.')
        has = ", ".join(f'"{name}"' for name in records.names(at)) or "no fields"
        return Problem(
            "missing field",
            f'there is no "{next(iter(columns), field)}", which the {self._recipe} recipe needs. '
            f"The record has {has}. Name the column with {option('fields', {field: 'COLUMN'})}.",
        )
