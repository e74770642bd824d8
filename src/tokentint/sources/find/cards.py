"""A data set's card: the YAML that declares its configurations and their files."""

import glob
import posixpath
import re
from collections.abc import Callable, Collection
from typing import Any

from tokentint.errors import DataError
from tokentint.sources.explaining import listed, no_such, quoted, source_error
from tokentint.wording import option

README = "README.md"
YAML_CARD = ".huggingface.yaml"
"""What it declares overrules the README."""

_NEVER_MATCHED = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def read_card(read: Callable[[str], bytes]) -> dict[str, Any]:
    """The YAML at the top of a data set's README and in its `.huggingface.yaml`, if it has configurations.

    `read` gives the bytes of a file by its name, or none if there is no such file.
    """
    top = re.match(rb"(?s)(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\n---", read(README))
    return _parsed(top[1] if top else b"", README) | _parsed(read(YAML_CARD), YAML_CARD)


def _parsed(text: bytes, name: str) -> dict[str, Any]:
    if b"configs" not in text:
        return {}
    import yaml

    try:
        card = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        message = f"The YAML in the data set's {name} is not valid: {quoted(error, 200)}.\nMend it."
        raise DataError(message, code="bad_card") from None
    return card if isinstance(card, dict) else {}


def declared_configs(card: Any) -> list[dict[str, Any]]:
    configs = card.get("configs") if isinstance(card, dict) else None
    return [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []


def choose_config(configs: list[dict[str, Any]], asked: str | None, where: str) -> dict[str, Any]:
    named = {str(config.get("config_name", "default")): config for config in configs}
    if asked is not None:
        if asked not in named:
            raise no_such("configuration", "config", where, asked, named)
        return named[asked]
    defaults = [config for name, config in named.items() if config.get("default") or name == "default"]
    if defaults or len(named) == 1:
        return (defaults or configs)[0]
    predicate = f"has several configurations.\nPass {option('config')} with one of {listed(named, 40)}."
    raise source_error("unknown_config", where, predicate, name=None, choices=list(named))


def declared_patterns(data_files: Any, folder: str) -> dict[str, list[str]]:
    """Each split's patterns, from the top of the data set.

    >>> declared_patterns([{"split": "test", "path": "./p[0-2].csv"}], "data")
    {'test': ['data/p[0-2].csv']}
    """
    if isinstance(data_files, dict):
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    patterns: dict[str, list[str]] = {}
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
        patterns.setdefault(str(split or "train"), []).extend(
            posixpath.normpath(posixpath.join(folder, str(path)))
            for path in (paths if isinstance(paths, list) else [paths])
        )
    return patterns


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """The paths that a card's pattern matches. Hidden ones match only where it spells their first signs.

    >>> matching("**/p[!3].*", ["a/p1.csv", "p2.csv", "p3.csv", ".old/p1.csv"])
    ['a/p1.csv', 'p2.csv']
    """
    if not glob.has_magic(pattern):
        return [pattern] if pattern in paths else []
    from fsspec.utils import glob_translate

    # fsspec refuses `**` within a name, as in `data/**.csv`, which older cards have. It spans folders.
    marked = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "\0", pattern)
    try:
        matches = re.compile(glob_translate(marked).replace("\0", ".*")).match
    except (ValueError, re.error):
        message = f"The data set's card has the invalid pattern {quoted(pattern)}.\nMend it."
        raise DataError(message, code="bad_card") from None
    ignored = set(_NEVER_MATCHED) - {posixpath.basename(pattern)}
    matched = [path for path in paths if matches(path) and hidden_parts(path) == hidden_parts(pattern)]
    return [path for path in matched if posixpath.basename(path) not in ignored]


def hidden_parts(path: str) -> int:
    """How many of a path's parts start with a dot, or are folders such as `__pycache__`."""
    *folders, name = path.split("/")
    return sum(part.startswith((".", "__")) for part in folders) + int(name.startswith("."))
