"""From the user's settings and a look at the data to a `Job`."""

import dataclasses
from typing import Any

from tokentint.config.preparing import PrepareSettings, TokenizerSettings
from tokentint.config.recipe import CHAT_RECIPES, Recipe, load_recipe, with_columns
from tokentint.errors import RecipeError, SettingError
from tokentint.render.choose import (
    READ_BY_CHAT,
    Sample,
    choose_recipe,
    no_such_column,
    unused_template_warnings,
)
from tokentint.render.recipes.template import TemplateRenderer
from tokentint.run.job import Job
from tokentint.sources import column_key
from tokentint.tokenize import Tokenizer, load_from_settings
from tokentint.wording import option


def make_job(samples: list[Sample], tokenizer_source: Any, settings: PrepareSettings) -> Job:
    """The tokenizer is loaded once the recipe is known, since a recipe may add tokens."""
    recipe = asked_for = settings.recipe
    columns, changes = settings.fields or {}, settings.changes or {}
    if recipe is None:
        recipe = choose_recipe(samples, columns, column_key, as_chat=bool(settings.for_chats))
    elif settings.chat_template and recipe in READ_BY_CHAT:
        recipe = "chat"
    present = columns_of(samples)
    for name, column in columns.items():
        if present and not column.isdigit() and column_key(column) not in map(column_key, present):
            raise no_such_column(name, column, present)

    if isinstance(recipe, str) and recipe in CHAT_RECIPES:
        from tokentint.render.chat.renderer import ChatRenderer, PreferenceRenderer

        replaced = asked_for in READ_BY_CHAT
        if changes:
            raise _nothing_to_change(recipe, asked_for if replaced else None)
        tokenizer = tokenizer_for(tokenizer_source, settings)
        chat_renderer = (ChatRenderer if recipe == "chat" else PreferenceRenderer)(tokenizer.facts, settings)
        if replaced:
            chat_renderer.warnings += (
                f"{option('chat_template')} was given, so the chat recipe is used in place of the "
                f"{asked_for} recipe. Pass {option('recipe', 'chat')} to confirm that, or leave out "
                f"{option('chat_template')} to keep {asked_for}.",
            )
        return Job(chat_renderer, tokenizer, settings)

    toml_recipe = with_columns(load_recipe(recipe, changes), columns)
    if settings.for_chats:
        raise SettingError(
            f"{option(settings.for_chats[0])} is for chat templates, and the {toml_recipe.name} recipe uses "
            f"none.\nLeave it out, or pass {option('recipe', 'chat')} to put the records in the model's "
            "chat template."
        )
    tokenizer = tokenizer_for(tokenizer_source, settings, toml_recipe)
    renderer = template_renderer(toml_recipe, tokenizer, settings)
    if asked_for is None:
        renderer.warnings += unused_template_warnings(renderer, tokenizer.facts, samples)
    return Job(renderer, tokenizer, settings)


def _nothing_to_change(chat_recipe: str, replaced: object) -> SettingError:
    """`replaced` is the recipe that was asked for, if a chat template took its place."""
    if replaced:
        return SettingError(
            f"{option('changes')} alters the {replaced} recipe, which {option('chat_template')} replaces.\n"
            "Leave one out."
        )
    return SettingError(
        f"{option('changes')} alters a TOML recipe, and {chat_recipe} is none.\n"
        f"Use {option('variables')} or {option('fields')}."
    )


def template_renderer(recipe: Recipe, tokenizer: Tokenizer, settings: PrepareSettings) -> TemplateRenderer:
    renderer = TemplateRenderer(
        recipe, tokenizer.facts, settings, space_after_bos=tokenizer.spec.model.prefix == "first"
    )
    if recipe.label and recipe.label.tokens:
        classes = [recipe.label.tokens[name] for name in recipe.label.names]
        ids = tuple(tuple(_label_token(token, tokenizer) for token in tokens) for tokens in classes)
        claimed = [id_ for class_ids in ids for id_ in set(class_ids)]
        if len(set(claimed)) < len(claimed):
            raise RecipeError(
                f"Two classes of the {recipe.name} recipe have the same label token, so they would tie.\n"
                "Give each class tokens of its own.",
                code="bad_label_token",
            )
        renderer.layout = dataclasses.replace(renderer.layout, label_tokens=ids)
    return renderer


def _label_token(token: str | int, tokenizer: Tokenizer) -> int:
    if isinstance(token, int):
        if 0 <= token < tokenizer.vocab_size:
            return token
    else:
        # A tokenizer that adds its own prefix space gives " bad" two tokens, and "bad" the one that is meant.
        for spelling in (token, token.strip()):
            ids = tokenizer.encode(spelling, allowed_special="all")
            if len(ids) == 1 and ids[0] != tokenizer.unk_id:
                return ids[0]
    raise RecipeError(
        f"The label token {token!r} is not one token of {tokenizer.name}, so one slot cannot predict it.\n"
        "Choose another in the recipe's [label] tokens.",
        code="bad_label_token",
    )


def tokenizer_for(source: Any, settings: TokenizerSettings, recipe: Recipe | None = None) -> Tokenizer:
    """The user's padding token beats the recipe's."""
    pad_token = settings.pad_token or (recipe.pad_token if recipe else None)
    added = recipe.added_tokens if recipe else ()
    return load_from_settings(source, dataclasses.replace(settings, pad_token=pad_token), added)


def columns_of(samples: list[Sample]) -> list[str]:
    return list(dict.fromkeys(str(name) for sample in samples for record in sample for name in record))
