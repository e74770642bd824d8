"""`tokentint.prepare`: from a source to a store."""

import contextlib
import datetime
import functools
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from tokentint.core.escapes import printable
from tokentint.core.pieces import SplitAt
from tokentint.core.progress import Bar
from tokentint.core.user_cache import cache_folder
from tokentint.errors import DataError, RecipeError, SettingError
from tokentint.run.build import Build, build_store, stop_at_bad_row
from tokentint.run.executor import start_executor
from tokentint.run.setup import ChatSettings, RecipeLike, make_job, tokenizer_loader
from tokentint.sources import ReadOptions, Source, open_source
from tokentint.store import Store, writing
from tokentint.store.opening import is_remote
from tokentint.store.passes.choosing import share_of

OnError = Literal["stop", "skip"]
ExecutorName = Literal["local", "ray"]


class PreparationWarning(UserWarning):
    """Something was guessed, skipped or changed. `Store.warnings` has the same sentences."""


def prepare(
    source: Any,
    tokenizer: Any,
    *,
    recipe: RecipeLike | None = None,
    out: str | os.PathLike[str] | None = None,
    fields: Mapping[str, str] | None = None,
    changes: Mapping[str, Any] | None = None,
    prompt_only: bool = False,
    split_at: SplitAt = "generation",
    allow_special: bool = False,
    on_error: OnError = "stop",
    split: str | None = None,
    limit: int | None = None,
    fraction: float | None = None,
    dedupe: bool = False,
    config: str | None = None,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    url: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
    columns: Sequence[str] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    system: str | None = None,
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | str | None = None,
    stop_tokens: Sequence[str] = (),
    tokenizer_preset: str | None = None,
    bos_token: str | None = None,
    eos_token: str | None = None,
    pad_token: str | None = None,
    workers: int | None = None,
    executor: ExecutorName = "local",
    progress: bool | None = None,
) -> Store:
    """Render and tokenize a source into a store, or reuse the store if nothing has changed.

    Args:
        source: Files, folders, globs, URLs, `flan:` or a hub data set; or any iterable of dicts.
        tokenizer: A hub name, folder or file, a transformers tokenizer, or what `load_tokenizer` gives.
        recipe: A built-in's name, a TOML file or a `Recipe`. By default the fields decide.
        out: The store's folder or URL. By default one in the user's cache folder.
        fields: For a field or role of the recipe, the column to read: `{"response": "answer"}`.
        changes: Dotted keys to change in the recipe: `{"fields.article.max_tokens": 400}`.
        prompt_only: Keep only the prompts, for inference, each with its answer as `reference`.
        split_at: Where the text is cut before encoding: at `generation`, into `pieces`, or `nowhere`.
        allow_special: Let a special token's spelling inside a record become that token.
        on_error: At a bad row, `stop` with its place, or `skip` it and list it in the store.
        split, config, revision: Which part and version of a data set to read.
        limit, fraction: Read only the first so many records, or the first fraction of them.
        dedupe: Leave out each example that equals an earlier one.
        download_dir, url: Where downloads are kept, and the base URL for `flan:`.
        encoding, delimiter, sheet, columns: How to read a file that does not show it.
        chat_template: A Jinja file, or its text, in place of the tokenizer's.
        system: The system message for conversations that have none.
        variables: For the chat template: `{"enable_thinking": False}`.
        date: The day for a chat template that reads the clock. By default today.
        stop_tokens: The tokens that end a turn, in place of those that the chat template shows.
        tokenizer_preset: The split pattern and special tokens for a tiktoken rank file.
        bos_token, eos_token, pad_token: In place of the tokenizer's own.
        workers: Processes, or tasks at once on Ray. By default one for each core.
        executor: `ray` uses the cluster in `RAY_ADDRESS`, or starts a local one.
        progress: Show a bar. By default only in a terminal or a notebook.
    """
    _check_choice("split_at", split_at, SplitAt)
    _check_choice("on_error", on_error, OnError)
    _check_choice("executor", executor, ExecutorName)
    limit, workers = _count("--limit", limit), _count("--workers", workers)
    if fraction == 0:
        raise SettingError("--fraction is 0, which takes no record. Give one above 0, up to 1.")
    _check_type("out", out, str | os.PathLike, "a folder or a URL")
    for name, table in (("fields", fields), ("changes", changes), ("variables", variables)):
        _check_type(name, table, Mapping, "a dict")
        for text in [*(table or ()), *(table.values() if table and name == "fields" else ())]:
            _check_type(f"An entry of {name}", text, str, "a string")
    if isinstance(columns, str):
        columns = [name.strip() for name in columns.split(",")]
    reading = ReadOptions(
        split=split,
        config=config,
        revision=revision,
        download_dir=download_dir,
        url=url,
        encoding=encoding,
        delimiter=delimiter,
        sheet=sheet,
        columns=None if columns is None else tuple(columns),
        limit=limit if fraction is None else None,
    )
    with Bar(progress) as bar, open_source(source, reading, bar.update) as opened, _with_guesses(opened):
        job = make_job(
            opened.samples(),
            tokenizer_loader(
                tokenizer, tokenizer_preset, bos_token=bos_token, eos_token=eos_token, pad_token=pad_token
            ),
            recipe=recipe,
            changes=changes or {},
            columns=fields or {},
            chat=ChatSettings(chat_template, system, variables, date, stop_tokens),
            prompt_only=prompt_only,
            split_at=split_at,
            allow_special=allow_special,
        )
        if fraction is not None:
            share = share_of(opened.count(), fraction, "--fraction")
            limit = min(share, limit or share)
        build = Build(opened, job, limit, dedupe)
        store = _find_or_build(build, out, bar, executor, workers, stop=on_error == "stop")
    for message in store.warnings:
        warnings.warn(printable(message), PreparationWarning, stacklevel=2)
    return store


