"""The text of a removed record, and of what it matched."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tokentint.clean.block_scan import scan
from tokentint.clean.own_text import CONTEXT_ROLES, OwnText
from tokentint.store import Store
from tokentint.store.internals import built_records
from tokentint.store.removals import Removal


class RemovalTexts(NamedTuple):
    """A record's text has a line or more for each message or field, such as `user: Why?`."""

    text: str
    matched_text: str | None
    """The record that stayed, or the test item's prompt. None for a filter, or if its store was not given."""


def removal_texts(
    store: Store, removals: Sequence[Removal], others: Mapping[str, Store] | None = None
) -> list[RemovalTexts]:
    """For removals from `store`. `others` are the stores that were cleaned with it, or parts of them."""
    wanted: dict[str | None, set[int]] = defaultdict(set)
    for removal in removals:
        wanted[None].add(removal.record)
        if removal.matched_record is not None:
            wanted[removal.matched_source].add(removal.matched_record)
    texts: dict[tuple[str | None, int | None], str] = {}
    for name, records in wanted.items():
        if (holder := store if name is None else (others or {}).get(name)) is not None:
            chosen = np.array(sorted(records))
            for _, block in scan({"": built_records(holder, chosen)}, _as_lines, workers=1):
                texts |= {(name, record): text for record, text in block.items()}
    return [
        RemovalTexts(
            texts[None, each.record], texts.get((each.matched_source, each.matched_record), each.matched_text)
        )
        for each in removals
    ]


def _as_lines(_: str, text: OwnText) -> dict[int, str]:
    """The system message and tools come last: they are long, and seldom the reason."""
    order = np.lexsort((text.has_role(*CONTEXT_ROLES), text.owner))
    roles = [text.layout.roles[role] for role in text.role[order].tolist()]
    lines = [f"{role}: {passage}" for role, passage in zip(roles, text.texts(order), strict=True)]
    bounds = text.first_passages.tolist()
    return {
        record: "\n".join(lines[bounds[at] : bounds[at + 1]])
        for at, record in enumerate(text.records.tolist())
    }
