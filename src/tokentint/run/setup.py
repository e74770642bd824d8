"""From the user's settings and a look at the data to a `Job`."""

import dataclasses
import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokentint.config.recipe import CHAT_RECIPES, Recipe, load_recipe, with_columns
from tokentint.core.pieces import SplitAt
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
from tokentint.tokenize import Tokenizer, load_tokenizer

RecipeLike = str | os.PathLike[str] | Recipe


@dataclass(frozen=True)
class ChatSettings:
    """The settings that only a chat template takes. `tokentint.prepare` describes each."""

    chat_template: str | os.PathLike[str] | None = None
    system: str | None = None
    variables: Mapping[str, Any] | None = None
    date: datetime.date | str | None = None
    stop_tokens: Sequence[str] = ()

    @property
    def given(self) -> list[str]:
        flags = ("--chat-template", "--system", "--var", "--date", "--stop-token")
        return [flag for flag, value in zip(flags, vars(self).values(), strict=True) if value]

    def options(self, **more: Any) -> Any:
        from tokentint.render.chat import ChatOptions

        try:
            date = datetime.date.fromisoformat(self.date) if isinstance(self.date, str) else self.date
        except ValueError:
            raise SettingError(f"--date is {self.date!r}.\nWrite the day as in 2026-01-31.") from None
        return ChatOptions(
            template=_template_text(self.chat_template),
            system=self.system,
            variables=dict(self.variables or {}),
            date=date,
            stop_tokens=(self.stop_tokens,) if isinstance(self.stop_tokens, str) else tuple(self.stop_tokens),
            **more,
        )


def _template_text(template: str | os.PathLike[str] | None) -> str | None:
    if template is None or (isinstance(template, str) and ("{{" in template or "{%" in template)):
        return template
    try:
        return Path(os.path.expanduser(template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise RecipeError(
            f"Cannot read the chat template {template}: {cause}.\nGive --chat-template a Jinja file."
        ) from None


def make_job(
    samples: list[Sample],
    load: Callable[..., Tokenizer],
    *,
    recipe: RecipeLike | None,
    changes: Mapping[str, Any],
    columns: Mapping[str, str],
    chat: ChatSettings,
    prompt_only: bool,
    split_at: SplitAt,
    allow_special: bool,
) -> Job:
    """`load` gives the tokenizer, and takes the tokens that the recipe adds."""
    asked_for = recipe
    if recipe is None:
        recipe = choose_recipe(samples, columns, column_key, as_chat=bool(chat.given))
    elif chat.chat_template and recipe in READ_BY_CHAT:
        recipe = "chat"
    present = columns_of(samples)
    for name, column in columns.items():
        if present and not column.isdigit() and column_key(column) not in map(column_key, present):
            raise no_such_column(name, column, present)

    if isinstance(recipe, str) and recipe in CHAT_RECIPES:
        from tokentint.render.chat import ChatRenderer, PreferenceRenderer

        replaced = asked_for in READ_BY_CHAT
        if changes and replaced:
            raise SettingError(
                f"--set changes the {asked_for} recipe, which --chat-template replaces.\nLeave one out."
            )
        if changes:
            raise SettingError(f"--set changes a TOML recipe, and {recipe} is none.\nUse --var or --field.")
        options = chat.options(fields=dict(columns), prompt_only=prompt_only)
        tokenizer = load()
        chat_renderer = (ChatRenderer if recipe == "chat" else PreferenceRenderer)(tokenizer.facts, options)
        if replaced:
            chat_renderer.warnings += (
                f"--chat-template was given, so the chat recipe is used in place of the {asked_for} recipe. "
                f"Pass --recipe chat to confirm that, or leave out --chat-template to keep {asked_for}.",
            )
        return Job(chat_renderer, tokenizer, split_at, allow_special)

    own = with_columns(load_recipe(recipe, changes), columns)
    if chat.given:
        raise SettingError(
            f"{chat.given[0]} is for chat templates, and the {own.name} recipe uses none.\n"
            "Leave it out, or pass --recipe chat to put the records in the model's chat template."
        )
    tokenizer = load(added_tokens=own.added_tokens, pad_token=own.pad_token)
    renderer = template_renderer(own, tokenizer, prompt_only=prompt_only, allow_special=allow_special)
    if asked_for is None:
        renderer.warnings += unused_template_warnings(renderer, tokenizer.facts, samples)
    return Job(renderer, tokenizer, split_at, allow_special)


def template_renderer(
    recipe: Recipe, tokenizer: Tokenizer, *, prompt_only: bool, allow_special: bool
) -> TemplateRenderer:
    renderer = TemplateRenderer(
        recipe,
        tokenizer.facts,
        prompt_only=prompt_only,
        allow_special=allow_special,
        space_after_bos=tokenizer.spec.model.prefix == "first",
    )
    if recipe.label and recipe.label.tokens:
        tokens = [recipe.label.tokens[name] for name in recipe.label.names]
        ids = tuple(tuple(_label_token(token, tokenizer) for token in own) for own in tokens)
        if len({id_ for own in ids for id_ in own}) < sum(len(set(own)) for own in ids):
            raise RecipeError(
                f"Two classes of the {recipe.name} recipe have the same label token, so they would tie.\n"
                "Give each class tokens of its own."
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
        "Choose another in the recipe's [label] tokens."
    )


def tokenizer_loader(source: Any, preset: str | None, **settings: Any) -> Callable[..., Tokenizer]:
    """Loads the tokenizer once the recipe is known. The user's padding token beats the recipe's."""

    def load(added_tokens: Sequence[str] = (), pad_token: str | None = None) -> Tokenizer:
        own = settings | {"pad_token": settings.get("pad_token") or pad_token}
        return load_tokenizer(source, preset, added_tokens=added_tokens, **own)

    return load


def columns_of(samples: list[Sample]) -> list[str]:
    return list(dict.fromkeys(str(name) for sample in samples for record in sample for name in record))
