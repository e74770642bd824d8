"""The records that cleaning removed from a store: which, why, and what each matched."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from tokentint.core.arrays import Ints

RemovalReason = Literal["filter", "overlap", "duplicate", "near-duplicate"]

_LISTED_AT_ONCE = 2**16


class RemovalRule(msgspec.Struct, frozen=True):
    """What some removals have in common."""

    reason: RemovalReason
    text: str
    """The filter as it would be typed, or the test set's name. Empty for duplicates."""
    source: str | None = None
    """For duplicates of the records of another store, that store's name."""


class OverlapItem(msgspec.Struct, frozen=True):
    """A test item. Its text is kept, so that it can be shown where the test set is not at hand."""

    place: str
    prompt: str


class OverlapSetInfo(msgspec.Struct, frozen=True):
    name: str
    items: int
    prompt: str
    """Where its prompts were taken from: `column "question"`."""


@dataclass(frozen=True)
class Removal:
    record: int
    place: str
    reason: RemovalReason
    rule: str
    score: float
    """The similarity, or the share of the test item's words that are covered. For a filter, 1."""
    matched_place: str | None = None
    matched_source: str | None = None
    """The name of the store that has `matched_record`, if that is another one."""
    matched_record: int | None = None
    matched_text: str | None = None
    """A test item's prompt."""

    @property
    def message(self) -> str:
        if self.reason == "filter":
            return f"It meets the rule {self.rule}."
        if self.reason == "overlap":
            return f"It has {self.score:.0%} of the test prompt at {self.matched_place}."
        if self.reason == "duplicate":
            return f"It repeats {self.matched_place}."
        return f"It is {self.score:.0%} similar to {self.matched_place}."


class Removals(msgspec.Struct, frozen=True, kw_only=True):
    """In columns, since there may be millions. The first four have a value for each removal."""

    record: list[int] = []
    """In rising order."""
    rule: list[int] = []
    """Its place in `rules`."""
    matched: list[int] = []
    """A duplicate's original record, an overlap's place in `items`, or -1."""
    score: list[float] = []
    rules: list[RemovalRule] = []
    items: list[OverlapItem] = []
    other_places: dict[str, dict[int, str]] = {}
    """For each other store, the places of its records that were matched."""
    test_sets: list[OverlapSetInfo] = []
    warnings: list[str] = []

    def __len__(self) -> int:
        return len(self.record)

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Removals":
        """Raises ValueError for other bytes. Whoever keeps them keeps a checksum too."""
        try:
            return msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    def counts(self) -> dict[str, int]:
        """The number of records for each reason."""
        counts = Counter[str]()
        for rule, count in sorted(Counter(self.rule).items()):
            counts[self.rules[rule].reason] += count
        return dict(counts)

    def listed(self, places_of_records: Callable[[Ints], list[str]]) -> Iterator[Removal]:
        for start in range(0, len(self), _LISTED_AT_ONCE):
            block = range(start, min(start + _LISTED_AT_ONCE, len(self)))
            originals = [self.matched[at] for at in block if self._repeats_own_record(at)]
            records = np.unique([*self.record[block.start : block.stop], *originals])
            places = dict(zip(records.tolist(), places_of_records(records), strict=True))
            yield from (self._removal(at, places) for at in block)

    def _repeats_own_record(self, at: int) -> bool:
        rule = self.rules[self.rule[at]]
        return rule.reason in ("duplicate", "near-duplicate") and rule.source is None

    def _removal(self, at: int, places: dict[int, str]) -> Removal:
        record, rule, matched = self.record[at], self.rules[self.rule[at]], self.matched[at]
        common = record, places[record], rule.reason, rule.text, self.score[at]
        if rule.reason == "filter":
            return Removal(*common)
        if rule.reason == "overlap":
            item = self.items[matched]
            return Removal(*common, matched_place=item.place, matched_text=item.prompt)
        place = places[matched] if rule.source is None else self.other_places[rule.source][matched]
        return Removal(*common, matched_place=place, matched_source=rule.source, matched_record=matched)
