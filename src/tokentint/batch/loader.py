"""The loader: fitted examples in batches, for one rank of any number, in an order that can be resumed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tokentint.batch import checkpoint
from tokentint.batch.collating import Batch, Collator
from tokentint.batch.forests import PAIR_IDX
from tokentint.batch.ignored_keys import watch_next_model_call
from tokentint.batch.refusals import check_collator
from tokentint.batch.unpadded import examples, read_columns
from tokentint.config.batching import Fitting, LoaderSettings
from tokentint.config.declaring import method_keywords_of, whole_number
from tokentint.core.arrays import Ints, offsets_of
from tokentint.errors import SettingError
from tokentint.paint.phrases import counted
from tokentint.plan import Mix, Pool, describe, ordering
from tokentint.plan.costs import percent
from tokentint.plan.pool import Shares
from tokentint.plan.sharing.pair_fitting import fit_together
from tokentint.plan.sharing.planner import SharingPlanner
from tokentint.plan.shuffling import Items
from tokentint.store import Store
from tokentint.store.internals import places_of
from tokentint.wording import option, warn


@dataclass(frozen=True)
class _Data:
    data: Store | Mix


@dataclass(frozen=True)
class _LoaderArguments(LoaderSettings, _Data):
    """What `Loader` takes: the data, and then the settings."""


class Loader:
    """Batches of a store or a mix. Each pass over it gives one epoch, and the next pass the next.

    docs/loader.md describes every key of a batch. For example::

        for batch in tokentint.Loader(store, batch_size=8, max_length=512, tensors="pt"):
            loss = model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
    """

    @method_keywords_of(_LoaderArguments)
    def __init__(self, given: _LoaderArguments) -> None:
        """Fit the examples, and warn of what that cut or dropped."""
        data, settings = given.data, LoaderSettings.part_of(given)
        self._settings, self.seed = settings, settings.seed
        self.batch_size, self.rank, self.world_size = settings.batch_size, settings.rank, settings.world_size
        self.max_tokens, self.drop_last = settings.max_tokens, settings.drop_last
        self.group_by_length = settings.group_by_length
        # An encoder's EOS takes the place of the answer's, which a prompt does not have.
        spare = settings.encoder_decoder and isinstance(data, Store | Mix) and data.layout.task == "prompt"
        packs_pairs = settings.pack and isinstance(data, Store | Mix) and data.layout.task == "preference"
        self._refit = partial(fit_together, width=settings.max_length or 0) if packs_pairs else None
        self.data, self.pool = (
            data,
            Pool(data, Fitting.part_of(settings), spare=int(spare), refit=self._refit),
        )
        self.shuffle = data.layout.task != "prompt" if settings.shuffle is None else settings.shuffle
        self.collate = Collator.of(settings, data.layout, data.tokenizer_info, self.max_length)
        """Makes a batch from a list of `examples`: a `collate_fn` for torch."""
        check_collator(self.collate, self.pool)

        self._plan: tuple[int, ordering.Rows] | None = None
        self._sharing: SharingPlanner | None = None
        self._epoch = self._start = self._consumed = 0
        self._latest: tuple[int, int] | None = None
        self._latest_items: tuple[Ints, Ints] | None = None
        if not len(self):
            raise SettingError(
                f"drop_last leaves no step: a step takes {self._step_rows:,} rows, and an epoch has "
                f"{len(self.rows()):,}.\nLower {option('batch_size')}, or leave out drop_last."
            )
        self._warn()

    def __len__(self) -> int:
        """Steps in the whole of the current epoch. Every rank has the same number."""
        return self.steps(self._epoch)

    def __repr__(self) -> str:
        """The current epoch's size. For packed rows, also what they save or waste."""
        rows, width = self.rows(), self.collate.pack_width
        tokens = int(self.pool.lengths[rows.items].sum(dtype=np.int64))
        text = f"{counted(len(rows.items), 'example')} with {tokens:,} tokens in {counted(len(self), 'step')}"
        if width is not None:
            positions = len(rows) * width
            text += (
                f": {positions:,} positions in {counted(len(rows), 'row')}, "
                f"{percent(positions, tokens)} of the tokens"
            )
        return f"<Loader of {text}>"

    def __iter__(self) -> Iterator[Batch]:
        """One epoch: from its start, or from the checkpoint that was loaded in it."""
        watch_next_model_call(self.collate, self.pool)
        epoch, steps = self._epoch, len(self)
        for step in range(self._start // self._step_rows, steps):
            batch = self.batch(step, epoch)
            in_this_rank = in_all_ranks = self.trained_tokens(step, epoch)
            if self.world_size > 1:
                in_all_ranks = self.trained_tokens(step, epoch, all_ranks=True)
            self._latest = in_this_rank, in_all_ranks
            if self.pool.is_weighted:
                self._latest_items = self._dealt(step, epoch, self.rank)[0], self._dealt(step, epoch, None)[0]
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
        return _counts([fitted.cut for fitted in self.pool.fits])

    @property
    def dropped(self) -> dict[str, int]:
        """How many examples fitting left out, by reason, and how many `drop_last` does in this epoch."""
        counts = _counts([fitted.dropped for fitted in self.pool.fits])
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
        items, sizes = self._in_batch_order(step, epoch, self.rank)
        filler = self._step_rows // self.world_size - len(sizes) if self.world_size > 1 else 0
        columns = read_columns(self.pool, items)
        if self.collate.packs_pairs:
            columns.values[PAIR_IDX] = self._indices_in_data(items)
        return self.collate.collate(columns, sizes, filler)

    def places(self, step: int, epoch: int | None = None, *, all_ranks: bool = False) -> list[str]:
        """The file and line of each example in `batch(step, epoch)`, in its order. Filler rows have none.

        With `all_ranks`, those of rank 0 come first, then those of rank 1, and so on. For example, after a
        loss spike: `print(loader.places(812, epoch=0, all_ranks=True))`.
        """
        ranks = range(self.world_size) if all_ranks else [self.rank]
        items = np.concatenate([self._in_batch_order(step, epoch, rank)[0] for rank in ranks])
        places = np.empty(len(items), object)
        for fitted, first in zip(self.pool.fits, self.pool.offsets, strict=False):
            is_from_store = (first <= items) & (items < first + len(fitted))
            places[is_from_store] = places_of(fitted.store, fitted.index[items[is_from_store] - first])
        return list(places)

    def trained_tokens(
        self, step: int | None = None, epoch: int | None = None, *, all_ranks: bool = False
    ) -> int:
        """The targets in this rank's batch or in every rank's, by default for the batch that came last.

        For example: `loss = summed_loss / loader.trained_tokens(all_ranks=True)`.
        """
        if step is not None:
            return int(
                self.pool.trained[self._dealt(step, epoch, None if all_ranks else self.rank)[0]].sum(
                    dtype=np.int64
                )
            )
        if self._latest is None:
            raise SettingError("The loader has given no batch yet. Name a step: trained_tokens(0).")
        return self._latest[all_ranks]

    def trained_weight(
        self, step: int | None = None, epoch: int | None = None, *, all_ranks: bool = False
    ) -> float:
        """`trained_tokens`, with each counted by its loss weight: the sum of `loss_weights`.

        For example: `loss = weighted_sum / loader.trained_weight(all_ranks=True)`.
        """
        if step is not None:
            return self.pool.trained_weight(self._dealt(step, epoch, None if all_ranks else self.rank)[0])
        if self._latest_items is None:
            return float(self.trained_tokens(all_ranks=all_ranks))
        return self.pool.trained_weight(self._latest_items[all_ranks])

    def examples(self, items: Sequence[int] | Ints) -> list[dict[str, Any]]:
        """Fitted examples, unpadded, numbered in source order up to `len(loader.pool)`.

        For example, a batch of your own choice: `loader.collate(loader.examples([4, 0, 7]))`.
        """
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
        """The place after the batch that came last, as small JSON. It is the same on every rank.

        For example: `resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))`.
        """
        place = checkpoint.SavedPlace(self._epoch, self._consumed, self.pool.whole_characters)
        return checkpoint.write_state(self.pool.mix, self._order, place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, on any number of ranks. Refuses other data or another order."""
        epoch, consumed, whole_characters = checkpoint.read_state(state, self.pool.mix, self._order)
        if whole_characters != self.pool.whole_characters:
            self.pool = Pool(
                self.data,
                self.pool.fitting,
                spare=self.pool.spare,
                whole_characters=whole_characters,
                refit=self._refit,
            )
            self._plan = self._sharing = None
        if consumed > len(self.rows(epoch)):
            raise SettingError(
                f"The checkpoint is damaged: it is at row {consumed:,}, past its epoch's end.",
                code="checkpoint_damaged",
            )
        self._epoch, self._start, self._consumed = epoch, consumed, consumed
        if self.step >= len(self):
            self.set_epoch(epoch + 1)

    @property
    def _order(self) -> dict[str, Any]:
        """Every setting that the global sequence of rows depends on."""
        collate, train_on = self.collate, self._settings.train_on
        as_applied = {
            "seed": self.seed if self.shuffle else None,
            "max_length": self.max_length,
            "train_on": ",".join(train_on) if isinstance(train_on, tuple) else train_on,
            "pack": collate.pack_width,
            "group_by_length": self._step_rows if self.group_by_length else None,
            "max_tokens": self.max_tokens
            and [self.max_tokens, collate.pad_to_multiple_of, collate.encoder_eos],
        }
        return self._settings.values("order") | as_applied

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

    def _dealt(self, step: int, epoch: int | None, rank: int | None) -> tuple[Ints, Ints]:
        """The items that a rank, or with None every rank, gets in a step, and how many are in each row."""
        epoch = self._epoch if epoch is None else epoch
        start, stop = self._bounds(step, epoch)
        first, last = (
            (0, stop - start) if rank is None else ordering.deal(stop - start, rank, self.world_size)
        )
        return self.rows(epoch).between(start + first, start + last)

    def _in_batch_order(self, step: int, epoch: int | None, rank: int) -> tuple[Ints, Ints]:
        items, sizes = self._dealt(step, epoch, rank)
        if self._settings.sort:
            items = items[np.argsort(-self.pool.lengths[items, 0], kind="stable")]
        return items, sizes

    def _arrange(self, seeds: ordering.Seeds) -> ordering.Rows:
        items, lengths, collate = self.pool.draw(seeds), self.pool.lengths, self.collate
        if collate.pack_width is not None:
            return self._pack(items, collate.pack_width, seeds)
        if self.group_by_length:
            return ordering.grouped(items, lengths.max(axis=1), self._step_rows, seeds)
        if self.max_tokens is None:
            return ordering.Rows(items)
        longest = lengths.max(axis=1) + (collate.encoder_eos is not None)
        widths = -(-longest // collate.pad_to_multiple_of) * collate.pad_to_multiple_of * lengths.shape[1]
        if widths.max() > self.max_tokens:
            raise SettingError(
                f"max_tokens is {self.max_tokens:,}, and one example takes {widths.max():,}.\n"
                f"Raise max_tokens, or lower {option('max_length')}."
            )
        return ordering.budgeted(items, widths, self.max_tokens, seeds)

    def _pack(self, items: Items, width: int, seeds: ordering.Seeds) -> ordering.Rows:
        if not self.collate.makes_forests:
            return ordering.packed(items, self.pool.lengths[:, 0], width, seeds)
        if self._sharing is None:
            self._sharing = SharingPlanner(self.pool, width, across_examples=self._settings.share_prefixes)
        return self._sharing.rows(items, seeds)

    def _indices_in_data(self, items: Ints) -> Ints:
        """Each item's example in its store. A mix's examples are numbered one store after another."""
        indices, fits = np.empty(len(items), np.int64), self.pool.fits
        examples_before = offsets_of(np.array([len(fitted.store) for fitted in fits]))
        for fitted, first, before in zip(fits, self.pool.offsets, examples_before, strict=False):
            is_from_store = (first <= items) & (items < first + len(fitted))
            indices[is_from_store] = before + fitted.index[items[is_from_store] - first]
        return indices

    def _in_dropped_step(self) -> int:
        rows = self.rows()
        used = min(self._origin(self._epoch) + len(self) * self._step_rows, len(rows))
        return len(rows.between(used, len(rows))[0])

    def _warn(self) -> None:
        if unused := self._in_dropped_step():
            which = "others" if self.shuffle else "the same"
            warn(
                f"drop_last leaves out {unused:,} of this epoch's {len(self.rows().items):,} examples, "
                f"and {which} in each later epoch.",
                stacklevel=4,
            )
        if losses := describe(self.pool.fits):
            warn(f"{losses} `tokentint stats` with the same settings tells more.", stacklevel=4)
        info = self.data.tokenizer_info
        if self.max_length is None and info.max_length and not self.pool.fitting.beyond_model:
            over = int((self.pool.lengths.max(axis=1) > info.max_length).sum())
            if over:
                warn(
                    f"{over:,} examples are over the {info.max_length:,} tokens that {info.name} takes. "
                    f"Pass {option('max_length', info.max_length)} to fit them.",
                    stacklevel=4,
                )


def _counts(tables: Sequence[Mapping[str, Ints]]) -> dict[str, int]:
    return {
        reason: sum(len(other.get(reason, ())) for other in tables) for table in tables for reason in table
    }
