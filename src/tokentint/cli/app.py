"""The commands, and how a mistake is shown."""

import contextlib
import os
import sys

import typer

import tokentint
from tokentint.cli import check, export, prepare, show, stats, stores
from tokentint.errors import TokentintError
from tokentint.escapes import printable

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    prepare.prepare,
    show.show,
    stats.stats,
    export.export,
    check.check,
    stores.verify,
    prepare.recipes,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokentint {tokentint.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Prepare fine-tuning data in which every token keeps its role."""


def main() -> None:
    # NumPy's matrix threads take time to start, and nothing here but `check --model` multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    status = _run()
    if (head_start := sys.modules.get("tokentint.run.head_start")) and head_start.has_begun():
        # Everything is closed. Neither freeing the encoder nor, after a reuse, finishing it is worth a wait.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _run() -> int:
    try:
        app(prog_name="tokentint")
    except SystemExit as leaving:
        if leaving.code == 130 and sys.argv[1:2] == ["prepare"]:
            print(
                "Stopped. The same command continues from the finished shards.", file=sys.stderr, flush=True
            )
        if not isinstance(leaving.code, str):
            return leaving.code or 0
        message = leaving.code
    except TokentintError as error:
        message = str(error)
    except MemoryError:
        message = "Out of memory.\nPass a smaller --workers, or free some memory, and run the command again."
    else:
        return 0
    print(printable(message), file=sys.stderr, flush=True)
    return 1