@contextlib.contextmanager
def _with_guesses(source: Source) -> Iterator[None]:
    """What the reader had to guess is often the cause of an error further on."""
    try:
        yield
    except (DataError, RecipeError) as error:
        error.args = ("\n".join([str(error), *(f"Note: {warning}" for warning in source.warnings)]),)
        raise


def _count(name: str, value: Any) -> int | None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 1):
        raise SettingError(f"{name} is {value!r}, and must be a whole number from 1 up.")
    return None if value is None else int(value)


def _check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise SettingError(f"{name} is {value!r}, and must be {wanted}.")


def _check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise SettingError(f"{name} is {value!r}, and must be one of: {', '.join(get_args(choices))}.")


def _find_or_build(
    build: Build,
    out: str | os.PathLike[str] | None,
    bar: Bar,
    executor: ExecutorName,
    workers: int | None,
    *,
    stop: bool,
) -> Store:
    key, remote, uploaded = build.key, None, False
    if is_remote(out):
        from tokentint.store.remote import RemoteStore

        remote = RemoteStore(str(out), bar.update)
        folder, uploaded = remote.cache, remote.holds(key)
    else:
        folder = (cache_folder("stores") / key if out is None else Path(os.path.expanduser(out))).absolute()

    with contextlib.ExitStack() as stack:
        # Reuse takes no lock, so it works on a store that cannot be written.
        manifest = writing.finished_build(folder, key)
        reused = True
        if manifest is None:
            stack.enter_context(writing.claim(folder, lambda: bar.update("Waiting for another run", 0, None)))
            manifest = writing.finished_build(folder, key)
        if manifest is None:
            start = functools.partial(start_executor, executor, workers)
            manifest, reused = build_store(folder, build, start, bar, stop=stop), False
        else:
            writing.link_tokenizer(folder, manifest.key)
            manifest = build.renamed(manifest)
            if stop:
                stop_at_bad_row(folder, manifest)
        if remote is None:
            return Store(folder, manifest, reused=reused)
        if not uploaded:
            remote.upload(manifest)
        return Store(folder, manifest, reused=uploaded, url=remote.url)
