"""Whether the files and roles that a mixture names exist. It reads no data, and asks no server."""

import itertools
import os
import re
from collections.abc import Iterable

from tokentint.clean.dropping import check_roles
from tokentint.config.cleaning import OverlapSet
from tokentint.config.mixture_file import MixtureFile, SourceTable, errors_at
from tokentint.config.preparing import ReadSettings
from tokentint.config.recipe import (
    CHAT_RECIPES,
    SEGMENTS_RECIPE,
    TOKENS_RECIPE,
    Recipe,
    built_in_names,
    load_recipe,
)
from tokentint.config.user_paths import to_open
from tokentint.core.pieces import TokenizerFacts
from tokentint.core.spans import Layout
from tokentint.errors import SettingError
from tokentint.render.chat.roles import ROLES
from tokentint.render.chat.template_choice import templates_by_name
from tokentint.render.recipes.parts import roles_of
from tokentint.sources.find.locate import locate
from tokentint.sources.splits import data_suffix


def check_named_files(file: MixtureFile) -> None:
    """Paths must start at the file's folder."""
    for source in file.sources:
        with errors_at(f"{source.key}.path"):
            for path in source.paths:
                _check_data(path, source.settings)
        with errors_at(source.key_of("transform")):
            _check_transform(source.settings.transform)
        with errors_at(source.key_of("overlap")):
            _check_test_sets(source.settings.overlap)
        toml_recipe(source)
    with errors_at("clean.overlap"):
        _check_test_sets(file.clean.overlap)


def check_templates(file: MixtureFile, facts: TokenizerFacts) -> None:
    for source in file.sources:
        settings = source.settings
        if settings.for_chats or settings.messages or settings.recipe in CHAT_RECIPES:
            with errors_at(source.key_of("chat_template") if settings.chat_template else source.key):
                templates_by_name(facts, settings)


def check_rule_roles(file: MixtureFile) -> None:
    """Refuse a role that no recipe in question has. Cleaning checks again, once the data has chosen one."""
    if any(source.settings.recipe in (SEGMENTS_RECIPE, TOKENS_RECIPE) for source in file.sources):
        return  # Their roles come from the data.
    layouts = [_possible_layouts(source) for source in file.sources]
    with errors_at("clean.drop"):
        check_roles(file.clean.drop, itertools.chain(*layouts))
    for source, possible in zip(file.sources, layouts, strict=True):
        with errors_at(f"{source.key}.clean.drop"):
            check_roles(source.drop, possible)


def _possible_layouts(source: SourceTable) -> list[Layout]:
    settings, chats = source.settings, [Layout("generate", ROLES), Layout("preference", ROLES)]
    if settings.recipe in CHAT_RECIPES or settings.for_chats or settings.messages:
        return chats
    if named := toml_recipe(source):
        return [Layout("generate", roles_of(named))]
    return chats + [Layout("generate", roles_of(load_recipe(name))) for name in built_in_names()]


def toml_recipe(source: SourceTable) -> Recipe | None:
    """The recipe that the source names, unless it is one without a TOML file."""
    recipe = source.settings.recipe
    if recipe is None or recipe in (*CHAT_RECIPES, SEGMENTS_RECIPE, TOKENS_RECIPE):
        return None
    with errors_at(source.key_of("recipe")):
        load_recipe(recipe)
    with errors_at(source.key_of("changes")):
        return load_recipe(recipe, source.settings.changes)


def _check_data(path: str, settings: ReadSettings) -> None:
    is_url = "://" in path.removeprefix("file://") or path.startswith(("flan:", "hf:"))
    looks_like_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII) and not data_suffix(path)
    if not is_url and not (looks_like_hub_name and not os.path.isdir(to_open(path.partition("/")[0]))):
        locate(path, settings, None)


def _check_test_sets(test_sets: Iterable[OverlapSet]) -> None:
    for test_set in test_sets:
        for path in test_set.path if isinstance(test_set.path, list) else [test_set.path]:
            if isinstance(path, str) and not os.path.exists(to_open(path)):
                _check_data(path, ReadSettings(split=test_set.split, config=test_set.config))


def _check_transform(named: object) -> None:
    home = str(named).rpartition(":")[0] or str(named)
    if home.endswith(".py") and not os.path.isfile(to_open(home)):
        message = f"There is no file {home}.\nWrite FILE.py:NAME, with the path from the mixture file."
        raise SettingError(message, code="invalid_value", setting="transform", value=named)
