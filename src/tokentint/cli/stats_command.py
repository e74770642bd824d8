"""`tokentint stats`: a store in numbers, as text, JSON or a page."""

import json
import sys
from typing import Any

import click

from tokentint.cli import flags
from tokentint.cli.notices import plain_warnings, say
from tokentint.config.batching import Fitting
from tokentint.errors import SettingError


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

    STORE is the folder or URL that prepare printed.
    """
    from tokentint.paint.terminal import make_console
    from tokentint.report.listing import entries
    from tokentint.report.stats import measure
    from tokentint.report.text import stats_lines
    from tokentint.store import open_store

    if html == "-" and (as_json or skipped):
        raise SettingError(
            "--html - needs standard output for itself. Name a file, or drop --json and --skipped."
        )
    fitting, data = Fitting(**fit), open_store(store)
    with plain_warnings():
        measured = measure(data, fitting, batch_size)
    if html is not None:
        from tokentint.report.page import write_page

        write_page(measured, html, force=force)
        if html == "-":
            return
    if as_json:
        listed = {"listed": [vars(entry) for entry in entries(measured.fit)]} if skipped else {}
        print(json.dumps(measured.as_json() | listed))
    elif skipped:
        lines = (f"{entry}\n" for entry in entries(measured.fit))
        if first := next(lines, None):
            sys.stdout.write(first)
            sys.stdout.writelines(lines)
        else:
            say("No record was skipped, warned of, cut or dropped.")
    else:
        console = make_console()
        console.width = 1000  # Or rich would shorten numbers to fit a table into a narrow terminal.
        for line in stats_lines(measured):
            console.print(line)
    if html is not None:
        say(f"Wrote {html}")
