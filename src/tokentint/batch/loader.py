"""The loader: fitted examples in batches, for one rank of any number, in an order that can be resumed."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tokentint.batch import checkpoint
from tokentint.batch.collating import Batch, Collator
from tokentint.batch.refusals import check_collator
from tokentint.batch.unpadded import IGNORE, examples, read_columns
from tokentint.core.arrays import Ints
from tokentint.errors import SettingError
from tokentint.plan import Fitting, Mix, Pool, describe, ordering
from tokentint.plan.fitting import Overflow, TrainOn, whole_number
from tokentint.plan.pool import Shares
from tokentint.store import Store


class Loader:
    """Batches of a store or a mix. Each pass over it gives one epoch, and the next pass the next.

    docs/loader.md describes every setting and every key of a batch.

    Args:
        batch_size: Rows for this rank in each step.
        max_length: The longest example, and with `pack` the width of a row.
        overflow: What happens to a longer example: "cut", "drop" or "error".
        train_on: "all", "last" or roles. By default, what the model generates.
        keep_false: Keep chats that are labelled false, and give each batch their `label`.
        beyond_model: Do not lower `max_length` to the model's.
        min_kept: Drop an example that would keep less than this share of some field.
        pack: Put several whole examples in each row, isolated by `position_ids`.
        group_by_length: Give each step examples of similar length.
        max_tokens: In place of `batch_size`, as many rows as fit this many tokens with their padding.
        shuffle: By default true, except for prompts.
        drop_last: Leave out a last step that is not full.
        padding_side: By default "right", and "left" for prompts.
        pad_id: By default the tokenizer's padding token, else its EOS, else 0.
        ignore_index: The label of untrained tokens and padding. "pad" stands for `pad_id`.
        shift: Make `labels[i]` the target of `input_ids[i]`, for a model that does not shift.
        sort: Put each batch's longest example first.
        encoder_decoder: Give the prompt and EOS as `input_ids`, and the answer as `labels`.
    """

    def __init__(
        self,
        data: Store | Mix,
        batch_size: int = 8,
        max_length: int | None = None,
        *,
        overflow: Overflow = "cut",
        train_on: TrainOn = None,
        keep_false: bool = False,
        beyond_model: bool = False,
        min_kept: float | None = None,
        pack: bool = False,
        group_by_length: bool = False,
        max_tokens: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        tensors: Literal["np", "pt"] = "np",
        padding_side: Literal["left", "right"] | None = None,
        pad_to_multiple_of: int | None = None,
        pad_id: int | None = None,
        pad_color: int = 0,
        ignore_index: int | Literal["pad"] = IGNORE,
        shift: bool = False,
        sort: bool = False,
        encoder_decoder: bool = False,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.world_size = whole_number("world_size", world_size, 1)
        self.rank, self.seed = whole_number("rank", rank, 0), whole_number("seed", seed, 0)
        if rank >= world_size:
            raise SettingError(f"rank is {rank}, and must be below world_size, which is {world_size}.")
        if bool(pack) + bool(group_by_length) + (max_tokens is not None) > 1:
            raise SettingError("pack, group_by_length and max_tokens each arrange the rows. Choose one.")
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        self.group_by_length, self.drop_last = bool(group_by_length), bool(drop_last)
        if pack and max_length is None:
            raise SettingError("pack needs the width of a row. Pass max_length too.")

        fitting = Fitting(max_length, overflow, train_on, bool(keep_false), beyond_model, min_kept)
        # An encoder's EOS takes the place of the answer's, which a prompt does not have.
        spare = encoder_decoder and isinstance(data, Store | Mix) and data.layout.task == "prompt"
        self.data, self.pool = data, Pool(data, fitting, spare=int(spare))
        layout, info = data.layout, data.tokenizer_info
        self.shuffle = layout.task != "prompt" if shuffle is None else bool(shuffle)
        if encoder_decoder and info.eos_id is None:
            raise SettingError("encoder_decoder ends each input with EOS. Prepare with --eos-token.")
        if pad_id is None:
            pad_id = next(id_ for id_ in (info.pad_id, info.eos_id, 0) if id_ is not None)
        omit = (
            {"record"}
            if layout.label == "class" or (keep_false and layout.label != "none")
            else {"record", "label"}
        )
        if layout.task in ("classify", "prompt") and train_on is None:
            omit |= {view.prefix + "labels" for view in layout.views}
        self.collate = Collator(
            layout,
            pad_id=whole_number("pad_id", pad_id, 0),
            pad_color=whole_number("pad_color", pad_color),
            ignore_index=pad_id if ignore_index == "pad" else whole_number("ignore_index", ignore_index),
            padding_side=padding_side
            or ("left" if layout.task == "prompt" and not encoder_decoder else "right"),
            pad_to_multiple_of=1
            if pad_to_multiple_of is None
            else whole_number("pad_to_multiple_of", pad_to_multiple_of, 1),
            tensors=tensors,
            shift=shift,
            sort=sort,
            omit=frozenset(omit),
            pack_width=fitting.max_length if pack else None,
            max_length=self.pool.fitting.max_length,
            encoder_eos=info.eos_id if encoder_decoder else None,
        )
        """Makes a batch from a list of `examples`: a `collate_fn` for torch."""
        check_collator(self.collate, self.pool)

        self._plan: tuple[int, ordering.Rows] | None = None
        self._epoch = self._start = self._consumed = 0
        self._latest: tuple[int, int] | None = None
        if not len(self):
            raise SettingError(
                f"drop_last leaves no step: a step takes {self._step_rows:,} rows, and an epoch has "
                f"{len(self.rows()):,}.\nLower batch_size, or leave out drop_last."
            )
        self._warn()

    def __len__(self) -> int:
        """Steps in the whole of the current epoch. Every rank has the same number."""
        return self.steps(self._epoch)

    def __iter__(self) -> Iterator[Batch]:
        """One epoch: from its start, or from the checkpoint that was loaded in it."""
        epoch, steps = self._epoch, len(self)
        for step in range(self._start // self._step_rows, steps):
            batch = self.batch(step, epoch)
            self._latest = self.trained_tokens(step, epoch), self.trained_tokens(step, epoch, all_ranks=True)
            # Moved before the batch is given, so that a checkpoint taken in the loop counts it.
            if step + 1 == steps:
                self.set_epoch(epoch + 1)
            else:
                self._consumed = self._bounds(step, epoch)[1]
            yield batch

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epoch

    @property
    def step(self) -> int:
        """The number of the next batch within its epoch."""
        return self._consumed // self._step_rows

    @property
    def max_length(self) -> int | None:
        return self.pool.fitting.max_length

    @property
    def cut(self) -> dict[str, int]:
        """How many examples fitting changed, by reason."""
        return _counts([own.cut for own in self.pool.fits])

    @property
    def dropped(self) -> dict[str, int]:
        """How many examples fitting left out, by reason, and how many `drop_last` does in this epoch."""
        counts = _counts([own.dropped for own in self.pool.fits])
        if unused := self._in_dropped_step():
            counts["drop_last"] = unused
        return counts

    @property
    def shares(self) -> Shares:
        """What each store of a mix gives to the current epoch. Prints as a table."""
        return self.pool.shares(self.rows().items)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current one keeps a loaded checkpoint's place in it."""
        if whole_number("epoch", epoch, 0) != self._epoch:
            self._epoch, self._start, self._consumed = int(epoch), 0, 0

    def steps(self, epoch: int) -> int:
        """An epoch's length. It varies only for a mix that is by tokens, packed or under `max_tokens`."""
        whole, rest = divmod(len(self.rows(epoch)) - self._origin(epoch), self._step_rows)
        return whole + bool(rest and not self.drop_last)

    def batch(self, step: int, epoch: int | None = None) -> Batch:
        """This rank's batch in any step, by default of the current epoch. Does not move the loader."""
        items, sizes = self._dealt(step, epoch)
        if self.collate.sort:
            items = items[np.argsort(-self.pool.lengths[items, 0], kind="stable")]
        filler = self._step_rows // self.world_size - len(sizes) if self.world_size > 1 else 0
        return self.collate.collate(read_columns(self.pool, items), sizes, filler)

    def trained_tokens(
        self, step: int | None = None, epoch: int | None = None, *, all_ranks: bool = False
    ) -> int:
        """The targets in this rank's batch or in every rank's, by default for the batch that came last."""
        if step is not None:
            return int(self.pool.trained[self._dealt(step, epoch, all_ranks)[0]].sum(dtype=np.int64))
        if self._latest is None:
            raise SettingError("The loader has given no batch yet. Name a step: trained_tokens(0).")
        return self._latest[all_ranks]

    def examples(self, items: Sequence[int] | Ints) -> list[dict[str, Any]]:
        """Fitted examples, unpadded, numbered in source order up to `len(loader.pool)`."""
        return examples(self.pool, items)

    def rows(self, epoch: int | None = None) -> ordering.Rows:
        """The plan of an epoch, for all ranks."""
        epoch = self._epoch if epoch is None else whole_number("epoch", epoch, 0)
        key = epoch if self.shuffle else 0
        if self._plan is None or self._plan[0] != key:
            self._plan = None  # Frees the old plan before the new one is made.
            self._plan = key, self._arrange((self.seed, epoch) if self.shuffle else None)
        return self._plan[1]

    def state_dict(self) -> dict[str, Any]:
        """The place after the batch that came last, as small JSON. It is the same on every rank."""
        place = checkpoint.Place(self._epoch, self._consumed, self.pool.whole_characters)
        return checkpoint.write_state(self.pool.mix, self._order, place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, on any number of ranks. Refuses other data or another order."""
        epoch, consumed, whole_characters = checkpoint.read_state(state, self.pool.mix, self._order)
        if whole_characters != self.pool.whole_characters:
            self.pool = Pool(
                self.data, self.pool.fitting, spare=self.pool.spare, whole_characters=whole_characters
            )
            self._plan = None
        if consumed > len(self.rows(epoch)):
            raise SettingError(f"The checkpoint is damaged: it is at row {consumed:,}, past its epoch's end.")
        self._epoch, self._start, self._consumed = epoch, consumed, consumed
        if self.step >= len(self):
            self.set_epoch(epoch + 1)

    @property
    def _order(self) -> dict[str, Any]:
        """Every setting that the global sequence of rows depends on."""
        fitting, collate = self.pool.fitting, self.collate
        return {
            "seed": self.seed if self.shuffle else None,
            "max_length": fitting.max_length,
            "overflow": fitting.overflow,
            "train_on": ",".join(fitting.train_on)
            if isinstance(fitting.train_on, tuple)
            else fitting.train_on,
            "keep_false": fitting.keep_false,
            "min_kept": fitting.min_kept,
            "pack": collate.pack_width,
            "group_by_length": self._step_rows if self.group_by_length else None,
            "max_tokens": self.max_tokens
            and [self.max_tokens, collate.pad_to_multiple_of, collate.encoder_eos],
        }

    @property
    def _step_rows(self) -> int:
        return self.world_size * (1 if self.max_tokens else self.batch_size)

    def _origin(self, epoch: int) -> int:
        """The row at which step 0 starts: not 0 after resuming with another global batch size."""
        return self._start % self._step_rows if epoch == self._epoch else 0

    def _bounds(self, step: int, epoch: int) -> tuple[int, int]:
        if not 0 <= step < self.steps(epoch):
            raise IndexError(f"There is no step {step}: the epoch has {self.steps(epoch):,}, counted from 0.")
        start = self._origin(epoch) + step * self._step_rows
        return start, min(start + self._step_rows, len(self.rows(epoch)))

    def _dealt(self, step: int, epoch: int | None, all_ranks: bool = False) -> tuple[Ints, Ints]:
        epoch = self._epoch if epoch is None else epoch
        start, stop = self._bounds(step, epoch)
        first, last = (
            (0, stop - start) if all_ranks else ordering.deal(stop - start, self.rank, self.world_size)
        )
        return self.rows(epoch).between(start + first, start + last)

    def _arrange(self, seeds: ordering.Seeds) -> ordering.Rows:
        items, lengths, collate = self.pool.draw(seeds), self.pool.lengths, self.collate
        if collate.pack_width is not None:
            return ordering.packed(items, lengths[:, 0], collate.pack_width, seeds)
        if self.group_by_length:
            return ordering.grouped(items, lengths.max(axis=1), self._step_rows, seeds)
        if self.max_tokens is None:
            return ordering.Rows(items)
        longest = lengths.max(axis=1) + (collate.encoder_eos is not None)
        widths = -(-longest // collate.pad_to_multiple_of) * collate.pad_to_multiple_of * lengths.shape[1]
        if widths.max() > self.max_tokens:
            raise SettingError(
                f"max_tokens is {self.max_tokens:,}, and one example takes {widths.max():,}.\n"
                "Raise max_tokens, or lower max_length."
            )
        return ordering.budgeted(items, widths, self.max_tokens, seeds)

    def _in_dropped_step(self) -> int:
        rows = self.rows()
        used = min(self._origin(self._epoch) + len(self) * self._step_rows, len(rows))
        return len(rows.between(used, len(rows))[0])

    def _warn(self) -> None:
        if unused := self._in_dropped_step():
            which = "others" if self.shuffle else "the same"
            warnings.warn(
                f"drop_last leaves out {unused:,} of this epoch's {len(self.rows().items):,} examples, "
                f"and {which} in each later epoch.",
                stacklevel=3,
            )
        if said := describe(self.pool.fits):
            warnings.warn(f"{said} `tokentint stats` with the same settings tells more.", stacklevel=3)
        info = self.data.tokenizer_info
        if self.max_length is None and info.max_length and not self.pool.fitting.beyond_model:
            over = int((self.pool.lengths.max(axis=1) > info.max_length).sum())
            if over:
                warnings.warn(
                    f"{over:,} examples are over the {info.max_length:,} tokens that {info.name} takes. "
                    f"Pass max_length={info.max_length} to fit them.",
                    stacklevel=3,
                )


def _counts(tables: Sequence[Mapping[str, Ints]]) -> dict[str, int]:
    return {
        reason: sum(len(other.get(reason, ())) for other in tables) for table in tables for reason in table
    }
