"""What in a store's numbers a person should know before training, most serious first."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tokentint.core.arrays import Ints
from tokentint.paint.phrases import counted
from tokentint.plan.costs import describe_preambles
from tokentint.plan.costs import percent as percent
from tokentint.plan.fitted import LABELLED_FALSE
from tokentint.report.stats import Batching, Stats
from tokentint.store.internals import removal_lists
from tokentint.store.removals import RemovalReason
from tokentint.wording import option, spell

Level = Literal["problem", "warning", "tip"]

_MUCH_LOST = 0.1
"""The share of records, examples or trained tokens lost from which a warning becomes a problem."""
_FEW_TRAINED = 0.05
_WORTH_SAVING = 0.15


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    advice: str = ""


def reasons(table: Mapping[str, int] | Mapping[str, Ints]) -> str:
    counts = {name: cases if isinstance(cases, int) else len(cases) for name, cases in table.items()}
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _because(table: Mapping[str, int] | Mapping[str, Ints]) -> str:
    return f"Reason: {next(iter(table))}." if len(table) == 1 else f"Reasons: {reasons(table)}."


def find(stats: Stats) -> list[Finding]:
    tips = batching_tips(stats.batching, stats.batch_size, stats.pack_width, _model_limit(stats))
    return most_serious_first(about_examples(stats) + tips)


def about_examples(stats: Stats, least_removed: float = 0) -> list[Finding]:
    """All but how to batch them, which in a mixture is not up to one source.

    Cleaning is mentioned if it removed at least the share `least_removed` of the records.
    """
    return _records(stats, least_removed) + _losses(stats) + _preparation(stats) + _training(stats)


def most_serious_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: ("problem", "warning", "tip").index(finding.level))


def _model_limit(stats: Stats) -> int | None:
    """The most tokens that the model takes, unless that is unknown or the user has waived it."""
    return None if stats.fit.fitting.beyond_model else stats.store.tokenizer_info.max_length


def _level(lost: int, total: int) -> Level:
    return "problem" if lost >= _MUCH_LOST * total else "warning"


def _records(stats: Stats, least_removed: float) -> list[Finding]:
    """What the user asked to have removed is no problem, however much it is."""
    summary, findings = stats.origin.summary, []
    records, removed = summary["records"], removed_by_cleaning(stats)
    skipped = Counter(summary["skipped_by_reason"]) - Counter(removed)
    if count := sum(skipped.values()):
        text = f"{counted(count, 'record')} skipped ({percent(count, records)})."
        findings.append(
            Finding(_level(count - skipped.get("duplicate", 0), records), text, _because(skipped))
        )
    if removed and sum(removed.values()) >= least_removed * records:
        findings.append(about_cleaning(removed, records))
    return findings


def removed_by_cleaning(stats: Stats) -> dict[str, int]:
    """`dedupe` leaves out repeats as a store is built, and those count as skipped."""
    removed = sum((Counter(each.counts()) for each in removal_lists(stats.origin)), Counter[str]())
    return {reason: removed[reason] for reason in get_args(RemovalReason) if reason in removed}


def about_cleaning(removed: Mapping[str, int], records: int) -> Finding:
    count = sum(removed.values())
    text = f"{counted(count, 'record')} removed by cleaning ({percent(count, records)})."
    return Finding("warning", text, _because(removed))


def _losses(stats: Stats) -> list[Finding]:
    fitted, stored = stats.fit, len(stats.store)
    findings = []
    if dropped := fitted.examples_dropped:
        text = f"{counted(dropped, 'example')} dropped ({percent(dropped, stored)})."
        level = _level(dropped, stored)
        advice = _because(fitted.dropped) + _length_advice(stats)
        if LABELLED_FALSE in fitted.dropped:
            level = "warning" if len(fitted.dropped) == 1 and len(fitted) else level
            advice += spell(f" {option('keep_false', True)} keeps the chats labelled false, as KTO needs.")
        findings.append(Finding(level, text if len(fitted) else "No example is left.", advice))
    if cut := fitted.examples_cut:
        lost = counted(fitted.tokens_cut, "token")
        text = f"{counted(cut, 'example')} cut ({percent(cut, stored)}), losing {lost}."
        if fitted.tokens_repeated:
            text += f" Windows repeat {counted(fitted.tokens_repeated, 'token')} as context."
        findings.append(Finding("warning" if fitted.tokens_cut else "tip", text, _because(fitted.cut)))
    findings += _untrained(stats)
    if little := len(fitted.little_kept):
        text = f"{counted(little, 'example')} kept under a tenth of a field ({percent(little, stored)})."
        way_out = spell(f"Raise the maximum length, or drop them with {option('min_kept', 0.1)}.")
        advice = f"Their answers may need what was cut. {way_out}"
        findings.append(Finding(_level(little, stored), text, advice))
    info, limit = stats.store.tokenizer_info, _model_limit(stats)
    if limit and stats.lengths.percentile(100) > limit:
        over = int(stats.lengths.counts[stats.lengths.values > limit].sum())
        text = f"{counted(over, 'example')} over the {limit:,} tokens that {info.name} takes."
        findings.append(Finding("problem", text, f"Set the maximum length to {limit} or less."))
    return findings


def _untrained(stats: Stats) -> list[Finding]:
    """What fitting takes from training, and the chats for which no overflow helps."""
    fitted, findings = stats.fit, []
    # Where many examples are dropped, that is the problem already, and these only explain it.
    few_dropped = _level(fitted.examples_dropped, len(stats.store)) != "problem"
    # Chunks of a text lose no token, though nothing predicts the first of each.
    if (lost := fitted.trained_lost) and (fitted.tokens_cut or fitted.tokens_dropped):
        text = f"Fitting loses {counted(lost, 'trained token')} ({percent(lost, fitted.trained_before)})."
        advice = ""
        if stats.lost_with_windows is not None and stats.lost_with_windows < lost:
            left = f"{stats.lost_with_windows:,}" if stats.lost_with_windows else "none"
            advice = spell(f"{option('overflow', 'window')} splits long chats, and would lose {left}.")
        findings.append(
            Finding(_level(lost, fitted.trained_before) if few_dropped else "warning", text, advice)
        )
    if preambles := describe_preambles([fitted]):
        findings.append(Finding("warning", preambles, "Shorten those, or raise the maximum length."))
    return findings


def _length_advice(stats: Stats) -> str:
    """Names the shortest maximum length that drops the fewest examples, among those the model takes."""
    fitted, limit = stats.fit, _model_limit(stats)
    allowed = [choice for choice in stats.choices if not limit or choice.max_length <= limit]
    best = min(allowed, key=lambda choice: choice.dropped, default=None)
    if best is None or best.dropped >= fitted.examples_dropped:
        return ""
    count = f"{best.dropped:,}" if best.dropped else "none"
    return f" A maximum length of {best.max_length:,} would drop {count}."


def _preparation(stats: Stats) -> list[Finding]:
    summary = stats.origin.summary
    findings = [Finding("warning", message) for message in summary["warnings"]]
    findings += [
        Finding("warning", f"{counted(n, 'record')}: {note}.") for note, n in summary["notes"].items()
    ]
    if summary["unused_columns"]:
        findings.append(Finding("tip", f"The recipe does not read: {', '.join(summary['unused_columns'])}."))
    return findings


def _training(stats: Stats) -> list[Finding]:
    findings = []
    if 0 < stats.trained_tokens < _FEW_TRAINED * stats.tokens:
        text = f"Only {percent(stats.trained_tokens, stats.tokens)} of the tokens are trained."
        advice = "That suits short answers. If yours are long, look at the examples."
        findings.append(Finding("tip", text, advice))
    return findings


def batching_tips(
    batching: Sequence[Batching], batch_size: int, pack_width: int | None, model_limit: int | None
) -> list[Finding]:
    too_wide = model_limit and (pack_width or 0) > model_limit
    if not (ways := [way for way in batching if not (too_wide and way.name == "packed")]):
        return []
    padded, best = ways[0], min(ways, key=lambda way: way.padding)
    saved = (padded.padding - best.padding) / max(padded.tokens + padded.padding, 1)
    if saved < _WORTH_SAVING:
        return []
    packing = f"pack=True, max_length={pack_width}"  # A loader's: no command makes batches.
    setting = packing if best.name == "packed" else "group_by_length=True"
    text = f"Plain batches of {batch_size} are {percent(padded.padding_share)} padding."
    return [Finding("tip", text, f"With {setting} the model reads {percent(saved)} fewer positions.")]
