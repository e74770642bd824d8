"""Where stores and downloads go when the user names no place."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for `kind` under `TOKENTINT_CACHE`, or under the user's cache folder. It may not exist."""
    root = os.environ.get("TOKENTINT_CACHE")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("tokentint")
    return Path(os.path.expanduser(root)) / kind
