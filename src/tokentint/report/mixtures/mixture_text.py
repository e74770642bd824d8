"""A mixture's numbers as lines of text."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from tokentint.paint.phrases import one_line
from tokentint.report.mixtures.mixture_stats import MixtureStats, mixture_findings
from tokentint.report.mixtures.run_summary import overview_rows, source_tables
from tokentint.report.text import (
    HOW_TO_LIST,
    HOW_TO_SEE_FUNNELS,
    describe_fitting,
    finding_lines,
    number_tables,
)


def mixture_lines(stats: MixtureStats) -> Iterator[Text | Table]:
    epoch = stats.epoch
    yield Text(one_line(str(epoch.mixture.path)), "bold")
    for name, value in [("Fitting", describe_fitting(epoch.funnels[0].fit)), *overview_rows(epoch)]:
        yield Text(f"  {name:11}{one_line(value)}")
    yield Text()
    yield from map(Text, source_tables(epoch))
    yield from number_tables(stats, epoch.mixture.mix.roles, stats.fitting.max_length, is_mixture=True)
    yield from finding_lines(mixture_findings(stats))
    has_notes = any(each.source.cleaned.summary["notes"] for each in epoch.funnels)
    if epoch.removed or has_notes or any(each.fit.cut or each.fit.dropped for each in epoch.funnels):
        yield Text(f"{HOW_TO_LIST} {HOW_TO_SEE_FUNNELS}", "dim")
