"""`show`."""

from typing import Annotated

from typer import Argument, Option

from tokentint.cli import options as o
from tokentint.cli.notices import plain_warnings

_SHOWN = 3


def show(
    store: o.StorePath,
    indices: Annotated[
        list[int] | None,
        Argument(metavar="INDEX", help=f"Examples, counted from 0. Default: the first {_SHOWN}."),
    ] = None,
    max_length: o.MaxLength = None,
    overflow: o.Overflow = "cut",
    train_on: o.TrainOn = None,
    keep_false: o.KeepFalse = False,
    beyond_model: o.BeyondModel = False,
    full: Annotated[bool, Option("--full", help="Show every token of a long example.")] = False,
) -> None:
    """Show examples with their tokens coloured by role, and the trained ones marked."""
    from tokentint.paint.runs import Folding, has_folds
    from tokentint.paint.terminal import make_console, print_pictures
    from tokentint.plan import Fitting
    from tokentint.report.pictures import make_pictures
    from tokentint.store import open_store

    fitting, data = Fitting(max_length, overflow, train_on, keep_false, beyond_model), open_store(store)
    with plain_warnings():
        chosen = indices or range(min(len(data), _SHOWN))
        pictures = make_pictures(data, chosen, fitting, None if full else Folding())
    console = make_console()
    print_pictures(console, pictures, data.roles)
    hints = ["Add --full to see every token."] if has_folds(pictures) else []
    if not indices and len(data) > _SHOWN:
        hints.insert(
            0, f"The first {_SHOWN} of {len(data):,} examples. Name others by number, up to {len(data) - 1}."
        )
    if hints:
        console.print("\n" + " ".join(hints), style="dim")
