"""The settings of `export`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokentint.config.batching import Fitting
from tokentint.config.declaring import invalid, setting


def _distinct_names(given: Any) -> tuple[str, ...]:
    listed = given.split(",") if isinstance(given, str) else given
    names = tuple(str(name).strip() for name in listed) if isinstance(listed, Iterable) else ()
    if not names or "" in names or len(set(names)) < len(names):
        raise invalid("columns", given, "one or more names of columns, each given once")
    return names


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Fitting):
    """What `export` takes besides the data and where it goes."""

    columns: str | Sequence[str] | None = setting(
        None, affects="neither", takes="A,B,C", convert=_distinct_names
    )
    """The columns to write, in order. They may include attention_mask and place."""
    source: Any | None = setting(None, affects="neither", takes="PATH", convert=lambda given: given)
    """For messages: the store's source, if it is not where it was."""
    transform: str | Callable[[dict[str, Any]], Any] | None = setting(
        None, affects="neither", takes="FILE.py:NAME"
    )
    """For messages: the function that the store was prepared with."""
    force: bool = setting(False, affects="neither")
    """Replace existing files that are not earlier exports."""
