"""Files that an export or a report must never replace."""

import os
from pathlib import Path

from tokentint.errors import SettingError
from tokentint.store import Store


def check_target(path: Path, store: Store) -> None:
    """Refuse the data that a store was prepared from, and the store's own files."""
    if not os.path.isfile(path):
        return
    if any(os.path.exists(source) and path.samefile(source) for source in store.summary["sources"]):
        raise SettingError(f"{path} is the data that the store was prepared from. Choose another name.")
    folder, real = Path(store.path).resolve(), path.resolve()
    if real == folder / "manifest.json" or real.is_relative_to(folder / "builds"):
        raise SettingError(f"{path} is part of the store. Choose another name.")
