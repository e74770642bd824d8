"""Saying which of a trainer's data sets an error is about."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tokentint.errors import TokentintError


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Otherwise "No example is left" reads as if it were about the training data."""
    try:
        yield
    except TokentintError as error:
        raise error.within(f"{name}: ") from None


def evaluation_name(key: Any = None) -> str:
    """
    >>> evaluation_name(), evaluation_name("maths")
    ('The evaluation set (eval_dataset)', "The evaluation set 'maths' (in eval_dataset)")
    """
    if key is None:
        return "The evaluation set (eval_dataset)"
    return f"The evaluation set {key!r} (in eval_dataset)"
