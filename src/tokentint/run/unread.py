"""The columns that hold something, and that the recipe does not read.

All are listed in the summary. One that changes what a record means gets a counted warning, or has its record
refused. A chunk is read a second time only if it has such a column, or a row that lacks a field.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokentint.config.preparing import PrepareSettings
from tokentint.core.notes import note
from tokentint.core.records import MISSING, Problem, Records
from tokentint.render.advice import column_for
from tokentint.render.base import Rendered, Renderer
from tokentint.render.chat.input.fields import PAIR_FIELDS, VARIABLE_COLUMNS
from tokentint.render.choose import READ_BY_CHAT
from tokentint.render.recipes.template import TemplateRenderer
from tokentint.sources import column_key
from tokentint.store.format.shard import Tally
from tokentint.wording import option

_MOST = 100
"""Records whose keys are themselves data have any number of columns."""

_MEDIA = re.compile(r"(image|img|video|audio)s?(_(path|url|file|name|filename)s?)?")
_MEDIA_VALUE = re.compile(
    r"\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\b|https?://|data:|/9j/|iVBOR",
    re.IGNORECASE,
)
_FIELD_OF_COLUMN = {
    column_key(column): field
    for field in (
        "system",
        "history",
        "context",
        "documents",
        "tools",
        "variables",
        "rejected",
        *VARIABLE_COLUMNS,
    )
    for column in PAIR_FIELDS[field]
}
_FIELD_OF_COLUMN |= dict.fromkeys(("choices", "options", "endings"), "choices")
_FIELD_OF_COLUMN |= dict.fromkeys(
    map(column_key, ("reasoning", "reasoning_content", "thinking")), "reasoning"
)
_ANSWERING_RECIPES = ("chat", "preference", *READ_BY_CHAT)
"""Their answers would be learnt without the picture that they are about."""
_LACKING = ("missing field", "nothing to train")
_LACKED_FIELDS = (
    "completion",
    "output",
    "targets",
    "messages",
    "prompt",
    "instruction",
    "inputs",
    "chosen",
    "rejected",
)


@dataclass(frozen=True)
class WatchfulRenderer:
    """Renders a chunk, and tells of what that leaves unread."""

    renderer: Renderer
    settings: PrepareSettings
    has_template: bool
    """Whether the tokenizer has a chat template."""

    def render(
        self, records: Records, read: Callable[[Sequence[str]], Records]
    ) -> tuple[Rendered, list[str]]:
        """The examples and the unread columns. `read` gives other columns of the same records."""
        first_rows = records.unread()
        unread = _in_order(first_rows)
        watched = [
            name
            for name in (*unread, *self._only_kept())
            if column_key(name) in _FIELD_OF_COLUMN or _MEDIA.fullmatch(column_key(name))
        ]
        notes: dict[str, list[int]] = {}
        for column, values in read(watched).columns.items() if watched else ():
            rows = [row for row, value in enumerate(values) if _holds_something(value)]
            if column_key(column) in _FIELD_OF_COLUMN:
                way = self._way_to_read(column)
                rows = [row for row in rows if not _repeats(values[row], records, row, column)]
                notes[note("column_left_out", column=column, way=way)] = rows
                continue
            notes[note("media_left_out", column=column)] = rows
            if self.renderer.name in _ANSWERING_RECIPES:
                refused = {row: _has_media(column) for row in rows if _is_media(values[row], records, row)}
                records = records.with_problems(refused | records.problems)
        rendered = self.renderer.render(records)
        if unread and any(problem.reason in _LACKING for problem in rendered.problems.values()):
            rendered = replace(rendered, problems=_with_columns_named(rendered.problems, read(unread)))
        unread = _in_order(first_rows | rendered.unread)
        return replace(rendered, notes=rendered.notes | notes) if notes else rendered, unread

    def _only_kept(self) -> list[str]:
        """The columns that are carried beside the examples, and reach none of their text."""
        rendered: Iterable[str] = ()
        if isinstance(self.renderer, TemplateRenderer):
            rendered = [field.column or name for name, field in self.renderer.recipe.fields.items()]
        elif reader := getattr(self.renderer, "reader", None):
            rendered = reader.columns
        keys = set(map(column_key, rendered))
        return [name for name in self.settings.keep if column_key(name) not in keys]

    def _way_to_read(self, column: str) -> str:
        field, recipe = _FIELD_OF_COLUMN[column_key(column)], self.renderer.name
        template = (
            ""
            if self.has_template or self.settings.chat_template
            else f" with {option('chat_template', 'chatml')}"
        )
        if field == "rejected" and not self.settings.messages:
            return option("recipe", "preference") + template
        if field == "reasoning":
            way = option("messages", {field: f"{{{column}}}"})
            return f"{way}{template}, beside the user's and the assistant's text"
        if field != "choices" and recipe in READ_BY_CHAT:
            return option("recipe", "chat") + template
        if field in ("system", "rejected"):
            return option("messages", {field: f"{{{column}}}"}) + template
        if field in ("context", "documents", "choices"):
            return f"{option('messages')}, with {{{column}}} in the user's text"
        return (
            f"{option('recipe', 'chat')}{template}, and {option('fields')} for the prompt and the completion"
        )


def _holds_something(value: Any) -> bool:
    return (
        value is not MISSING and value == value and value not in (None, "", [], {}, "[]", "{}")
    )  # NaN is not itself.


def _repeats(value: Any, records: Records, row: int, column: str) -> bool:
    """Whether the other columns that are read hold this text too."""
    if not isinstance(value, str):
        return False
    texts = (values[row] for name, values in records.columns.items() if name != column)
    return any(isinstance(text, str) and value.strip() in text for text in texts)


def _is_media(value: Any, records: Records, row: int) -> bool:
    """Whether it is a picture, a film or a sound, or says where one is. An `image` may be a container's."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, str):
            if _MEDIA_VALUE.search(each[:2000]):
                return True
        elif each is not None and not isinstance(value, int | float):  # A list of numbers may be a sound.
            return True
    return any(re.search("<(image|video|audio)>", str(values[row])) for values in records.columns.values())


