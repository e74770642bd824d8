"""Where the relative paths that a user wrote start: at the working folder, or at a mixture file's."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

_START: ContextVar[str] = ContextVar("start_of_paths", default="")


@contextlib.contextmanager
def paths_start_at(folder: str) -> Iterator[None]:
    """Unlike a change of the working folder, this holds only for the calling thread."""
    token = _START.set(os.path.realpath(folder))
    try:
        yield
    finally:
        _START.reset(token)


def start_of_paths() -> str:
    return _START.get() or os.getcwd()


def to_open(name: str | os.PathLike[str]) -> str:
    """The path by which to open what the user named. Messages and places keep the name.

    >>> with paths_start_at("/project"):
    ...     to_open("data/a.csv"), to_open("/b.csv")
    ('/project/data/a.csv', '/b.csv')
    >>> to_open("data/a.csv")
    'data/a.csv'
    """
    path = os.path.expanduser(name)
    return os.path.join(_START.get(), path) if path else path
