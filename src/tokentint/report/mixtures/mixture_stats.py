"""A mixture in numbers, what in them deserves attention, and the records behind them."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tokentint.config.batching import Fitting
from tokentint.config.declaring import whole_number
from tokentint.mixture import Mixture
from tokentint.report import findings, listing, stats
from tokentint.report.findings import Finding
from tokentint.report.mixtures.funnels import MixtureEpoch, measure_epoch
from tokentint.report.showing import sources_in
from tokentint.report.stats import Choice, EpochNumbers, Spread, Stats

_MUCH_REMOVED = 0.1
"""Cleaning has one finding for the mixture, and one for each source that loses this share of its records."""
_LITTLE_LOSS = 0.25
_ONCE_EACH = ("lengths", "by_role", "labels")
_ONLY_OF_THE_WHOLE = (
    "path",
    "sources",
    "reused",
    "batching",
    "batch_size",
    "pack_width",
    *Fitting.declared(),
)
_ADDED_UP = ("skipped", "cut", "dropped", "tokens_cut", "tokens_dropped", "trained_tokens_lost")


@dataclass(frozen=True)
class MixtureStats(EpochNumbers):
    """`choices` count each example once, and the other numbers are of an epoch."""

    epoch: MixtureEpoch
    sources: dict[str, Stats]
    """Of each source's training examples, once each."""

    @property
    def fitting(self) -> Fitting:
        return self.epoch.funnels[0].fit.fitting

    def as_json(self) -> dict[str, Any]:
        facts = self.epoch.as_json()
        for name, measured in self.sources.items():
            funnel, details = facts["sources"][name], measured.as_json()
            funnel["fitted"] |= {key: details.pop(key) for key in _ONCE_EACH}
            details["warnings"] += self.epoch.mixture.sources[name].warnings
            funnel |= {
                key: value for key, value in details.items() if key not in (*funnel, *_ONLY_OF_THE_WHOLE)
            }
        sums = {key: sum(source[key] for source in facts["sources"].values()) for key in _ADDED_UP}
        for key in ("skipped_by_reason", "cut_by_reason", "dropped_by_reason"):
            sums[key] = dict(
                sum((Counter(source[key]) for source in facts["sources"].values()), Counter[str]())
            )
        sums["warnings"] = [
            f"{name}: {text}" for name, each in facts["sources"].items() for text in each["warnings"]
        ]
        return facts | asdict(self.fitting) | sums | super().as_json()


def measure_mixture(mixture: Mixture, fitting: Fitting, batch_size: int = 8) -> MixtureStats:
    batch_size = whole_number("batch_size", batch_size, 1)
    epoch, mix = measure_epoch(mixture, fitting), mixture.mix
    first_fit = epoch.funnels[0].fit
    stored = functools.reduce(
        operator.add, (Spread.of(each.lengths.max(axis=1)) for each in mix.stores.values())
    )
    max_lengths = stats.lengths_to_try(stored, first_fit)
    sources = {
        each.name: stats.measure_fit(each.fit, batch_size, max_lengths, each.source.cleaned, mix.roles)
        for each in epoch.funnels
    }
    choices = tuple(map(_added_up, zip(*(each.choices for each in sources.values()), strict=True)))
    fitted = epoch.pool or first_fit  # Without a pool there are no items.
    lengths = Spread.of(fitted.lengths.max(axis=1)[epoch.items])
    roles, labels = stats.tally_roles(fitted, np.sort(epoch.items))  # Neighbours are read faster.
    width = stats.pack_width(mix.layout, first_fit.fitting, lengths)
    batching = stats.ways_to_batch(fitted, epoch.items, batch_size, width)
    return MixtureStats(lengths, roles, batch_size, width, batching, choices, labels, epoch, sources)


def _added_up(choices: tuple[Choice, ...]) -> Choice:
    counts = (dataclasses.astuple(choice)[1:] for choice in choices)
    return Choice(choices[0].max_length, *map(sum, zip(*counts, strict=True)))


def mixture_findings(measured: MixtureStats) -> list[Finding]:
    """Each starts with the names of the sources that it is about, unless it is about them all."""
    epoch, sources_of = measured.epoch, dict[Finding, list[str]]()
    for funnel in epoch.funnels:
        level: findings.Level = "warning" if funnel.kept else "problem"
        about_source = [Finding(level, warning) for warning in funnel.source.warnings]
        about_source += findings.about_examples(measured.sources[funnel.name], _MUCH_REMOVED)
        if funnel.warning_of_repeats:
            about_source.append(Finding("warning", funnel.warning_of_repeats))
        if funnel.epoch.trained_tokens and funnel.loss_share < _LITTLE_LOSS * funnel.token_share:
            shares = map(findings.percent, (funnel.token_share, funnel.loss_share))
            text = "It is {} of an epoch's tokens, and only {} of its loss.".format(*shares)
            about_source.append(Finding("tip", text, "If it should count for more, raise its loss_weight."))
        for finding in dict.fromkeys(about_source):
            sources_of.setdefault(finding, []).append(funnel.name)
    named = [
        each
        if len(names) == len(epoch.funnels) > 1
        else replace(each, text=f"{', '.join(names)}: {each.text}")
        for each, names in sources_of.items()
    ]
    removed = [each for each in map(findings.removed_by_cleaning, measured.sources.values()) if each]
    records = [funnel.records for funnel in epoch.funnels]
    if removed and (len(records) > 1 or sum(removed[0].values()) < _MUCH_REMOVED * records[0]):
        named.insert(0, findings.about_cleaning(sum(map(Counter, removed), Counter[str]()), sum(records)))
    if epoch.refusal:
        named.insert(0, Finding("problem", *epoch.refusal.split("\n", 1)))
    model_limit = None if measured.fitting.beyond_model else epoch.mixture.mix.tokenizer_info.max_length
    tips = findings.batching_tips(measured.batching, measured.batch_size, measured.pack_width, model_limit)
    return findings.most_serious_first(named + tips)


def mixture_entries(epoch: MixtureEpoch) -> Iterator[tuple[str, listing.Entry]]:
    """Each record that was skipped, removed, warned of, cut or dropped, with the name of its source."""
    for funnel, part in zip(epoch.funnels, sources_in(epoch.mixture), strict=True):
        # The records are listed by the store before its split, and the cuts by the fit of its training part.
        unfitted = replace(
            funnel.fit,
            store=funnel.source.cleaned,
            cut={},
            dropped={},
            little_kept=funnel.fit.little_kept[:0],
        )
        for entry in listing.entries(unfitted, others=epoch.mixture.mix.stores):
            yield funnel.name, entry
        for entry in listing.entries(funnel.fit):
            if entry.example is not None:
                yield funnel.name, replace(entry, example=part.first_example + entry.example)


def entry_line(source: str, entry: listing.Entry) -> str:
    """A store's line, with the source as its third column."""
    kind, reason, rest = str(entry).split("\t", 2)
    return "\t".join([kind, reason, source, rest])
