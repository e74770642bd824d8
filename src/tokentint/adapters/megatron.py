"""Megatron's indexed data sets: one for the ids, and one each for the loss mask and the colours."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tokentint.adapters.runs import runs
from tokentint.arrays import Ints, offsets_of
from tokentint.errors import SettingError
from tokentint.plan import Pool, token_colors, token_trained
from tokentint.spans import Layout

NOTE = (
    "Megatron's format holds no loss mask, and its GPTDataset trains on every token. To train on fewer, "
    "read the _loss_mask pair too: it has 1 at each trained token."
)

_TYPE_CODES = {"u1": 1, "<i4": 4, "<u2": 8}


def paths(out: Path) -> tuple[Path, ...]:
    """
    >>> [path.name for path in paths(Path("v1.2.bin"))][:4]
    ['v1.2.bin', 'v1.2.idx', 'v1.2_loss_mask.bin', 'v1.2_loss_mask.idx']
    """
    prefix = out.stem if out.suffix.lower() in (".bin", ".idx") else out.name
    return tuple(
        out.with_name(prefix + part + suffix)
        for part in ("", "_loss_mask", "_colors")
        for suffix in (".bin", ".idx")
    )


def check(layout: Layout) -> None:
    if len(layout.views) > 1 or layout.label == "class" or layout.task not in ("generate", "text"):
        raise SettingError(
            "Megatron's format holds one sequence for each example, and has no place for these examples' "
            "linked views, classes or references.\nExport --to parquet or jsonl."
        )


def write(pool: Pool, items: Ints, files: Sequence[BinaryIO]) -> None:
    """`files` are those of `paths`. Each example is one document of one sequence."""
    types = ("<u2" if pool.mix.tokenizer_info.vocab_size <= 1 << 16 else "<i4", "u1", "u1")
    for run in runs(pool, items):
        taken = pool.take(run)
        arrays = taken.ids, token_trained(taken, pool.layout, pool.fitting.train_on), token_colors(taken)
        for file, array, type_ in zip(files[::2], arrays, types, strict=True):
            file.write(array.astype(type_).data)
    for file, type_ in zip(files[1::2], types, strict=True):
        _write_index(file, pool.lengths[items, 0], type_)


def _write_index(file: BinaryIO, lengths: Ints, type_: str) -> None:
    count = len(lengths)
    file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, _TYPE_CODES[type_], count, count + 1))
    file.write(lengths.astype("<i4").data)
    file.write((offsets_of(lengths)[:-1] * np.dtype(type_).itemsize).astype("<i8").data)
    file.write(np.arange(count + 1, dtype="<i8").data)
