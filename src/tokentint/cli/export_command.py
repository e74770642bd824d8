"""`tokentint export`: a store as files that other programs read."""

from pathlib import Path
from typing import Any

import click

from tokentint.cli import flags
from tokentint.cli.notices import plain_warnings, say
from tokentint.config.export_settings import ExportSettings
from tokentint.errors import SettingError


@click.command()
@click.argument("store")
@click.argument("out")
@click.option(
    "--to", type=click.Choice(["jsonl", "parquet", "megatron", "messages"]), help="Default: by OUT's suffix."
)
@flags.of(ExportSettings)
@flags.value(
    "--validation", "FRACTION", "Hold out this share of the records, in a file beside OUT.", type=float
)
@flags.value("--mark", "RATE", "Set poison_idx in this share of OUT's records.", type=float)
@flags.value("--seed", "N", "Chooses the held-out and the marked records.", default=0)
def export(
    store: str, out: str, to: Any, validation: float | None, mark: float | None, seed: int, **settings: Any
) -> None:
    """Write examples as JSON Lines, Parquet or Megatron files, or as text: OpenAI's messages.

    STORE is the folder or URL that prepare printed. OUT is the file to write, the prefix of
    Megatron's files, or - for standard output.
    """
    from tokentint.exports import exporting, megatron
    from tokentint.exports.output_files import STANDARD_OUTPUT
    from tokentint.paint.phrases import counted
    from tokentint.store import open_store

    to = exporting.format_of(out, to)
    if mark is not None and to == "megatron":
        raise SettingError("Megatron's format has no place for --mark. Export --to parquet or jsonl.")
    if validation is not None and out == STANDARD_OUTPUT:
        raise SettingError(
            "--validation writes a second file, so it cannot go to standard output. Name a file."
        )
    path = Path(out)
    parts = {path: open_store(store)}
    if validation is not None:
        suffix = path.suffix if path.suffix.lower() in exporting.SUFFIXES else ""
        beside = path.with_name(f"{path.name.removesuffix(suffix)}.validation{suffix}")
        parts[path], parts[beside] = parts[path].split(validation, seed=seed)
    if mark is not None:
        parts[path] = parts[path].mark(mark, seed=seed)

    with plain_warnings():
        if out == STANDARD_OUTPUT:
            exports = [exporting.export(parts[path], out, to, **settings)]
        else:
            exports = exporting.export_together(parts, to, ExportSettings.from_table(settings))
    for done in exports:
        place = ", ".join(map(str, done.files)) or "standard output"
        tokens = f"{done.tokens:,} tokens, {done.trained_tokens:,} trained"
        say(f"Wrote {counted(done.examples, 'example')} ({tokens}) to {place}")
    if to == "megatron":
        say(megatron.NOTE)
