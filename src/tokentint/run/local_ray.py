"""Keeping a Ray that tokentint starts on this machine. No other module uses Ray's private names."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from tokentint.errors import SettingError

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Ray nodes started in this block listen on loopback only, and contact nobody.

    Ray's API server asks the cloud metadata addresses where it is, even with usage statistics and the
    dashboard off, and no setting stops that. Tasks do not need that server, so it is not started.
    Where a release of Ray lacks either private name, the block is not entered.
    """
    with contextlib.ExitStack() as undo:
        try:
            _replace(undo, importlib.import_module("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False)
            node = importlib.import_module("ray._private.node").Node
            _replace(undo, node, "start_api_server", lambda *_, **__: None)
        except (ImportError, AttributeError) as error:
            raise SettingError(
                f"This release of Ray cannot be kept on loopback, so no local one is started: {error}.\n"
                'Install a known one with: pip install "tokentint[ray]". Or set RAY_ADDRESS to your cluster.',
                code="unsupported_ray",
            ) from None
        for name, value in _ENVIRONMENT.items():
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    """Raises AttributeError for a name that is not there: setting it would then change nothing in Ray."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
