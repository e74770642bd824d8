"""A mixture's report as one HTML page: the whole, and then each source as a store's report has it."""

import os

from tokentint.paint import web
from tokentint.paint.phrases import counted
from tokentint.report.funnel.funnel_steps import steps_of
from tokentint.report.funnel.samples import sample_removals
from tokentint.report.mixtures.mixture_stats import MixtureStats, mixture_findings
from tokentint.report.page import filled, framed, store_sections, write_report
from tokentint.report.showing import sources_in
from tokentint.report.text import describe_fitting


def write_mixture_page(stats: MixtureStats, path: str | os.PathLike[str], *, force: bool = False) -> None:
    write_report(lambda: render_mixture_page(stats), [*stats.epoch.mixture.mix.stores.values()], path, force)


def render_mixture_page(stats: MixtureStats) -> str:
    epoch, mixture = stats.epoch, stats.epoch.mixture
    roles, first = mixture.mix.roles, epoch.funnels[0]
    sources = {}
    for funnel, part in zip(epoch.funnels, sources_in(mixture), strict=True):
        measured = stats.sources[funnel.name]
        sources[funnel.name] = (
            steps_of(measured, funnel.epoch),
            sample_removals(measured.origin, mixture.mix.stores),
            store_sections(measured, roles, part) if funnel.training else None,
        )
    body = filled(
        "mixture.html",
        stats=stats,
        epoch=epoch,
        by=mixture.mix.by,
        colors=web.role_classes(roles),
        sources=sources,
    )
    return framed(
        body,
        mixture_findings(stats),
        roles,
        title=mixture.path.name,
        kind="A mixture of",
        content=counted(len(epoch.funnels), "source"),
        facts=first.source.cleaned.summary,
        fitting=describe_fitting(first.fit),
        identity=f"mixture with seed {mixture.mix.seed}",
    )
