"""A store's numbers as lines of text."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from tokentint.paint.palette import role_colors
from tokentint.paint.picture import counted, one_line
from tokentint.paint.terminal import role_style
from tokentint.plan import Fit
from tokentint.report.findings import find, percent, reasons
from tokentint.report.stats import Spread, Stats

BATCHING = {"padded": "Padded", "grouped": "Grouped by length", "packed": "Packed"}
_PERCENTILES = (0, 50, 90, 99, 100)


def describe_fitting(fitted: Fit) -> str:
    fitting = fitted.fitting
    length = "no maximum length"
    if fitting.max_length:
        length = f"maximum length {fitting.max_length:,}, overflow {fitting.overflow}"
    if isinstance(fitting.train_on, tuple):
        return f"{length}, training on {', '.join(fitting.train_on)}"
    if fitting.train_on is None and fitted.layout.task in ("classify", "prompt"):
        return length
    trained: dict[object, str] = {
        None: "what the model generates",
        "all": "every token",
        "last": "the last turn",
    }
    return f"{length}, training on {trained[fitting.train_on]}"


def stats_lines(stats: Stats) -> Iterator[Text]:
    yield Text(one_line(stats.store.summary["path"]), "bold")
    for name, value in _overview(stats):
        yield Text(f"  {name:11}{one_line(value)}")
    if stats.roles:
        yield from _roles(stats)
    yield from _table(
        ["Max length", "whole", "cut", "dropped", "tokens", "trained"],
        [
            [f"{own.max_length:,}" + " (chosen)" * (own.max_length == stats.fit.fitting.max_length)]
            + [f"{n:,}" for n in (own.whole, own.cut, own.dropped, own.tokens, own.trained_tokens)]
            for own in stats.choices
        ],
    )
    if stats.batching:
        yield from _table(
            [f"Batches of {stats.batch_size}", "steps", "padding", "share"],
            [
                [
                    batching_name(stats, way.name),
                    f"{way.steps:,}",
                    f"{way.padding:,}",
                    percent(way.padding_share),
                ]
                for way in stats.batching
            ],
        )
    if findings := find(stats):
        yield Text()
    for finding in findings:
        style = {"problem": "bold red", "warning": "bold yellow", "tip": "bold"}[finding.level]
        said = one_line(f"{finding.text} {finding.advice}".strip())
        yield Text.assemble((f"{finding.level.capitalize()}:", style), " ", said)
    summary = stats.store.summary
    if summary["skipped"] or summary["notes"] or stats.fit.cut or stats.fit.dropped:
        yield Text("Add --skipped to list the records.", "dim")


def batching_name(stats: Stats, name: str) -> str:
    return BATCHING[name] + (f" in rows of {stats.pack_width:,}" if name == "packed" else "")


def _overview(stats: Stats) -> Iterator[tuple[str, str]]:
    facts, fitted, stored = stats.store.summary, stats.fit, len(stats.store)
    yield "Recipe", facts["recipe"]
    yield "Tokenizer", f"{facts['tokenizer']}, encoded by {facts['engine']}"
    yield "Fitting", describe_fitting(fitted)
    kept = facts["records"] - facts["skipped"]
    yield "Records", f"{facts['records']:,} read = {kept:,} kept + {facts['skipped']:,} skipped"
    if facts["skipped"]:
        yield "  skipped", reasons(facts["skipped_by_reason"])
    cut, dropped = fitted.examples_cut, fitted.examples_dropped
    examples = f"{stored:,} stored = {stored - cut - dropped:,} whole + {cut:,} cut + {dropped:,} dropped"
    yield (
        "Examples",
        examples + (f", giving {counted(len(fitted), 'chunk')}" if fitted.starts is not None else ""),
    )
    yield from (
        (f"  {name}", reasons(own)) for name, own in (("cut", fitted.cut), ("dropped", fitted.dropped)) if own
    )
    share = percent(stats.trained_tokens, stats.tokens)
    yield "Tokens", f"{stats.tokens:,}, of which {stats.trained_tokens:,} trained ({share})"
    if stats.labels:
        yield "Labels", ", ".join(f"{name}: {count:,} kept" for name, count in stats.labels.items())


def _roles(stats: Stats) -> Iterator[Text]:
    def row(name: str, tokens: int, trained: int, lengths: Spread) -> list[str]:
        spread = [f"{lengths.percentile(mark):,}" for mark in _PERCENTILES]
        return [name, f"{tokens:,}", percent(tokens, stats.tokens), f"{trained:,}", *spread]

    colors = role_colors(stats.store.roles)
    yield from _table(
        ["Role", "tokens", "share", "trained", "min", "median", "p90", "p99", "max"],
        [row(one_line(own.name, 24), own.lengths.total, own.trained, own.lengths) for own in stats.roles]
        + [row("all", stats.tokens, stats.trained_tokens, stats.lengths)],
        [role_style(colors[own.color]) for own in stats.roles],
    )


def _table(heading: list[str], rows: list[list[str]], styles: Sequence[str] = ()) -> Iterator[Text]:
    """`styles` are for the first cells of the first rows."""
    first, *widths = (max(map(cell_len, column)) for column in zip(heading, *rows, strict=True))
    yield Text()
    for number, (name, *cells) in enumerate([heading, *rows]):
        line = Text("  ", "" if number else "bold")
        line.append(name, styles[number - 1] if 0 < number <= len(styles) else "")
        yield line.append("  ".join([" " * (first - cell_len(name)), *map(str.rjust, cells, widths)]))
