"""For each rule of cleaning, a few of the records that it removed, beside what they matched."""

import functools
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from tokentint.clean.own_text import CONTEXT_ROLES
from tokentint.clean.side_by_side import Passage, removal_passages
from tokentint.report.funnel.funnel_steps import order_of_reason
from tokentint.report.funnel.marking import Marks, Snippet, differing_words, excerpt, shared_words
from tokentint.store import Store
from tokentint.store.internals import places_of_records, removal_lists
from tokentint.store.removals import Removal, RemovalRule, Removals

_FOR_EACH_RULE = 3
_MOST_PASSAGES = 6
_MOST_MATCHES = 100
_WORDS_IN_A_RUN = {"overlap": 8, "duplicate": 5, "near-duplicate": 5}
"""The n-grams by which cleaning compares."""


@dataclass(frozen=True)
class Quotation:
    """A record or a test item, as much of it as shows the reason."""

    place: str
    passages: list[tuple[str, list[Snippet]]]
    """Each with its role."""
    passages_left_out: int


@dataclass(frozen=True)
class RemovalSample:
    removal: Removal
    removed: Quotation
    matched: Quotation | None


@dataclass(frozen=True)
class RuleSamples:
    rule: RemovalRule
    count: int
    """All the records that it removed."""
    samples: list[RemovalSample]


def sample_removals(store: Store, others: Mapping[str, Store] | None = None) -> list[RuleSamples]:
    """`others` are the stores that this one was cleaned with."""
    chosen = [
        (rule, removals.rule.count(number), _choose(store, removals, number))
        for removals in removal_lists(store)
        for number, rule in enumerate(removals.rules)
        if number in removals.rule
    ]
    chosen.sort(key=lambda each: (order_of_reason(each[0].reason), -each[1]))
    passages = iter(removal_passages(store, [each for _, _, some in chosen for each in some], others))
    return [
        RuleSamples(rule, count, [_sample(removal, *next(passages)) for removal in some])
        for rule, count, some in chosen
    ]


def _choose(store: Store, removals: Removals, rule: int) -> list[Removal]:
    """From the lowest score to the highest, so that the closest call comes first."""
    places = np.flatnonzero(np.array(removals.rule) == rule)
    places = places[np.argsort(np.array(removals.score)[places], kind="stable")]
    spread = np.linspace(0, len(places) - 1, min(_FOR_EACH_RULE, len(places))).astype(int)
    columns = {
        name: [getattr(removals, name)[at] for at in places[spread].tolist()]
        for name in ("record", "rule", "matched", "score")
    }
    return list(
        msgspec.structs.replace(removals, **columns).listed(functools.partial(places_of_records, store))
    )


def _sample(removal: Removal, own: list[Passage], matched: list[Passage] | None) -> RemovalSample:
    if removal.reason == "filter":
        return RemovalSample(removal, _quote(removal.place, own, _matches(removal.rule, own)), None)
    mark = shared_words
    if removal.reason != "overlap":
        mark = differing_words
        own, matched = _without_context(own), matched and _without_context(matched)
    if not matched:
        return RemovalSample(removal, _quote(removal.place, own, [[] for _ in own]), None)
    ours, theirs = [each.text for each in own], [each.text for each in matched]
    size = _WORDS_IN_A_RUN[removal.reason]
    return RemovalSample(
        removal,
        _quote(removal.place, own, mark(ours, theirs, size)),
        _quote(removal.matched_place or "", matched, mark(theirs, ours, size)),
    )


def _without_context(passages: list[Passage]) -> list[Passage]:
    return [each for each in passages if each.role not in CONTEXT_ROLES] or passages


def _matches(rule: str, passages: list[Passage]) -> list[Marks]:
    """`rule` is as a `DropRule` prints itself, with its texts as in JSON."""
    given = {key: json.loads(text) for key, text in re.findall(r'(\w+) = ("(?:[^"\\]|\\.)*")', rule)}
    has_role = any(each.role == given.get("role") for each in passages)  # Else it has another name here.
    marks: list[Marks] = []
    for role, text in passages:
        is_searched = "matches" in given and (role == given.get("role") or not has_role)
        matches = itertools.islice(re.finditer(given["matches"], text), _MOST_MATCHES) if is_searched else ()
        marks.append([match.span() for match in matches if match[0]])
    return marks


def _quote(place: str, passages: list[Passage], marks: list[Marks]) -> Quotation:
    """Of many passages, those with marks and then the first."""
    shown = sorted(sorted(range(len(passages)), key=lambda at: not marks[at])[:_MOST_PASSAGES])
    quoted = [(passages[at].role, excerpt(passages[at].text, marks[at])) for at in shown]
    return Quotation(place, quoted, len(passages) - len(shown))
