"""What a store notes of its inputs, so that its records can be read again."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from tokentint.config.preparing import ChatSettings, PrepareSettings, ReadSettings, RecipeSettings
from tokentint.config.user_paths import start_of_paths, to_open
from tokentint.core.progress import Progress
from tokentint.render.recipes.template import TemplateRenderer
from tokentint.run.building.hashers import hashers_for
from tokentint.run.job import Job
from tokentint.sources import Source, open_source
from tokentint.sources.chunks.chunk import chunk_bytes
from tokentint.store.format.manifest import StoreInputs

_NOT_NOTED = ("chat_template", "changes", "transform")
"""The store's tokenizer has the template, and the noted recipe has the changes. A manifest names no code."""


def read_settings(settings: PrepareSettings) -> PrepareSettings:
    """A fraction is of all the records, so the readers may not stop at the limit."""
    return settings if settings.fraction is None else replace(settings, limit=None)


@contextlib.contextmanager
def open_for_build(given: Any, settings: PrepareSettings, progress: Progress) -> Iterator[Source]:
    """The source, hashed by other processes where that pays."""
    with (
        hashers_for(settings) as hashers,
        open_source(given, read_settings(settings), progress, hashers=hashers) as source,
    ):
        yield source


def note_inputs(given: Any, source: Source, job: Job) -> StoreInputs:
    """`given` is the source as the user named it."""
    named = given if isinstance(given, list | tuple) else [given]
    sources = None
    if all(isinstance(each, str | os.PathLike) for each in named):
        sources = [_without_secret(os.fsdecode(each), job.settings) for each in named]
    elif all(map(os.path.isfile, source.names)):  # Paths from an iterator, such as `Path.glob`.
        sources = list(source.names)
    folder = ""
    with contextlib.suppress(OSError):  # The working folder may have been removed.
        folder = start_of_paths()
    inputs = StoreInputs(
        sources=sources,
        folder=folder,
        digest=source.digest,
        chunk_bytes=chunk_bytes(),
        settings=_noted_settings(job),
        transformed=job.settings.transform is not None,
    )
    try:
        return msgspec.json.decode(msgspec.json.encode(inputs, enc_hook=float), type=StoreInputs)
    except UnicodeError:  # JSON cannot hold a path that is not UTF-8.
        return msgspec.structs.replace(inputs, sources=None, folder="")


def _without_secret(source: str, settings: ReadSettings) -> str:
    """A URL with a password or a signature gives way to its downloaded copy, or else loses them."""
    if "://" not in source or source.startswith("file://"):
        return source
    from tokentint.sources.find.copies import shown, target_for

    if shown(source) != source and re.match("(?i)https?://", source):
        return str(target_for(source, settings))
    return shown(source)


def _noted_settings(job: Job) -> dict[str, Any]:
    settings, renderer = job.settings, job.renderer
    declared = ReadSettings.declared() | RecipeSettings.declared() | ChatSettings.declared()
    noted = {
        name: getattr(settings, name)
        for name, setting in declared.items()
        if name not in _NOT_NOTED and getattr(settings, name) != setting.default
    }
    noted["recipe"] = renderer.name
    if isinstance(renderer, TemplateRenderer):
        noted["recipe"] = renderer.recipe
        for name in ("fields", "keep", "added_tokens"):  # They are in the recipe by now.
            noted.pop(name, None)
    if settings.allow_special:
        noted["allow_special"] = True
    if settings.download_dir is not None:
        noted["download_dir"] = os.path.abspath(to_open(settings.download_dir))
    if settings.url is not None:
        from tokentint.sources.find.copies import shown

        noted["url"] = shown(settings.url)
    if settings.variables:  # A template takes whatever `json` can write, which is more than msgspec can.
        noted["variables"] = json.loads(json.dumps(dict(settings.variables)))
    return noted
