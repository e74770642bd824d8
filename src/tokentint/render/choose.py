"""Choosing a recipe from the fields of a few records."""

import difflib
import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tokentint.config.recipe import (
    SEGMENTS_RECIPE,
    TOKENS_RECIPE,
    Recipe,
    field_named,
    load_recipe,
    with_columns,
)
from tokentint.core.pieces import TokenizerFacts
from tokentint.errors import RecipeError
from tokentint.render.advice import flags_for
from tokentint.render.chat.input import formats, surroundings
from tokentint.render.chat.input.conversation import RecordFields, RowError
from tokentint.render.chat.input.fields import (
    CHAT_FIELDS,
    PAIR_FIELDS,
    PROMPT_FIELDS,
    as_messages,
    in_usual_fields,
)
from tokentint.render.recipes.template import TemplateRenderer
from tokentint.wording import option

Sample = list[dict[str, Any]]

_IN_ORDER = ("alpaca", "flan", "completion", "cnn-dailymail", "text")
"""`text` is last: many data sets have a `text` column that only repeats their other fields."""

READ_BY_CHAT = ("alpaca", "flan", "completion")
"""The recipes whose records the chat recipe reads too."""

_ONLY_CHAT_READS = ("system", "history", "context", "documents", "tools", "variables")
_NO_TEXT = re.compile(r"true|false|none|null|nan|[\d.\s\[\]{}-]*", re.IGNORECASE)
_CHOICES = frozenset(["choices", "options", "endings"])


def choose_recipe(
    samples: list[Sample],
    columns: Mapping[str, str],
    fold: Callable[[str], str],
    *,
    as_chat: bool,
    has_template: Callable[[], bool] = lambda: True,
) -> str | Recipe:
    """The built-in recipe for the first records of each file. `fold` makes column names comparable.

    `has_template` says whether the tokenizer has a chat template. It is called only where that matters.
    """
    records = [record for sample in samples for record in sample]
    recipes = [load_recipe(name) for name in _IN_ORDER]
    can_chat = functools.cache(lambda: as_chat or has_template())
    chooser = _Chooser(recipes, columns, fold, as_chat, can_chat)
    chosen = [recipe for sample in samples if sample and (recipe := chooser.recipe_for(sample))]
    kinds = {each.name if isinstance(each, Recipe) else each for each in chosen}
    if kinds and kinds <= {"chat", *READ_BY_CHAT} and (as_chat or "chat" in kinds):
        return "chat"
    if len(kinds) == 1:
        return chosen[0]
    if kinds:
        raise RecipeError(
            f"The files suit different recipes: {', '.join(sorted(kinds))}.\n"
            "Prepare each kind apart and combine them with tokentint.mix, "
            f"or name one with {option('recipe')}.",
            code="mixed_recipes",
        )
    if not records:
        # No recipe can give an example, and the run with any names the first broken row or the empty file.
        suited = (each.name for each in recipes if all(field_named(each, name) for name in columns))
        return "chat" if as_chat else next(suited, "chat")
    present = list(dict.fromkeys(name for record in records for name in record))
    for name, column in columns.items():
        if fold(column) not in map(fold, map(str, present)):
            raise no_such_column(name, column, present)
    known = {"messages"}
    for recipe in recipes:
        known.update(recipe.fields, (field.role for field in recipe.fields.values() if field.role))
    for name, column in columns.items():
        if name not in known and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            message = f'{option("fields", {name: column})}: "{name}" is no field or role.'
            raise RecipeError(f"{message}\nDid you mean {near[0]}?", code="unknown_field", name=name)
    given = f" with {option('fields', dict(columns))}" if columns else ""
    if guess := flags_for(records, can_chat):
        advice = f"To judge by their names and values, pass {guess}"
    else:
        example = option("fields", {"instruction": "COLUMN", "response": "COLUMN"})
        advice = (
            f"Say which is which, as in {example}, or give a {option('recipe')}. "
            f"A {option('transform')} can reshape the records first."
        )
    raise RecipeError(
        f"No built-in recipe suits the columns {_listed(present)}{given}.\n{advice}\n"
        "`tokentint recipes` lists the recipes and their fields.",
        code="no_recipe",
    )


