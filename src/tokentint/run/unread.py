"""The columns that hold something, and that the recipe does not read."""

from collections.abc import Iterable

from tokentint.core.records import Records
from tokentint.store.format.shard import Tally

_MOST = 100
"""Records whose keys are themselves data have any number of columns."""


def unread_in_chunk(records: Records) -> list[str]:
    """In the order in which they first hold something, so that the size of chunks does not show."""
    first_rows = records.unread()
    return sorted(filter(None, first_rows), key=first_rows.__getitem__)[:_MOST]


def unread_in_store(tallies: Iterable[Tally]) -> list[str]:
    names = list(dict.fromkeys(name for tally in tallies for name in tally.unread))[:_MOST]
    return [f"the unnamed column {name}" if name.isdigit() else name for name in names]
