"""`tokentint export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tokentint.cli import options as o
from tokentint.cli.notices import plain_warnings, say


def export(
    store: o.StorePath,
    out: Annotated[str, Argument(metavar="OUT", help="The file to write; for Megatron, the files' prefix.")],
    to: Annotated[
        Literal["jsonl", "parquet", "megatron"] | None, Option(help="Default: what OUT's suffix says.")
    ] = None,
    max_length: o.MaxLength = None,
    overflow: o.Overflow = "cut",
    train_on: o.TrainOn = None,
    keep_false: o.KeepFalse = False,
    beyond_model: o.BeyondModel = False,
    validation: Annotated[
        float | None, o.text("FRACTION", "Hold out this share of the records, in a file beside OUT.")
    ] = None,
    mark: Annotated[float | None, o.text("RATE", "Set poison_idx in this share of OUT's records.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Chooses the held-out and the marked records.")] = 0,
) -> None:
    """Write a store's examples as JSON Lines, Parquet or Megatron files."""
    from tokentint.adapters import exporting, megatron
    from tokentint.errors import SettingError
    from tokentint.store import open_store

    to = exporting.format_of(out, to)
    if mark is not None and to == "megatron":
        raise SettingError("Megatron's format has no place for --mark. Export --to parquet or jsonl.")
    path = Path(out)
    parts = {path: open_store(store)}
    if validation is not None:
        suffix = path.suffix if path.suffix.lower() in exporting.SUFFIXES else ""
        beside = path.with_name(f"{path.name.removesuffix(suffix)}.validation{suffix}")
        parts[path], parts[beside] = parts[path].split(validation, seed=seed)
    if mark is not None:
        parts[path] = parts[path].mark(mark, seed=seed)

    for target, data in parts.items():
        with plain_warnings():
            done = exporting.export(
                data,
                target,
                to,
                max_length=max_length,
                overflow=overflow,
                train_on=train_on,
                keep_false=keep_false,
                beyond_model=beyond_model,
            )
        say(
            f"Wrote {done.examples:,} {'example' if done.examples == 1 else 'examples'} "
            f"({done.tokens:,} tokens, {done.trained_tokens:,} trained) to {', '.join(map(str, done.files))}"
        )
    if to == "megatron":
        say(megatron.NOTE)