def unused_template_warnings(
    renderer: TemplateRenderer, facts: TokenizerFacts, samples: list[Sample]
) -> tuple[str, ...]:
    """For a recipe that the fields chose: say so if the model expects its prompts in another form."""
    template, name = facts.chat_templates.get("default"), renderer.name
    if not template:
        return ()
    are_rendered = _are_rendered(samples, [each for each in facts.special if each in template])
    are_chats = name == "text" and not are_rendered and _are_transcripts(samples)
    if not are_chats and renderer.layout.task not in ("generate", "prompt"):
        return ()
    if template == renderer.serving_templates.get("default"):
        return ()  # The tokenizer was saved with a store of this recipe.
    if name == "completion" and are_rendered:
        return ()
    way_out = option("recipe", "chat")
    if name not in READ_BY_CHAT and not are_chats:
        read = [field.column or key for key, field in renderer.recipe.fields.items()]
        way_out += " with " + option("fields", {"prompt": read[0], "completion": read[-1]})
    return (
        f"The tokenizer has a chat template, and the {name} recipe does not use it. To train on the prompts "
        f"that a chat model is served with, pass {way_out}. "
        f"To keep this form, pass {option('recipe', name)}.",
    )


def _are_rendered(samples: list[Sample], template_tokens: list[str]) -> bool:
    """Whether every record has been through the chat template already, to judge by its tokens."""
    texts = ("\n".join(map(str, record.values())) for sample in samples for record in sample)
    return all(any(token in text for token in template_tokens) for text in texts)


def no_such_column(name: str, column: str, present: list[str]) -> RecipeError:
    message = f'{option("fields", {name: column})}: the data has no column "{column}".'
    return RecipeError(f"{message}\nIts columns are {_listed(present)}.", code="no_column", column=column)


def _listed(names: list[str]) -> str:
    return ", ".join(json.dumps(str(name)[:60], ensure_ascii=False) for name in names[:40]) or "(none)"


def looks_like(record: dict[str, Any]) -> Literal["chat", "preference"] | None:
    """The recipe for a record that only a chat template can render, or None.

    >>> looks_like({"Conversations": []}), looks_like({"chosen": "a", "rejected": "b"})
    ('chat', 'preference')
    >>> looks_like({"prompt": "2+2?", "completion": "4"}) is None
    True
    """
    names = {str(name).strip().lower() for name in record}
    if all(names.intersection(PAIR_FIELDS[side]) for side in ("chosen", "rejected")):
        return "preference"
    row = _fields_in(record)
    opens_tree = "replies" in names and row.get("role", ("", ""))[1] in ("prompter", "user", "human")
    if formats.trees.root_of({"prompt": row["prompt"]} if "prompt" in row else {}) or opens_tree:
        return "chat"
    row.pop("text", None)  # A transcript there can be trained as it is.
    try:
        usual = in_usual_fields(row)
        # Beside an instruction, messages in `input` or `output` are what the task is about.
        holders = ("prompt", "completion", *(() if "instruction" in row else ("input", "output")))
        is_chat = any(_holds_messages(usual[name][1]) for name in holders if name in usual)
    except RowError:
        return "chat"
    if (
        is_chat
        or "messages" in usual
        or names.intersection(CHAT_FIELDS["messages"])
        or "request" in row.keys() - usual
    ):
        return "preference" if "chosen" in usual and "rejected" in usual else "chat"
    return None


def _holds_messages(value: Any) -> bool:
    items = as_messages(value, "")
    return bool(
        items and items[0].keys() & {"role", "from", "type", "parts", "choices", "candidates", "output"}
    )


def _fields_in(record: dict[str, Any]) -> RecordFields:
    """The fields of the chat recipes that hold something."""
    filled = {
        str(name).strip().lower(): value
        for name, value in record.items()
        if value not in (None, "", [], {}, "[]")
    }
    row = {
        name: (column, filled[column.lower()])
        for name, usual in PAIR_FIELDS.items()
        for column in reversed(usual)
        if column.lower() in filled
    }
    if re.fullmatch(r"true|false|yes|no|[\d.]+", str(row.get("rejected", ("", ""))[1]).lower()) and (
        row["rejected"][0] == "rejected" and "chosen" not in row
    ):
        del row["rejected"]  # It is a reviewer's verdict, and no answer.
    return row


