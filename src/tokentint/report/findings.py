"""What in a store's numbers a person should know before training, most serious first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokentint.core.arrays import Ints
from tokentint.paint.picture import counted
from tokentint.plan.fitted import LABELLED_FALSE
from tokentint.report.stats import Stats

Level = Literal["problem", "warning", "tip"]

_MUCH_LOST = 0.1
"""The share of records skipped, or of examples dropped, from which a warning becomes a problem."""
_FEW_TRAINED = 0.05
_WORTH_SAVING = 0.15


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    advice: str = ""


def percent(part: float, whole: float = 1) -> str:
    """Never rounds some to none, or most to all.

    >>> percent(1, 3), percent(1, 50), percent(1, 10**6), percent(9999, 10**4), percent(0, 0)
    ('33%', '2.0%', '<0.1%', '>99.9%', '0%')
    """
    share = part / whole if whole else 0
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def reasons(table: Mapping[str, int] | Mapping[str, Ints]) -> str:
    return ", ".join(f"{name} ({own if isinstance(own, int) else len(own):,})" for name, own in table.items())


def _because(table: Mapping[str, int] | Mapping[str, Ints]) -> str:
    return f"Reason: {next(iter(table))}." if len(table) == 1 else f"Reasons: {reasons(table)}."


def find(stats: Stats) -> list[Finding]:
    found = _losses(stats) + _preparation(stats) + _training(stats)
    return sorted(found, key=lambda finding: ("problem", "warning", "tip").index(finding.level))


def _losses(stats: Stats) -> list[Finding]:
    fitted, summary, stored = stats.fit, stats.store.summary, len(stats.store)
    found = []
    if skipped := summary["skipped"]:
        bad = skipped - summary["skipped_by_reason"].get("duplicate", 0)
        found.append(
            Finding(
                "problem" if bad >= _MUCH_LOST * summary["records"] else "warning",
                f"{counted(skipped, 'record')} skipped ({percent(skipped, summary['records'])}).",
                _because(summary["skipped_by_reason"]),
            )
        )
    if dropped := fitted.examples_dropped:
        text = f"{counted(dropped, 'example')} dropped ({percent(dropped, stored)})."
        level: Level = "problem" if dropped >= _MUCH_LOST * stored else "warning"
        advice = _because(fitted.dropped) + _roomier(stats)
        if LABELLED_FALSE in fitted.dropped:
            level = "warning" if len(fitted.dropped) == 1 and len(fitted) else level
            advice += " --keep-false keeps the chats labelled false, as KTO needs."
        found.append(Finding(level, text if len(fitted) else "No example is left.", advice))
    if cut := fitted.examples_cut:
        lost = counted(fitted.tokens_cut, "token")
        text = f"{counted(cut, 'example')} cut ({percent(cut, stored)}), losing {lost}."
        found.append(Finding("warning" if fitted.tokens_cut else "tip", text, _because(fitted.cut)))
    if little := len(fitted.little_kept):
        text = f"{counted(little, 'example')} kept under a tenth of a field ({percent(little, stored)})."
        advice = (
            "Their answers may need what was cut. Raise the maximum length, or drop them with --min-kept 0.1."
        )
        found.append(Finding("problem" if little >= _MUCH_LOST * stored else "warning", text, advice))
    info = stats.store.tokenizer_info
    if (
        info.max_length
        and not fitted.fitting.beyond_model
        and stats.lengths.percentile(100) > info.max_length
    ):
        over = int(stats.lengths.counts[stats.lengths.values > info.max_length].sum())
        text = f"{counted(over, 'example')} over the {info.max_length:,} tokens that {info.name} takes."
        found.append(Finding("problem", text, f"Set the maximum length to {info.max_length} or less."))
    return found


def _roomier(stats: Stats) -> str:
    """The shortest length that the model takes and that drops fewest."""
    fitted, most = stats.fit, stats.store.tokenizer_info.max_length
    allowed = [
        own for own in stats.choices if fitted.fitting.beyond_model or not most or own.max_length <= most
    ]
    best = min(allowed, key=lambda own: own.dropped, default=None)
    if best is None or best.dropped >= fitted.examples_dropped:
        return ""
    count = f"{best.dropped:,}" if best.dropped else "none"
    return f" A maximum length of {best.max_length:,} would drop {count}."


def _preparation(stats: Stats) -> list[Finding]:
    summary = stats.store.summary
    found = [Finding("warning", message) for message in summary["warnings"]]
    found += [Finding("warning", f"{counted(n, 'record')}: {note}.") for note, n in summary["notes"].items()]
    if summary["unused_columns"]:
        found.append(Finding("tip", f"The recipe does not read: {', '.join(summary['unused_columns'])}."))
    return found


def _training(stats: Stats) -> list[Finding]:
    found = []
    if 0 < stats.trained_tokens < _FEW_TRAINED * stats.tokens:
        text = f"Only {percent(stats.trained_tokens, stats.tokens)} of the tokens are trained."
        found.append(
            Finding("tip", text, "That suits short answers. If yours are long, look at the examples.")
        )
    if stats.batching:
        most = stats.store.tokenizer_info.max_length
        too_wide = most and (stats.pack_width or 0) > most and not stats.fit.fitting.beyond_model
        ways = [way for way in stats.batching if not (too_wide and way.name == "packed")]
        padded, best = ways[0], min(ways, key=lambda way: way.padding)
        saved = (padded.padding - best.padding) / max(padded.tokens + padded.padding, 1)
        if saved >= _WORTH_SAVING:
            setting = (
                f"pack=True, max_length={stats.pack_width}"
                if best.name == "packed"
                else "group_by_length=True"
            )
            text = f"Plain batches of {stats.batch_size} are {percent(padded.padding_share)} padding."
            found.append(
                Finding("tip", text, f"With {setting} the model reads {percent(saved)} fewer positions.")
            )
    return found
