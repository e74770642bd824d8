"""`prepare` and `recipes`."""

import json
import sys
import time
import warnings
from typing import Annotated, Literal

from typer import Argument, Option

from tokentint.cli import options as o
from tokentint.cli.options import text
from tokentint.errors import SettingError
from tokentint.escapes import printable


def prepare(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Files, folders, globs, URLs, flan: or a hub data set.")
    ],
    tokenizer: o.TokenizerName,
    recipe: Annotated[str | None, text("NAME_OR_TOML", "Default: the fields decide.")] = None,
    out: Annotated[str | None, text("DIR", "The store's folder or URL. Default: in the cache.")] = None,
    field: Annotated[list[str] | None, text("ROLE=COLUMN", "Read a field from another column.")] = None,
    changes: Annotated[
        list[str] | None, text("KEY=VALUE", "Change the recipe: fields.article.max_tokens=400.", "--set")
    ] = None,
    prompt_only: Annotated[
        bool, Option("--prompt-only", help="Keep prompts for inference, with answers as references.")
    ] = False,
    split_at: Annotated[
        Literal["generation", "pieces", "nowhere"], Option(help="Where text is cut before encoding.")
    ] = "generation",
    allow_special: Annotated[
        bool, Option("--allow-special", help="Let special tokens' spellings in the data be those tokens.")
    ] = False,
    on_error: Annotated[Literal["stop", "skip"], Option(help="What to do at a bad row.")] = "stop",
    split: Annotated[str | None, text("NAME", "The data set's split, such as validation.")] = None,
    limit: Annotated[int | None, text("N", "Read only the first N records.")] = None,
    fraction: Annotated[float | None, text("F", "Read only the first fraction of the records.")] = None,
    dedupe: Annotated[bool, Option("--dedupe", help="Leave out exact duplicates.")] = False,
    config: Annotated[str | None, text("NAME", "The hub data set's configuration.")] = None,
    revision: Annotated[str | None, text("REV", "The hub data set's branch, tag or commit.")] = None,
    download_dir: Annotated[str | None, text("DIR", "Where downloads are kept.")] = None,
    url: Annotated[str | None, text("URL", "The base address for flan:.", "--url")] = None,
    encoding: Annotated[str | None, text("NAME", "The files' text encoding.")] = None,
    delimiter: Annotated[str | None, text("CHAR", "The tables' delimiter.")] = None,
    sheet: Annotated[str | None, text("NAME", "The workbook's sheet.")] = None,
    columns: Annotated[str | None, text("A,B,C", "Column names for a table without a header.")] = None,
    chat_template: o.ChatTemplate = None,
    system: Annotated[str | None, text("TEXT", "The system message for chats that have none.")] = None,
    variables: o.Variables = None,
    date: o.Date = None,
    stop_tokens: o.StopTokens = None,
    tokenizer_preset: o.Preset = None,
    tokenizer_pattern: o.Pattern = None,
    special_tokens: o.SpecialTokens = None,
    tokenizer_revision: o.TokenizerRevision = None,
    bos_token: o.NamedToken = None,
    eos_token: o.NamedToken = None,
    pad_token: o.NamedToken = None,
    workers: Annotated[int | None, text("N", "Processes. Default: one for each core.")] = None,
    executor: Annotated[Literal["local", "ray"], Option(help="ray uses RAY_ADDRESS if set.")] = "local",
    as_json: o.AsJson = False,
    max_length: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Render and tokenize data into a store, or reuse the store if nothing has changed."""
    if max_length is not None:
        raise SettingError(
            "A store is not cut, so that it serves any length.\n"
            "Give --max-length to show, stats or export, or max_length to the Loader or a trainer."
        )
    started = time.perf_counter()
    from tokentint.run import head_start

    loaded = o.tokenizer_from(
        tokenizer,
        tokenizer_preset,
        tokenizer_pattern,
        special_tokens,
        tokenizer_revision,
        bos_token=bos_token,
        eos_token=eos_token,
    )
    if executor == "local":
        head_start.begin(loaded)
    from tokentint import preparation
    from tokentint.report.summary import describe_run

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", preparation.PreparationWarning)
        store = preparation.prepare(
            sources,
            loaded,
            recipe=recipe,
            out=out,
            fields=o.pairs("--field", field),
            changes=o.typed_pairs("--set", changes),
            prompt_only=prompt_only,
            split_at=split_at,
            allow_special=allow_special,
            on_error=on_error,
            split=split,
            limit=limit,
            fraction=fraction,
            dedupe=dedupe,
            config=config,
            revision=revision,
            download_dir=download_dir,
            url=url,
            encoding=encoding,
            delimiter=delimiter,
            sheet=sheet,
            columns=columns,
            chat_template=chat_template,
            system=system,
            variables=o.typed_pairs("--var", variables),
            date=date,
            stop_tokens=stop_tokens or (),
            pad_token=pad_token,
            workers=workers,
            executor=executor,
        )
    for message in store.warnings:
        print(f"Warning: {printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps(store.summary))
    else:
        print(
            describe_run(
                store,
                time.perf_counter() - started,
                chosen=recipe is None and not (chat_template or system or variables),
            )
        )


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", show_default=False)] = None) -> None:
    """List the built-in recipes, or print one to copy and edit."""
    from tokentint.render.recipe import CHAT_RECIPES, built_in_names, load_recipe, recipe_text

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
