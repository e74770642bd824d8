"""`stats`."""

import json
import sys
from typing import Annotated

from typer import Option

from tokentint.cli import options as o
from tokentint.cli.show import plain_warnings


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
    as_json: o.AsJson = False,
) -> None:
    """Count what will be trained, cut, dropped and padded."""
    from tokentint.paint.terminal import make_console
    from tokentint.plan import Fitting
    from tokentint.report.stats import measure
    from tokentint.report.text import left_out_lines, stats_lines
    from tokentint.store import open_store

    fitting, data = Fitting(max_length, overflow, train_on, keep_false, beyond_model), open_store(store)
    with plain_warnings():
        found = measure(data, fitting, batch_size)
    if as_json:
        print(json.dumps(found.as_json()))
    elif skipped:
        sys.stdout.writelines(line + "\n" for line in left_out_lines(found.fit))
    else:
        console = make_console()
        for line in stats_lines(found):
            console.print(line)
