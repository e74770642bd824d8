"""`tokentint stats`: a store or a mixture in numbers, as text, JSON or a page."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tokentint.cli import flags
from tokentint.cli.notices import plain_warnings, say
from tokentint.config.batching import Fitting
from tokentint.errors import SettingError
from tokentint.wording import as_keys

if TYPE_CHECKING:
    from tokentint.mixture import Mixture
    from tokentint.store import Store


@click.command()
@click.argument("store")
@flags.of(Fitting)
@flags.value("--batch-size", "N", "The batch size for counting padding.", default=8)
@flags.switch("--skipped", "List each record that was skipped, warned of, cut or dropped.")
@flags.value("--html", "FILE", "Also write the report as one self-contained page. With -, print only that.")
@flags.switch("--force", "Let --html replace a file that is not an earlier report.")
@flags.as_json
def stats(
    store: str, batch_size: int, skipped: bool, html: str | None, force: bool, as_json: bool, **fit: Any
) -> None:
    """Count what will be trained, cut, dropped and padded.

    STORE is the folder or URL that prepare or mix printed.
    """
    from tokentint.mixture import Mixture, open_data

    if html == "-" and (as_json or skipped):
        raise SettingError(
            "--html - needs standard output for itself. Name a file, or drop --json and --skipped."
        )
    fitting = Fitting(**fit)
    with contextlib.ExitStack() as stack:
        with plain_warnings():
            data = open_data(store)
            if isinstance(data, Mixture):
                from tokentint.config.mixture_file import KEYS

                stack.enter_context(as_keys(KEYS))
                report = _mixture_report(data, fitting, batch_size)
            else:
                report = _store_report(data, fitting, batch_size)
        if html is not None:
            report.write_page(html, force)
        if html != "-":
            _print(report, as_json=as_json, skipped=skipped)
    if html not in (None, "-"):
        say(f"Wrote {html}")


class _Report(NamedTuple):
    """The forms of a report. Each is made only if it is asked for."""

    as_json: Callable[[], dict[str, Any]]
    lines: Iterator[Any]
    listed: Iterator[tuple[str, dict[str, Any]]]
    """For each record behind the counts, its line and its JSON."""
    write_page: Callable[[str, bool], None]


def _store_report(store: "Store", fitting: Fitting, batch_size: int) -> _Report:
    from tokentint.report.listing import entries
    from tokentint.report.stats import measure
    from tokentint.report.text import stats_lines

    def write(path: str, force: bool) -> None:
        from tokentint.report.page import write_page

        write_page(measured, path, force=force)

    measured = measure(store, fitting, batch_size)
    listed = ((str(entry), vars(entry)) for entry in entries(measured.fit))
    return _Report(measured.as_json, stats_lines(measured), listed, write)


def _mixture_report(mixture: "Mixture", fitting: Fitting, batch_size: int) -> _Report:
    from tokentint.report.mixtures.mixture_stats import entry_line, measure_mixture, mixture_entries
    from tokentint.report.mixtures.mixture_text import mixture_lines

    def write(path: str, force: bool) -> None:
        from tokentint.report.mixtures.mixture_page import write_mixture_page

        write_mixture_page(measured, path, force=force)

    measured = measure_mixture(mixture, fitting, batch_size)
    listed = (
        (entry_line(source, entry), {"source": source} | vars(entry))
        for source, entry in mixture_entries(measured.epoch)
    )
    return _Report(measured.as_json, mixture_lines(measured), listed, write)


def _print(report: _Report, *, as_json: bool, skipped: bool) -> None:
    from tokentint.paint.terminal import make_console

    if as_json:
        listed = {"listed": [entry for _, entry in report.listed]} if skipped else {}
        print(json.dumps(report.as_json() | listed))
    elif skipped:
        lines = (f"{line}\n" for line, _ in report.listed)
        if first := next(lines, None):
            sys.stdout.write(first)
            sys.stdout.writelines(lines)
        else:
            say("No record was skipped, warned of, cut or dropped.")
    else:
        console = make_console()
        console.width = 1000  # Or rich would shorten numbers to fit a table into a narrow terminal.
        for line in report.lines:
            console.print(line)
