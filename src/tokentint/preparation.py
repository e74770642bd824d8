"""`tokentint.prepare`: from a source to a store."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokentint.config.declaring import keywords_of
from tokentint.config.preparing import PrepareSettings
from tokentint.core.escapes import printable
from tokentint.core.progress import Bar
from tokentint.core.user_cache import cache_folder
from tokentint.errors import DataError, RecipeError
from tokentint.run.build import Build, build_store, stop_at_bad_row
from tokentint.run.setup import make_job
from tokentint.sources import Source, open_source
from tokentint.store import Store, writing
from tokentint.store.opening import is_remote
from tokentint.store.passes.choosing import share_of
from tokentint.wording import warn


class PreparationWarning(UserWarning):
    """Something was guessed, skipped or changed. `Store.warnings` has the same sentences.

    To silence it:

        warnings.simplefilter("ignore", PreparationWarning)
    """


@dataclass(frozen=True)
class _Inputs:
    source: Any
    tokenizer: Any


@dataclass(frozen=True)
class _PrepareArguments(PrepareSettings, _Inputs):
    """What `prepare` takes: the inputs, and then the settings."""


@keywords_of(_PrepareArguments)
def prepare(given: _PrepareArguments) -> Store:
    """Render and tokenize a source into a store, or reuse the store if nothing has changed.

    `source` is files, folders, globs, URLs, `flan:` or a hub data set; or any iterable of dicts.
    `tokenizer` is a hub name, folder or file, a transformers tokenizer, or what `load_tokenizer` gives.

    >>> data = prepare([{"prompt": "Opposite of up:", "completion": " down"}], "openai-community/gpt2")
    >>> data[0].text, data[0].labels.tolist()
    ('Opposite of up: down<|endoftext|>', [-100, -100, -100, -100, -100, 866, 50256])
    """
    settings = PrepareSettings.part_of(given)
    # A fraction is of all the records, so the readers may not stop at the limit.
    reading = settings if settings.fraction is None else replace(settings, limit=None)
    with (
        Bar(settings.progress) as bar,
        open_source(given.source, reading, bar.update) as source,
        _with_guesses(source),
    ):
        job, limit = make_job(source.samples(), given.tokenizer, settings), settings.limit
        if settings.fraction is not None:
            share = share_of(source.count(), settings.fraction, "fraction")
            limit = min(share, limit or share)
        store = _find_or_build(Build(source, job, limit), bar)
    for message in store.warnings:
        warn(printable(message), PreparationWarning, stacklevel=3)
    return store


@contextlib.contextmanager
def _with_guesses(source: Source) -> Iterator[None]:
    """What the reader had to guess is often the cause of an error further on."""
    try:
        yield
    except (DataError, RecipeError) as error:
        error.within(after="".join(f"\nNote: {warning}" for warning in source.warnings))
        raise


def _find_or_build(build: Build, bar: Bar) -> Store:
    out = build.job.settings.out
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
            manifest, reused = build_store(folder, build, bar), False
        else:
            writing.link_tokenizer(folder, manifest.key)
            manifest = build.renamed(manifest)
            if build.stops_at_bad_row:
                stop_at_bad_row(folder, manifest)
        if remote is None:
            return Store(folder, manifest, reused=reused)
        if not uploaded:
            remote.upload(manifest)
        return Store(folder, manifest, reused=uploaded, url=remote.url)
