"""Gathering one store's removals, as the rules give them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tokentint.clean.overlap.prompts import PromptSet
from tokentint.config.cleaning import DropRule
from tokentint.core.arrays import Ints, offsets_of
from tokentint.store import Store
from tokentint.store.internals import places_of_records
from tokentint.store.removals import OverlapItem, RemovalRule, Removals


class RemovalList:
    """Each record may be added once, in any order."""

    def __init__(self, test_sets: Sequence[PromptSet]) -> None:
        self.warnings = [warning for test_set in test_sets for warning in test_set.warnings]
        self._test_sets = test_sets
        self._first_items = offsets_of(np.array([len(each.items) for each in test_sets], np.int64))
        self._rows: list[tuple[int, RemovalRule, int, float]] = []
        """A record, its rule, what it matched, and its score."""

    def add_filtered(self, records: Ints, rule: DropRule) -> None:
        described = RemovalRule("filter", str(rule))
        self._rows += [(record, described, -1, 1.0) for record in records.tolist()]

    def add_overlapping(self, records: Ints, items: Ints, shares: NDArray[np.float64]) -> None:
        """`items` count through all test sets."""
        rules = [RemovalRule("overlap", test_set.info.name) for test_set in self._test_sets]
        sets = np.searchsorted(self._first_items, items, "right") - 1
        columns = (
            records.tolist(),
            [rules[number] for number in sets.tolist()],
            items.tolist(),
            shares.tolist(),
        )
        self._rows += zip(*columns, strict=True)

    def add_duplicate(self, record: int, source: str | None, original: int, similarity: float | None) -> None:
        """`source` is the original's store, if that is another. An exact duplicate has no similarity."""
        rule = RemovalRule("duplicate" if similarity is None else "near-duplicate", "", source)
        self._rows.append((int(record), rule, int(original), float(similarity or 1)))

    def finished(self, stores: Mapping[str, Store]) -> Removals:
        self._rows.sort(key=lambda row: row[0])
        rules: dict[RemovalRule, int] = {}
        items: dict[int, int] = {}
        originals: dict[str, set[int]] = defaultdict(set)
        numbers, matches = [], []
        for _, rule, matched, _ in self._rows:
            numbers.append(rules.setdefault(rule, len(rules)))
            matches.append(items.setdefault(matched, len(items)) if rule.reason == "overlap" else matched)
            if rule.source is not None:
                originals[rule.source].add(matched)
        return Removals(
            record=[row[0] for row in self._rows],
            rule=numbers,
            matched=matches,
            score=[round(row[3], 4) for row in self._rows],
            rules=list(rules),
            items=[*map(self._item, items)],
            other_places={
                name: _places(stores[name], sorted(records)) for name, records in originals.items()
            },
            test_sets=[test_set.info for test_set in self._test_sets],
            warnings=self.warnings,
        )

    def _item(self, number: int) -> OverlapItem:
        test_set = int(np.searchsorted(self._first_items, number, "right")) - 1
        return self._test_sets[test_set].items[number - int(self._first_items[test_set])]


def _places(store: Store, records: list[int]) -> dict[int, str]:
    return dict(zip(records, places_of_records(store, records), strict=True))
