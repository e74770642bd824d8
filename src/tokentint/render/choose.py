"""Choosing a recipe from the fields of a few records."""

import difflib
import json
from collections.abc import Callable, Mapping
from typing import Any

from tokentint.config.recipe import Recipe, field_named, load_recipe, with_columns
from tokentint.core.pieces import TokenizerFacts
from tokentint.errors import RecipeError
from tokentint.render.recipes.template import TemplateRenderer

Sample = list[dict[str, Any]]

_IN_ORDER = ("alpaca", "flan", "completion", "cnn-dailymail", "text")
"""`text` is last: many data sets have a `text` column that only repeats their other fields."""

READ_BY_CHAT = ("alpaca", "flan", "completion")
"""The recipes whose records the chat recipe reads too."""


def choose_recipe(
    samples: list[Sample], columns: Mapping[str, str], fold: Callable[[str], str], *, as_chat: bool
) -> str:
    """The built-in recipe for the first records of each file. `fold` makes column names comparable."""
    records = [record for sample in samples for record in sample]
    recipes = [load_recipe(name) for name in _IN_ORDER]
    kinds = {_kind(sample, recipes, columns, fold) for sample in samples if sample} - {None}
    if kinds and kinds <= {"chat", *READ_BY_CHAT} and (as_chat or "chat" in kinds):
        return "chat"
    if len(kinds) == 1:
        return str(kinds.pop())
    if kinds:
        raise RecipeError(
            f"The files suit different recipes: {', '.join(sorted(map(str, kinds)))}.\n"
            "Prepare each kind apart and combine them with tokentint.mix, or name one with --recipe."
        )
    if not records:
        # No recipe can give an example, and the run with any names the first broken row or the empty file.
        suited = (own.name for own in recipes if all(field_named(own, name) for name in columns))
        return "chat" if as_chat else next(suited, "chat")
    present = list(dict.fromkeys(name for record in records for name in record))
    folded = set(map(fold, map(str, present)))
    if absent := [(name, column) for name, column in columns.items() if fold(column) not in folded]:
        raise no_such_column(*absent[0], present)
    known = {"messages"} | {
        name for own in recipes for key, field in own.fields.items() for name in (key, field.role or key)
    }
    for name in columns:
        if name not in known and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            raise RecipeError(
                f'--field {name}={columns[name]}: "{name}" is no field or role.\nDid you mean {near[0]}?'
            )
    given = "".join(f" --field {name}={column}" for name, column in columns.items())
    raise RecipeError(
        f"No built-in recipe suits the columns {_listed(present)}{given and ' with' + given}.\n"
        "Say which is which, as in --field instruction=COLUMN --field response=COLUMN, or give a --recipe.\n"
        "`tokentint recipes` lists the recipes and their fields."
    )


def unused_template_warnings(
    renderer: TemplateRenderer, facts: TokenizerFacts, samples: list[Sample]
) -> tuple[str, ...]:
    """For a recipe that the fields chose: say so if the model expects its prompts in another form."""
    template, name = facts.chat_templates.get("default"), renderer.name
    if not template or renderer.layout.task not in ("generate", "prompt"):
        return ()
    if template == renderer.serving_templates.get("default"):
        return ()  # The tokenizer was saved with a store of this recipe.
    if name == "completion" and _are_rendered(samples, [each for each in facts.special if each in template]):
        return ()
    way_out = "--recipe chat"
    if name not in READ_BY_CHAT:
        way_out += " with --field prompt=COLUMN and --field completion=COLUMN"
    return (
        f"The tokenizer has a chat template, and the {name} recipe does not use it. To train on the prompts "
        f"that a chat model is served with, pass {way_out}. To keep this form, pass --recipe {name}.",
    )


def _are_rendered(samples: list[Sample], template_tokens: list[str]) -> bool:
    """Whether every record has been through the chat template already, to judge by its tokens."""
    texts = ("\n".join(map(str, record.values())) for sample in samples for record in sample)
    return all(any(token in text for token in template_tokens) for text in texts)


def no_such_column(name: str, column: str, present: list[str]) -> RecipeError:
    return RecipeError(
        f'--field {name}={column}: the data has no column "{column}".\nIts columns are {_listed(present)}.'
    )


def _listed(names: list[str]) -> str:
    return ", ".join(json.dumps(str(name)[:60], ensure_ascii=False) for name in names[:40]) or "(none)"


def _kind(
    sample: Sample, recipes: list[Recipe], columns: Mapping[str, str], fold: Callable[[str], str]
) -> str | None:
    records = [{fold(str(name)): value for name, value in record.items()} for record in sample]
    for record in records:
        mapped = record | {name: record[fold(own)] for name, own in columns.items() if fold(own) in record}
        if kind := _chat_kind(mapped):
            return kind
    present = {name for record in records for name in record}
    # A recipe that has the very names that the user mapped comes before one that has them as roles.
    for recipe in sorted(recipes, key=lambda recipe: not all(name in recipe.fields for name in columns)):
        if all(field_named(recipe, name) for name in columns):
            fields = with_columns(recipe, columns).fields
            if all(own.optional or fold(own.column or name) in present for name, own in fields.items()):
                return recipe.name
    return None


def _chat_kind(record: dict[str, Any]) -> str | None:
    from tokentint.render.chat import looks_like

    return looks_like(record)
