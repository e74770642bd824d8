"""`stats`."""

import json
import sys
from typing import Annotated

from typer import Option

from tokentint.cli import options as o
from tokentint.cli.notices import plain_warnings, say


def stats(
    store: o.StorePath,
    max_length: o.MaxLength = None,
    overflow: o.Overflow = "cut",
    train_on: o.TrainOn = None,
    keep_false: o.KeepFalse = False,
    beyond_model: o.BeyondModel = False,
    batch_size: Annotated[int, Option(metavar="N", help="The batch size for counting padding.")] = 8,
    skipped: Annotated[
        bool, Option("--skipped", help="List each record that was skipped, warned of, cut or dropped.")
    ] = False,
    html: Annotated[str | None, o.text("FILE", "Also write the report as one self-contained page.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Count what will be trained, cut, dropped and padded."""
    from tokentint.paint.terminal import make_console
    from tokentint.plan import Fitting
    from tokentint.report.listing import entries
    from tokentint.report.stats import measure
    from tokentint.report.text import stats_lines
    from tokentint.store import open_store

    fitting, data = Fitting(max_length, overflow, train_on, keep_false, beyond_model), open_store(store)
    with plain_warnings():
        found = measure(data, fitting, batch_size)
    if html is not None:
        from tokentint.report.page import write_page

        write_page(found, html)
    if as_json:
        listed = {"listed": [vars(entry) for entry in entries(found.fit)]} if skipped else {}
        print(json.dumps(found.as_json() | listed))
    elif skipped:
        lines = (f"{entry}\n" for entry in entries(found.fit))
        if first := next(lines, None):
            sys.stdout.write(first)
            sys.stdout.writelines(lines)
        else:
            say("No record was skipped, warned of, cut or dropped.")
    else:
        console = make_console()
        for line in stats_lines(found):
            console.print(line)
    if html is not None:
        say(f"Wrote {html}")
