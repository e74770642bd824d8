"""`prepare` and `recipes`."""

import json
import time
import warnings
from collections.abc import Sequence
from typing import Any

import click

from tokentint.cli import flags as o
from tokentint.cli.notices import say
from tokentint.core.escapes import printable
from tokentint.errors import SettingError

_FOR_THE_TOKENIZER = ("preset", "pattern", "special_tokens", "tokenizer_revision")
"""`--eos-token` and its like go to `prepare`, since they may name a token that the recipe adds."""
_DECIDE_THE_RECIPE = ("recipe", "chat_template", "system", "date", "stop_tokens")


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@o.value("--tokenizer", "NAME_OR_PATH", "A hub name, a model's folder, or a tokenizer file.", required=True)
@o.value("--recipe", "NAME_OR_TOML", "Default: the fields decide.")
@o.value("--out", "DIR", "The store's folder or URL. Default: in the cache.")
@o.value("--field", "ROLE=COLUMN", "Read a field from another column.", "fields", multiple=True)
@o.value("--set", "KEY=VALUE", "Change the recipe: fields.article.max_tokens=400.", "changes", multiple=True)
@o.switch("--prompt-only", "Keep prompts for inference, with answers as references.")
@o.choice("--split-at", ["generation", "pieces", "nowhere"], "Where text is cut before encoding.")
@o.switch("--allow-special", "Let special tokens' spellings in the data be those tokens.")
@o.choice("--on-error", ["stop", "skip"], "What to do at a bad row.")
@o.value("--split", "NAME", "The data set's split, such as validation.")
@o.value("--limit", "N", "Read only the first N records.", type=int)
@o.value("--fraction", "F", "Read only the first fraction of the records.", type=float)
@o.switch("--dedupe", "Leave out exact duplicates.")
@o.value("--config", "NAME", "The hub data set's configuration.")
@o.value("--revision", "REV", "The hub data set's branch, tag or commit.")
@o.value("--download-dir", "DIR", "Where downloads are kept.")
@o.value("--url", "URL", "The base address for flan:.")
@o.value("--encoding", "NAME", "The files' text encoding.")
@o.value("--delimiter", "CHAR", "The tables' delimiter.")
@o.value("--sheet", "NAME", "The workbook's sheet.")
@o.value("--columns", "A,B,C", "Column names for a table without a header.")
@o.value("--system", "TEXT", "The system message for chats that have none.")
@o.chat
@o.tokenizer_details
@o.value("--workers", "N", "Processes. Default: one for each core.", type=int)
@o.choice("--executor", ["local", "ray"], "ray uses RAY_ADDRESS if set.")
@o.as_json
@click.option("--max-length", hidden=True)
def prepare(
    sources: Sequence[str],
    tokenizer: str,
    fields: Sequence[str],
    changes: Sequence[str],
    variables: Sequence[str],
    as_json: bool,
    max_length: str | None,
    **settings: Any,
) -> None:
    """Render and tokenize data into a store.

    A SOURCE is a file, a folder, a glob, a URL, flan: or a hub data set. If nothing has changed, the store
    is reused.
    """
    if max_length is not None:
        raise SettingError(
            "A store is not cut, so that it serves any length.\n"
            "Give --max-length to show, stats or export, or max_length to the Loader or a trainer."
        )
    started = time.perf_counter()
    from tokentint.run import head_start

    loaded = o.tokenizer_from(tokenizer, **{name: settings.pop(name) for name in _FOR_THE_TOKENIZER})
    if settings["executor"] == "local":
        head_start.begin(loaded)
    from tokentint import preparation
    from tokentint.report.summary import describe_run

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", preparation.PreparationWarning)
        store = preparation.prepare(
            list(sources),
            loaded,
            fields=o.pairs("--field", fields),
            changes=o.typed_pairs("--set", changes),
            variables=o.typed_pairs("--var", variables),
            **settings,
        )
    for message in store.warnings:
        say(f"Warning: {message}")
    if as_json:
        print(json.dumps(store.summary))
    else:
        chosen = not (variables or any(settings[name] for name in _DECIDE_THE_RECIPE))
        print(describe_run(store, time.perf_counter() - started, chosen=chosen))


@click.command()
@click.argument("name", required=False)
def recipes(name: str | None) -> None:
    """List the built-in recipes, or print one to copy and edit."""
    from tokentint.config.recipe import CHAT_RECIPES, built_in_names, load_recipe, recipe_text

    if name in CHAT_RECIPES:
        print(
            f"# {name}: {CHAT_RECIPES[name]}\n# It has no TOML. Give --chat-template FILE to change its text."
        )
    elif name:
        print(printable(recipe_text(name)), end="")
    else:
        for own in map(load_recipe, built_in_names()):
            fields = [f"[{key}]" if field.optional else key for key, field in own.fields.items()]
            fields += [own.label.column] if own.label else []
            print(f"{own.name:15}{own.description}\n{'':15}Fields: {', '.join(fields)}")
        for chat, fields_read in zip(
            CHAT_RECIPES, ("messages or conversations, [tools]", "prompt, chosen, rejected"), strict=True
        ):
            print(f"{chat:15}{CHAT_RECIPES[chat]}\n{'':15}Fields: {fields_read}")
