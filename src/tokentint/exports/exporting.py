"""`tokentint.export`: fitted examples as JSON Lines, Parquet or Megatron files."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, get_args

import msgspec
import numpy as np

from tokentint.batch import examples
from tokentint.batch.unpadded import has_label_column
from tokentint.config.batching import ExportSettings, Fitting
from tokentint.config.declaring import keywords_of, one_of
from tokentint.core.arrays import Ints
from tokentint.errors import SettingError, StoreError
from tokentint.exports import megatron
from tokentint.exports.earlier_exports import is_jsonl_export, is_parquet_export
from tokentint.exports.output_files import STANDARD_OUTPUT, standard_output, whole_or_absent
from tokentint.exports.targets import check_target
from tokentint.plan import Mix, Pool, describe
from tokentint.store import Store
from tokentint.wording import option, warn

Format = Literal["jsonl", "parquet", "megatron"]

SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".parquet": "parquet",
    ".bin": "megatron",
    ".idx": "megatron",
}


@dataclass(frozen=True)
class Export:
    """What was written."""

    format: Format
    files: tuple[Path, ...]
    examples: int
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class _Target:
    data: Store | Mix
    out: str | os.PathLike[str]
    to: Format | None = None


@dataclass(frozen=True)
class _ExportArguments(ExportSettings, _Target):
    """What `export` takes: the data and where it goes, and then the settings."""


@keywords_of(_ExportArguments)
def export(given: _ExportArguments) -> Export:
    """Write the examples in source order, and warn of what fitting cut or dropped.

    `to` is by default what the suffix of `out` says. A mix gives each store its quota, one after
    another. The other settings are `Loader`'s. A file gets its name only once it is whole.
    An existing file is replaced only if it is an earlier export, or with `force`.
    `out="-"` is standard output. For example::

        written = tokentint.export(store, "tokens.parquet", max_length=1024)
        print(written.examples, written.files)
    """
    to = format_of(given.out, given.to)
    if given.out == STANDARD_OUTPUT:
        return _export_to_standard_output(given.data, to, Fitting.part_of(given))
    return export_together({Path(given.out): given.data}, to, given)[0]


def export_together(parts: Mapping[Path, Store | Mix], to: Format, settings: ExportSettings) -> list[Export]:
    """Several exports, such as training and validation data. If one cannot be made, none is."""
    pools = [Pool(data, Fitting.part_of(settings)) for data in parts.values()]
    targets = [Path(os.path.expanduser(out)) for out in parts]
    path_sets = [megatron.paths(target) if to == "megatron" else (target,) for target in targets]
    for pool, paths in zip(pools, path_sets, strict=True):
        _check(pool, paths, to, settings.force)
    for pool in pools:
        if losses := describe(pool.fits):
            warn(losses, stacklevel=4)

    labelled = any(map(has_label_column, pools))  # The parts get the same columns, so they load together.
    exports = []
    try:
        Path(os.path.realpath(targets[0])).parent.mkdir(parents=True, exist_ok=True)
        with whole_or_absent([path for paths in path_sets for path in paths]) as files:
            unwritten = iter(files)
            for pool, paths in zip(pools, path_sets, strict=True):
                exports.append(_write(pool, to, paths, [next(unwritten) for _ in paths], labelled))
    except OSError as error:
        raise StoreError(
            f"{targets[0]} cannot be written: {error.strerror or error}.\n"
            "Free some space, or choose another place.",
            code="cannot_write",
            path=str(targets[0]),
        ) from error
    return exports


def _export_to_standard_output(data: Store | Mix, to: Format, fitting: Fitting) -> Export:
    if to == "megatron":
        raise SettingError(
            "Megatron's format is six files, so it cannot go to standard output. Name a prefix."
        )
    pool = Pool(data, fitting)
    if losses := describe(pool.fits):
        warn(losses, stacklevel=4)
    try:
        with standard_output() as files:
            if to == "parquet" and sys.stdout.isatty():
                raise SettingError("Parquet is not for a terminal. Redirect the output, or name a file.")
            return _write(pool, to, (), files, has_label_column(pool))
    except OSError as error:
        raise StoreError(
            f"Standard output cannot be written: {error.strerror or error}. The export is incomplete.",
            code="cannot_write",
            path=STANDARD_OUTPUT,
        ) from error


def _check(pool: Pool, paths: Sequence[Path], to: Format, force: bool) -> None:
    if to == "megatron":
        megatron.check(pool.layout)

    def has_our_form(path: Path) -> bool:
        if to == "megatron":
            return megatron.is_export(paths)
        first_of_each_store = pool.offsets[:-1][np.diff(pool.offsets) > 0]
        columns = examples(pool, first_of_each_store)[0].keys()
        return is_jsonl_export(path, columns) or is_parquet_export(path, columns)

    for path in paths:
        check_target(path, [fit.store for fit in pool.fits], "export", has_our_form, force)


def _write(
    pool: Pool, to: Format, paths: tuple[Path, ...], files: Sequence[BinaryIO], labelled: bool
) -> Export:
    items = pool.draw(None)
    if to == "megatron":
        megatron.write(pool, items, files)
    else:
        (_write_jsonl if to == "jsonl" else _write_parquet)(pool, items, files[0], labelled)
    tokens, trained = (int(counts[items].sum(dtype=np.int64)) for counts in (pool.lengths, pool.trained))
    return Export(to, paths, len(items), tokens, trained)


def format_of(out: str | os.PathLike[str], to: Format | None) -> Format:
    if "://" in str(out):
        raise SettingError(f"{out} is a URL, and exports are local files. Export first, then upload.")
    if Path(out).name in ("", ".."):
        raise SettingError(f'"{out}" is a folder. Name the file to write, such as tokens.jsonl.')
    if Path(out).suffix.lower() in (".gz", ".zst", ".bz2", ".xz", ".zip"):
        raise SettingError(
            f"{out} is named as a compressed file, which an export is not.\n"
            f"Compress it afterwards, or pass {option('to', 'parquet')}, which is compressed inside."
        )
    if out == STANDARD_OUTPUT and to is None:
        return "jsonl"
    implied = SUFFIXES.get(Path(out).suffix.lower())
    if to is None:
        if implied is None:
            raise SettingError(
                f"The name {out} does not tell the format.\n"
                f"End it in .jsonl, .parquet or .bin, or pass {option('to', 'jsonl')}, parquet or megatron."
            )
        return implied
    one_of("to", to, get_args(Format))
    if implied not in (None, to):
        raise SettingError(f"{out} is named as {implied}, and {option('to')} is {to}. Change one of them.")
    return to


def _write_jsonl(pool: Pool, items: Ints, file: BinaryIO, labelled: bool) -> None:
    encoder = msgspec.json.Encoder()
    for block in pool.blocks(items, 1 << 17):
        file.write(encoder.encode_lines(examples(pool, block, labelled=labelled)))


def _write_parquet(pool: Pool, items: Ints, file: BinaryIO, labelled: bool) -> None:
    import pyarrow.parquet as pq

    from tokentint.exports.arrow_tables import schema_of, table_of

    schema = schema_of(pool, items, labelled=labelled)
    with pq.ParquetWriter(file, schema, compression="zstd", write_statistics=False) as writer:
        for block in pool.blocks(items):
            writer.write_table(table_of(pool, block, schema))
