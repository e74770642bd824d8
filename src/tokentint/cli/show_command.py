"""`tokentint show`: examples, token by token."""

from collections.abc import Sequence
from typing import Any

import click

from tokentint.cli import flags
from tokentint.cli.notices import plain_warnings
from tokentint.config.batching import Fitting

_SHOWN = 3


@click.command()
@click.argument("store")
@click.argument("indices", metavar="[INDEX]...", nargs=-1, type=int)
@flags.of(Fitting)
@flags.switch("--full", "Show every token of a long example.")
def show(store: str, indices: Sequence[int], full: bool, **fit: Any) -> None:
    """Show examples coloured by role, with trained tokens marked.

    STORE is the folder or URL that prepare printed. Each INDEX is an example, counted from 0. Without one,
    the first few are shown.
    """
    from tokentint.paint.picture import Folding, has_folds
    from tokentint.paint.terminal import make_console, print_pictures
    from tokentint.report.showing import make_pictures
    from tokentint.store import open_store

    fitting, data = Fitting(**fit), open_store(store)
    with plain_warnings():
        chosen = indices or range(min(len(data), _SHOWN))
        pictures = make_pictures(data, chosen, fitting, None if full else Folding())
    console = make_console()
    print_pictures(console, pictures, data.roles)
    hints, count = [], len(data)
    if not indices and count > _SHOWN:
        hints.append(f"The first {_SHOWN} of {count:,} examples. Name others by number, up to {count - 1}.")
    if has_folds(pictures):
        hints.append("Add --full to see every token.")
    if hints:
        console.print("\n" + " ".join(hints), style="dim")
