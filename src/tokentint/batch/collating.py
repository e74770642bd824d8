"""Examples into batches: padded, packed, or split for an encoder and a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tokentint.batch.unpadded import IGNORE, Columns, Tokens, columns_of
from tokentint.config.batching import LoaderSettings
from tokentint.core.arrays import Bools, Ints, offsets_of, ranges, row_sums
from tokentint.core.spans import Layout
from tokentint.errors import SettingError
from tokentint.store.format.manifest import TokenizerInfo
from tokentint.wording import option

Batch = dict[str, Any]
Example = dict[str, Any]


@dataclass(frozen=True)
class Collator:
    """A `Loader`'s way of making a batch. Called on a list of examples, it is a torch `collate_fn`."""

    layout: Layout
    pad_id: int
    ignore_index: int = IGNORE
    padding_side: Literal["left", "right"] = "right"
    pad_to_multiple_of: int = 1
    tensors: Literal["np", "pt"] = "np"
    omit: frozenset[str] = frozenset({"record"})
    """Keys of examples that batches do not have."""
    pack_width: int | None = None
    max_length: int | None = None
    """The longest example. In a packed row, padding too is split into sequences no longer than this."""
    encoder_eos: int | None = None
    """Set for encoder-decoder batches: the id that ends the encoder's input."""
    settings: LoaderSettings = field(default_factory=LoaderSettings)
    """As the user gave them. The fields above are those whose defaults depend on the data."""

    @classmethod
    def of(
        cls, settings: LoaderSettings, layout: Layout, info: TokenizerInfo, max_length: int | None
    ) -> Self:
        if settings.encoder_decoder and info.eos_id is None:
            raise SettingError(
                f"encoder_decoder ends each input with EOS. Prepare with {option('eos_token')}."
            )
        pad_id = next(id_ for id_ in (settings.pad_id, info.pad_id, info.eos_id, 0) if id_ is not None)
        has_label = layout.label == "class" or (settings.keep_false and layout.label != "none")
        omit = {"record"} if has_label else {"record", "label"}
        if layout.task in ("classify", "prompt") and settings.train_on is None:
            omit |= {view.prefix + "labels" for view in layout.views}
        continues_prompts = layout.task == "prompt" and not settings.encoder_decoder
        return cls(
            layout,
            pad_id,
            ignore_index=pad_id if settings.ignore_index == "pad" else settings.ignore_index,
            padding_side=settings.padding_side or ("left" if continues_prompts else "right"),
            pad_to_multiple_of=settings.pad_to_multiple_of or 1,
            tensors=settings.tensors,
            omit=frozenset(omit),
            pack_width=settings.max_length if settings.pack else None,
            max_length=max_length,
            encoder_eos=info.eos_id if settings.encoder_decoder else None,
            settings=settings,
        )

    def __call__(self, rows: Sequence[Example] | Sequence[Sequence[Example]]) -> Batch:
        """A batch of examples. When packing, each row is a list of them."""
        groups = [[row] if isinstance(row, dict) else list(row) for row in rows]
        if self.settings.sort:
            key = self.layout.views[0].prefix + "input_ids"
            groups.sort(key=lambda group: -sum(len(example[key]) for example in group))
        columns = columns_of([example for group in groups for example in group], self.layout)
        if not columns.views:
            raise SettingError("The collator got no input_ids. Give it what Loader.examples gives.")
        return self.collate(columns, np.array([len(group) for group in groups]))

    def collate(self, columns: Columns, sizes: Ints, filler: int = 0) -> Batch:
        """`sizes` counts the examples in each row. After them come `filler` rows without weight."""
        if self.pack_width is not None:
            batch = self._packed(*next(iter(columns.views.items())), sizes, filler, self.pack_width)
        else:
            batch = self._padded(columns, filler) | self._values(columns, filler)
        if not len(sizes) and "labels" in batch and self.encoder_eos is None:
            # transformers divides the summed loss by this, where it would take a mean of nothing.
            batch["num_items_in_batch"] = 1
        batch = {key: value for key, value in batch.items() if key not in self.omit}
        if self.tensors == "np":
            return batch
        batch = _to_torch(batch)
        if not len(sizes) and "labels" in batch and self.encoder_eos is not None:
            from tokentint.batch.filler_labels import FillerLabels

            batch["labels"] = batch["labels"].as_subclass(FillerLabels)
        return batch

    def _padded(self, columns: Columns, filler: int) -> Batch:
        if self.encoder_eos is not None:
            [(prefix, view)] = columns.views.items()
            split = self._encoder_decoder(view, filler, self.encoder_eos)
            return {prefix + key: value for key, value in split.items()}
        width = self._width(max(int(view.lengths.max(initial=1)) for view in columns.views.values()))
        batch: Batch = {}
        for prefix, view in columns.views.items():
            batch |= {prefix + key: value for key, value in self._view(view, filler, width).items()}
        return batch

    def _view(self, view: Tokens, filler: int, width: int) -> Batch:
        real = self._places(view.lengths, filler, width, self.padding_side)
        arrays = self._spread(view, real)
        # A filler row attends to one token: a softmax over none gives NaN.
        real[len(view.lengths) :, -1 if self.padding_side == "left" else 0] = True
        return {"input_ids": arrays.pop("input_ids"), "attention_mask": real.astype(np.int64), **arrays}

    def _packed(self, prefix: str, view: Tokens, sizes: Ints, filler: int, width: int) -> Batch:
        bounds = offsets_of(sizes)
        used = np.concatenate([row_sums(view.lengths, bounds), np.zeros(filler, np.int64)])
        if used.max() > width:
            raise SettingError(f"A row has {used.max():,} tokens, and packed rows hold {width:,}.")
        batch = self._spread(view, self._places(used, 0, width, "right"))

        rows, before = np.arange(len(used)) * width, offsets_of(view.lengths)
        starts = before[:-1] + np.repeat(rows[: len(sizes)] - before[bounds[:-1]], sizes)
        longest = self.max_length or width
        runs = -(-(width - used) // longest)
        padding = np.repeat(rows + used, runs) + ranges(np.zeros_like(runs), runs) * longest
        edges = np.sort(np.concatenate([starts, padding, [len(used) * width]]))
        lengths = np.diff(edges)
        batch["position_ids"] = ranges(np.zeros_like(lengths), lengths).reshape(-1, width)
        batch = {prefix + key: value for key, value in batch.items()}
        batch["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths).reshape(-1, width)
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = edges.astype(np.int32)
            batch[f"max_length_{side}"] = int(lengths.max())
        return batch | {"use_cache": False}

    def _encoder_decoder(self, view: Tokens, filler: int, eos: int) -> Batch:
        target = view.arrays["labels"] != IGNORE
        targets = row_sums(target, offsets_of(view.lengths))
        inputs = view.lengths - targets
        arrays = {
            key: np.insert(array[~target], np.cumsum(inputs), eos if key == "input_ids" else 0)
            for key, array in view.arrays.items()
            if key != "labels"
        }
        batch = self._view(Tokens(inputs + 1, arrays), filler, self._width(int(inputs.max(initial=0)) + 1))
        real = self._places(targets, filler, self._width(int(targets.max(initial=1))), "right")
        return batch | self._spread(Tokens(targets, {"labels": view.arrays["labels"][target]}), real)

    def _values(self, columns: Columns, filler: int) -> Batch:
        batch: Batch = {}
        for key, column in columns.values.items():
            if isinstance(column, list):
                batch[key] = column + [None] * filler
            else:
                numbers = np.concatenate([column, np.full(filler, 0 if key == "poison_idx" else -1)])
                numbers = numbers.astype(np.int64)
                batch[key] = np.where(numbers < 0, self.ignore_index, numbers) if key == "label" else numbers
        return batch

    def _width(self, longest: int) -> int:
        return -(-longest // self.pad_to_multiple_of) * self.pad_to_multiple_of

    @staticmethod
    def _places(lengths: Ints, filler: int, width: int, side: str) -> Bools:
        """Where the real tokens go. Padding is known from this alone, never from an id."""
        real = np.zeros((len(lengths) + filler, width), bool)
        columns = np.arange(width)[::-1] if side == "left" else np.arange(width)
        real[: len(lengths)] = columns < lengths[:, None]
        return real

    def _spread(self, view: Tokens, real: Bools) -> Batch:
        fills = {"input_ids": self.pad_id, "labels": self.ignore_index, "colors": self.settings.pad_color}
        batch = {}
        for key, flat in view.arrays.items():
            table = np.full(real.shape, fills[key], np.int64) if key in fills else np.zeros(real.shape, bool)
            table[real] = self._labels(flat) if key == "labels" else flat
            batch[key] = table
        return batch

    def _labels(self, flat: NDArray[Any]) -> NDArray[Any]:
        if self.settings.shift:
            # Each example's first label is ignored, so it serves as the last target of the one before.
            flat = np.roll(flat, -1)
        return flat if self.ignore_index == IGNORE else np.where(flat == IGNORE, self.ignore_index, flat)


def _to_torch(batch: Batch) -> Batch:
    import torch

    return {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}