def _has_media(column: str) -> Problem:
    advice = f"To train on the text without it, remove the column with {option('transform')}."
    return Problem("not text", f'the record has "{column}", and tokentint prepares only text. {advice}')


def _with_columns_named(problems: dict[int, Problem], unread: Records) -> dict[int, Problem]:
    """Where advice says `FIELD=COLUMN`, put the unread column that seems to be meant, or speak of pairs."""
    mended = dict(problems)
    for row, problem in problems.items():
        if problem.reason not in _LACKING:
            continue
        record = {name: values[row] for name, values in unread.columns.items() if values[row] is not MISSING}
        if {"chosen", "rejected"} <= set(map(column_key, record)):
            advice = f"Its chosen and rejected answers need {option('recipe', 'preference')}."
            mended[row] = replace(problem, message=f"{problem.message} {advice}")
            continue
        for field in _LACKED_FIELDS:
            vague = option("fields", {field: "COLUMN"})
            if vague in problem.message and (column := column_for(field, record)):
                named = option("fields", {field: column})
                mended[row] = replace(problem, message=problem.message.replace(vague, named))
    return mended


def _in_order(first_rows: dict[str, int]) -> list[str]:
    """In the order in which they first hold something, so that the size of chunks does not show."""
    return sorted(filter(None, first_rows), key=first_rows.__getitem__)[:_MOST]


def unread_in_store(tallies: Iterable[Tally]) -> list[str]:
    names = list(dict.fromkeys(name for tally in tallies for name in tally.unread))[:_MOST]
    return [f"the unnamed column {name}" if name.isdigit() else name for name in names]
