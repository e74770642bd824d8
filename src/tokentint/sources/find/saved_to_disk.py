"""Folders that `save_to_disk` of `datasets` wrote. Their index files say what belongs to them."""

import json
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokentint.errors import DataError
from tokentint.sources.explaining import quoted

_STATE, _DICT = "state.json", "dataset_dict.json"


def saved_data_sets(
    paths: list[str], fetch: Callable[[str], str], where: str
) -> dict[str, dict[str, list[str]]]:
    """For each saved folder among `paths`, the shards of each of its splits. The top folder is `""`."""

    def index(path: str, key: str) -> Any:
        folder = posixpath.dirname(path)
        signs = (".arrow", "dataset_info.json")
        if not any(other.startswith(folder) and other.endswith(signs) for other in paths):
            return None
        try:
            return list(json.loads(Path(fetch(path)).read_bytes())[key])
        except (KeyError, TypeError):
            return None  # Another program's file of that name.
        except (OSError, ValueError) as error:
            fault = f"{where}: {path} cannot be read: {quoted(error, 200)}."
            message = f"{fault}\nSave or copy the data set again."
            raise DataError(message, code="source_damaged", source=where) from None

    shards: dict[str, list[str]] = {}
    for path in paths:
        folder, name = posixpath.split(path)
        if name == _STATE and (entries := index(path, "_data_files")) is not None:
            names = (entry.get("filename") if isinstance(entry, dict) else entry for entry in entries)
            shards[folder] = [posixpath.join(folder, str(name)) for name in names]
    saved = {folder: {"train": files} for folder, files in shards.items()}
    for path in paths:
        folder, name = posixpath.split(path)
        if name == _DICT and folder not in shards and (splits := index(path, "splits")):
            inside = {str(split): posixpath.join(folder, str(split)) for split in splits}
            if any(each in shards for each in inside.values()):
                # A split that has lost its index lists that file, and so is found incomplete if it is chosen.
                saved[folder] = {name: shards.get(at, [f"{at}/{_STATE}"]) for name, at in inside.items()}
    split_folders = {folder for folder in saved if folder and posixpath.dirname(folder) in saved}
    return {folder: splits for folder, splits in saved.items() if folder not in split_folders}