@dataclass(frozen=True)
class _Chooser:
    recipes: list[Recipe]
    columns: Mapping[str, str]
    fold: Callable[[str], str]
    as_chat: bool
    can_chat: Callable[[], bool]

    def recipe_for(self, sample: Sample) -> str | Recipe | None:
        """The first recipe that suits one file's first records, if any does."""
        records = [self._with_named_fields(record) for record in sample]
        if kind := next(filter(None, map(looks_like, records)), None):
            return kind
        rows = [*map(_fields_in, records)]
        named = self._toml_recipe(sample)
        if named in READ_BY_CHAT and not self.columns:
            if all("rejected" in row for row in rows) and self.can_chat():
                return "preference"
            if any(map(_needs_chat, rows)) and self.can_chat():
                return "chat"
        if named == "text" and self.as_chat and (_are_transcripts([sample]) or any(map(_is_exchange, rows))):
            return "chat"
        if (
            named == "text"
            and not self.columns
            and any("input_ids" in record and "labels" in record for record in records)
        ):
            return TOKENS_RECIPE  # The text would be trained whole, which the labels forbid.
        if named:
            return named
        chat_fields = {*PAIR_FIELDS, *(column for usual in PAIR_FIELDS.values() for column in usual)}
        exchanges = [row for row in rows if _is_exchange(row)]
        if exchanges and self.columns.keys() <= chat_fields and _CHOICES.isdisjoint(records[0]):
            if "rejected" in exchanges[0]:
                return "preference"
            return "chat" if self.can_chat() else self._in_alpaca_prompt(exchanges)
        if any("label" in str(record.get("segments")) for record in records):
            return SEGMENTS_RECIPE
        return TOKENS_RECIPE if any("input_ids" in record for record in records) else None

    def _with_named_fields(self, record: dict[str, Any]) -> dict[str, Any]:
        """With folded names, and with the columns that the user named under the names of their fields."""
        folded = {self.fold(str(name)): value for name, value in record.items()}
        columns = {name: self.fold(column) for name, column in self.columns.items()}
        named = {name: folded[column] for name, column in columns.items() if column in folded}
        return {name: value for name, value in folded.items() if name not in columns.values()} | named

    def _toml_recipe(self, sample: Sample) -> str | None:
        present = {self.fold(str(name)) for record in sample for name in record}
        # A recipe that has the very names that the user mapped comes before one that has them as roles.
        for recipe in sorted(
            self.recipes, key=lambda recipe: not self.columns.keys() <= recipe.fields.keys()
        ):
            if all(field_named(recipe, name) for name in self.columns):
                fields = with_columns(recipe, self.columns).fields
                needed = [field.column or key for key, field in fields.items() if not field.optional]
                if present.issuperset(map(self.fold, needed)):
                    return recipe.name
        return None

    def _in_alpaca_prompt(self, rows: list[RecordFields]) -> Recipe | None:
        """For a model with no chat template, and questions and answers under other names than Alpaca's."""
        if self.columns:
            return None
        column_of = {name: column for row in rows for name, (column, _) in row.items()}
        question = next(column_of[name] for name in PROMPT_FIELDS if name in column_of)
        answer = column_of.get("output") or column_of["completion"]
        if question == "input":  # The flan recipe is Alpaca's without an input.
            return with_columns(load_recipe("flan"), {"inputs": question, "targets": answer})
        material = "input" if "input" in column_of else column_of.get("context", "input")
        return with_columns(
            load_recipe("alpaca"), {"instruction": question, "input": material, "output": answer}
        )


def _is_exchange(row: RecordFields) -> bool:
    """Whether a record has a question and an answer that the chat recipe reads, as text or as numbers."""
    plain = {name for name, (_, value) in row.items() if type(value) in (str, int, float)}
    return bool(plain.intersection(PROMPT_FIELDS) and plain & {"output", "completion"})


def _needs_chat(row: RecordFields) -> bool:
    """Whether a record has something that only the chat recipe reads, and that its prompt does not hold."""
    prompt = "\n".join(str(row[name][1]) for name in PROMPT_FIELDS if name in row)
    values = {name: str(row[name][1]).strip() for name in _ONLY_CHAT_READS if name in row}
    if "{" not in values.get("tools", "{"):
        del values["tools"]  # They are only named.
    if isinstance(context := row.get("context", ("", ""))[1], dict) and not surroundings.passage(context):
        del values["context"]  # It is about the record.
    return "enable_thinking" in row or any(
        value not in prompt and not _NO_TEXT.fullmatch(value) for value in values.values()
    )


def _are_transcripts(samples: list[Sample]) -> bool:
    texts = [record.get("text") for sample in samples for record in sample]
    return bool(texts) and all(
        isinstance(text, str) and formats.transcript.messages_in(text) for text in texts
    )
