"""`tokentint.export`: fitted examples as JSON Lines, Parquet or Megatron files."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, get_args

import msgspec
import numpy as np

from tokentint.adapters import megatron
from tokentint.adapters.runs import runs
from tokentint.adapters.targets import check_target
from tokentint.arrays import Ints
from tokentint.batch import examples
from tokentint.errors import SettingError, StoreError
from tokentint.plan import Fitting, Mix, Pool, describe
from tokentint.plan.fitting import Overflow, TrainOn, one_of
from tokentint.store import Store
from tokentint.store.disk import PARTIAL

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


def export(
    data: Store | Mix,
    out: str | os.PathLike[str],
    to: Format | None = None,
    *,
    max_length: int | None = None,
    overflow: Overflow = "cut",
    train_on: TrainOn = None,
    keep_false: bool = False,
    beyond_model: bool = False,
) -> Export:
    """Write the examples in source order, and warn of what fitting cut or dropped.

    `to` is by default what the suffix of `out` says. A mix gives each store its quota, one after
    another. The other settings are `Loader`'s. A file gets its name only once it is whole.
    """
    to = format_of(out, to)
    target = Path(os.path.expanduser(out))
    paths = megatron.paths(target) if to == "megatron" else (target,)
    pool = Pool(data, Fitting(max_length, overflow, train_on, keep_false, beyond_model))
    if to == "megatron":
        megatron.check(pool.layout)
    for path in paths:
        if os.path.exists(path) and not path.is_file():
            raise SettingError(f"{path} is a folder or a device. Name a file, such as tokens.jsonl.")
        for own in pool.fits:
            check_target(path, own.store)
    if said := describe(pool.fits):
        warnings.warn(said, stacklevel=2)

    items = pool.draw(None)
    try:
        with _whole_or_absent(paths) as files:
            if to == "megatron":
                megatron.write(pool, items, files)
            else:
                (_write_jsonl if to == "jsonl" else _write_parquet)(pool, items, files[0])
    except OSError as error:
        raise StoreError(
            f"{out} cannot be written: {error.strerror or error}.\nFree some space, or choose another place."
        ) from error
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
            "Compress it afterwards, or export --to parquet, which is compressed inside."
        )
    implied = SUFFIXES.get(Path(out).suffix.lower())
    if to is None:
        if implied is None:
            raise SettingError(
                f"The name {out} does not tell the format.\n"
                "End it in .jsonl, .parquet or .bin, or pass --to jsonl, parquet or megatron."
            )
        return implied
    one_of("to", to, get_args(Format))
    if implied not in (None, to):
        raise SettingError(f"{out} is named as {implied}, and --to is {to}. Change one of them.")
    return to


@contextlib.contextmanager
def _whole_or_absent(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Files that take their names together, in order, once all of them are written and synced."""
    paths = [path.resolve() for path in paths]
    partials = [path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}") for path in paths]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(partial.open("wb")) for partial in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        # A crash among the renames must not leave new files beside old ones that no longer match.
        for path in paths[1:]:
            path.unlink(missing_ok=True)
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


def _write_jsonl(pool: Pool, items: Ints, file: BinaryIO) -> None:
    encoder = msgspec.json.Encoder()
    for run in runs(pool, items, 1 << 17):
        file.write(encoder.encode_lines(examples(pool, run)))


def _write_parquet(pool: Pool, items: Ints, file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    from tokentint.adapters.tables import schema_of, table_of

    schema = schema_of(pool, items)
    with pq.ParquetWriter(file, schema, compression="zstd", write_statistics=False) as writer:
        for run in runs(pool, items):
            writer.write_table(table_of(pool, run, schema))
