"""From what the user typed to local files, downloading where that is needed."""

import glob
import os
import re
from dataclasses import dataclass, field

from tokentint.config.preparing import ReadSettings
from tokentint.core.progress import Progress
from tokentint.errors import DataError
from tokentint.sources.chunks.column_names import listed
from tokentint.sources.find.flan import flan_files
from tokentint.sources.splits import data_suffix

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Located:
    files: dict[str, str]
    """The local path of each file, by the name that messages give it."""
    warnings: list[str] = field(default_factory=list)
    has_splits: bool = False
    """The files were chosen by split, and not named one by one."""


def locate(source: str, options: ReadSettings, progress: Progress | None) -> Located:
    """A path that exists is always taken as a path."""
    path = os.path.expanduser(source.removeprefix("file://"))
    if os.path.isdir(path):
        from tokentint.sources.find.folders import folder_files

        paths, warnings = folder_files(path, options)
        return Located({path: path for path in paths}, warnings, has_splits=True)
    if os.path.exists(path):
        return Located({source: path})
    if source.startswith("flan:"):
        return _flan(source.removeprefix("flan:"), options, progress)
    if re.match("(?i)https?://", source):
        from tokentint.sources.find.copies import shown, target_for
        from tokentint.sources.find.download import Downloader

        downloader = Downloader(progress)
        copy = downloader.fetch(source, target_for(source, options))
        return Located({shown(source): str(copy)}, downloader.warnings)
    if "://" in path:
        from tokentint.sources.find.object_storage import remote_files

        return Located(*remote_files(source, options, progress))
    if glob.has_magic(path):
        return _matches(path)
    if source.startswith("hf:") or _could_be_on_hub(source):
        from tokentint.sources.find.hub_datasets import hub_files

        return Located(*hub_files(source.removeprefix("hf:"), options, progress), has_splits=True)
    raise _not_found(source, path)


def _could_be_on_hub(source: str) -> bool:
    return (
        bool(_HUB_NAME.fullmatch(source))
        and not data_suffix(source)
        and not os.path.isdir(source.split("/")[0])
    )


def _flan(names: str, options: ReadSettings, progress: Progress | None) -> Located:
    def locate_file(url: str) -> str:
        [path] = locate(url, options, progress).files.values()
        return path

    return Located(*flan_files(names, options, progress, locate_file), has_splits=True)


def _matches(pattern: str) -> Located:
    from tokentint.sources.find.folders import outside_stores

    found = sorted(glob.glob(pattern, recursive=True))
    files = outside_stores([path for path in found if os.path.isfile(path)])
    if not files:
        raise DataError(f"No file matches {pattern}.\nCheck the pattern, or name a folder without one.")
    folders = [path for path in found if os.path.isdir(path) and "**" not in pattern]
    warnings = [f"{pattern}: left out the folders {listed(folders, 5)}."] if folders else []
    return Located({path: path for path in files}, warnings)


def _not_found(source: str, path: str) -> DataError:
    import difflib

    folder, name = os.path.split(path)
    try:
        near = difflib.get_close_matches(name, os.listdir(folder or "."), n=1)
    except (OSError, ValueError):
        near = []
    if near:
        return DataError(f"{source} does not exist.\nDid you mean {os.path.join(folder, near[0])}?")
    hub = "" if data_suffix(source) else " For a data set on the hub, write hf:OWNER/NAME."
    return DataError(f"{source or 'An empty name'} does not exist.\nCheck the path.{hub}")
