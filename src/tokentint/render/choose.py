"""Choosing a recipe from the fields of a few records."""

import difflib
import json
from collections.abc import Callable, Mapping
from typing import Any

from tokentint.config.recipe import Recipe, field_named, load_recipe, with_columns
from tokentint.core.pieces import TokenizerFacts
from tokentint.errors import RecipeError
from tokentint.render.chat.input.shapes import looks_like
from tokentint.render.recipes.template import TemplateRenderer
from tokentint.wording import option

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
    kinds = {_recipe_for(sample, recipes, columns, fold) for sample in samples if sample} - {None}
    if kinds and kinds <= {"chat", *READ_BY_CHAT} and (as_chat or "chat" in kinds):
        return "chat"
    if len(kinds) == 1:
        return str(kinds.pop())
    if kinds:
        raise RecipeError(
            f"The files suit different recipes: {', '.join(sorted(map(str, kinds)))}.\n"
            "Prepare each kind apart and combine them with tokentint.mix, "
            f"or name one with {option('recipe')}.",
            code="mixed_recipes",
        )
    if not records:
        # No recipe can give an example, and the run with any names the first broken row or the empty file.
        suited = (each.name for each in recipes if all(field_named(each, name) for name in columns))
        return "chat" if as_chat else next(suited, "chat")
    present = list(dict.fromkeys(name for record in records for name in record))
    folded = set(map(fold, map(str, present)))
    if absent := [(name, column) for name, column in columns.items() if fold(column) not in folded]:
        raise no_such_column(*absent[0], present)
    known = {"messages"}
    for recipe in recipes:
        known.update(recipe.fields, (field.role for field in recipe.fields.values() if field.role))
    for name, column in columns.items():
        if name not in known and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            message = f'{option("fields", {name: column})}: "{name}" is no field or role.'
            raise RecipeError(f"{message}\nDid you mean {near[0]}?", code="unknown_field", name=name)
    given = f" with {option('fields', dict(columns))}" if columns else ""
    example = option("fields", {"instruction": "COLUMN", "response": "COLUMN"})
    raise RecipeError(
        f"No built-in recipe suits the columns {_listed(present)}{given}.\n"
        f"Say which is which, as in {example}, or give a {option('recipe')}.\n"
        "`tokentint recipes` lists the recipes and their fields.",
        code="no_recipe",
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
    way_out = option("recipe", "chat")
    if name not in READ_BY_CHAT:
        way_out += " with " + option("fields", {"prompt": "COLUMN", "completion": "COLUMN"})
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


def _recipe_for(
    sample: Sample, recipes: list[Recipe], columns: Mapping[str, str], fold: Callable[[str], str]
) -> str | None:
    """The first recipe that suits one file's first records, if any does."""
    records = [{fold(str(name)): value for name, value in record.items()} for record in sample]
    for record in records:
        mapped = {name: record[fold(column)] for name, column in columns.items() if fold(column) in record}
        if kind := looks_like(record | mapped):
            return kind
    present = {name for record in records for name in record}
    # A recipe that has the very names that the user mapped comes before one that has them as roles.
    for recipe in sorted(recipes, key=lambda recipe: not all(name in recipe.fields for name in columns)):
        if all(field_named(recipe, name) for name in columns):
            fields = with_columns(recipe, columns).fields
            if all(field.optional or fold(field.column or key) in present for key, field in fields.items()):
                return recipe.name
    return None
