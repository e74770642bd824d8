"""A store under a fitting: which examples stay, how long each is, and what was cut or dropped."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tokentint.config.batching import Fitting
from tokentint.core.arrays import Bools, Ints
from tokentint.core.characters import CharacterEdges
from tokentint.core.spans import Layout, Sequences
from tokentint.core.trained import trained_per_sequence
from tokentint.errors import DataError, SettingError
from tokentint.plan.sequences import select, shorten, windows
from tokentint.plan.truncate import Cuts, plan_chunks, plan_cuts
from tokentint.store import Store
from tokentint.store.internals import character_edges, unread_ids
from tokentint.wording import option, warn

CHUNKED = "split into chunks"
UNTRAINED_CHUNKS = "chunks with nothing to train dropped"
LABELLED_FALSE = "labelled false"
NOTHING_TRAINED = "nothing to train"
TOO_LONG = "too long"
IDENTICAL = "pair identical once cut"
TOO_LITTLE_KEPT = "too little of a field left"

_LITTLE = 0.1
"""An example that keeps less than this share of a field is counted in the warning."""

_BLOCK = 1 << 14
"""Examples fitted at a time: their spans stay in the processor's cache."""


@dataclass(frozen=True, eq=False)
class Fit:
    """Its items are the fitted examples, in source order. A long text gives an item for each chunk."""

    store: Store
    fitting: Fitting
    """As applied: `max_length` may have been lowered to the model's."""
    index: NDArray[np.uint32]
    """For each item, its example in the store."""
    lengths: NDArray[np.int32]
    """For each item, a column for each view."""
    trained: NDArray[np.int32]
    """For each item, its trained tokens over all views."""
    starts: NDArray[np.int32] | None
    """Where texts were chunked, each item's first token within its example."""
    cut: dict[str, NDArray[np.uint32]]
    """By reason, the examples that were kept but changed. One example can have several reasons."""
    dropped: dict[str, NDArray[np.uint32]]
    """By reason, the examples that give no item."""
    little_kept: NDArray[np.uint32]
    """The cut examples that kept under a tenth of some field, which their answers may well need."""
    tokens_cut: int
    tokens_dropped: int
    edges: CharacterEdges | None
    """None where cuts may split characters."""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def layout(self) -> Layout:
        return self.store.layout

    @property
    def examples_cut(self) -> int:
        return len(np.unique(np.concatenate(list(self.cut.values())))) if self.cut else 0

    @property
    def examples_dropped(self) -> int:
        return sum(map(len, self.dropped.values()))

    def take(self, items: Sequence[int] | Ints, *, ids: bool = True) -> Sequences:
        """The fitted examples. With `ids=False`, only their spans."""
        items = np.asarray(items, np.int64)
        if self.starts is not None:
            examples, which = np.unique(self.index[items], return_inverse=True)
            whole = self.store.take(examples, ids=ids)
            return windows(whole, which, self.starts[items], self.lengths[items, 0])
        return _cut_to_fit(self.store, self.index[items], self.fitting, self.edges, ids=ids)

    def cuts(self, item: int) -> Cuts:
        """How one item was cut, if it is no chunk."""
        examples = self.index[item : item + 1]
        return _plan(self.store, examples, self.store.take(examples, ids=False), self.fitting, self.edges)


def fit(
    store: Store,
    fitting: Fitting | None = None,
    *,
    roles: Sequence[str] | None = None,
    whole_characters: bool = True,
) -> Fit:
    """Fit a store from its spans, without tokenizing. In a mix, `roles` are those of all its stores."""
    fitting = within_model(fitting or Fitting(), store)
    _check_roles(fitting, roles or store.layout.roles)
    parts, edges = _FitParts(), character_edges(store) if whole_characters else None
    for first in range(0, max(len(store), 1), _BLOCK):
        examples = np.arange(first, min(first + _BLOCK, len(store)), dtype=np.uint32)
        _fit_block(store, fitting, edges, examples, parts)
        store.release()  # Or the spans of the whole store would stay resident.
    return Fit(
        store,
        fitting,
        index=np.concatenate(parts.index),
        lengths=np.concatenate(parts.lengths, dtype=np.int32),
        trained=np.concatenate(parts.trained, dtype=np.int32),
        starts=np.concatenate(parts.starts, dtype=np.int32) if CHUNKED in parts.cut else None,
        cut={reason: np.concatenate(blocks) for reason, blocks in parts.cut.items()},
        dropped={reason: np.concatenate(blocks) for reason, blocks in parts.dropped.items()},
        little_kept=np.concatenate([np.zeros(0, np.uint32), *parts.little_kept]),
        tokens_cut=parts.tokens_cut,
        tokens_dropped=parts.tokens_dropped,
        edges=edges,
    )


def _check_roles(fitting: Fitting, known: Sequence[str]) -> None:
    for role in fitting.train_on if isinstance(fitting.train_on, tuple) else ():
        if role not in known:
            raise SettingError(
                f'There is no role "{role}" to train on. The roles are: {", ".join(known)}.\n'
                'Name some of those, or give only "all" or "last".',
                code="unknown_role",
                name=role,
            )


def within_model(fitting: Fitting, store: Store) -> Fitting:
    info = store.tokenizer_info
    if fitting.beyond_model or not info.max_length or (fitting.max_length or 0) <= info.max_length:
        return fitting
    warn(
        f"{info.name} takes at most {info.max_length:,} tokens, so examples are fitted to that length and "
        f"not to {fitting.max_length:,}. If your model takes more, pass {option('beyond_model', True)}.",
        stacklevel=5,
    )
    return replace(fitting, max_length=info.max_length)


def describe(fits: Sequence[Fit]) -> str:
    """A sentence with the counts of what was cut and dropped, or "" if nothing was."""
    clauses = []
    for verb, total, tables in (
        ("cut", sum(fit.examples_cut for fit in fits), [fit.cut for fit in fits]),
        ("dropped", sum(fit.examples_dropped for fit in fits), [fit.dropped for fit in fits]),
    ):
        reasons = dict.fromkeys(reason for table in tables for reason in table)
        counts = [f"{reason}: {sum(len(table.get(reason, ())) for table in tables):,}" for reason in reasons]
        if total:
            clauses.append(f"{verb} {total:,} ({'; '.join(counts)})")
    examples = sum(len(fit.store) for fit in fits)
    sentence = f"Of {examples:,} examples, fitting {' and '.join(clauses)}." if clauses else ""
    if little := sum(len(fit.little_kept) for fit in fits):
        sentence += f" {little:,} kept under a tenth of a field: {option('min_kept', _LITTLE)} drops those."
    return sentence


@dataclass
class _FitParts:
    """The parts of a `Fit`, block by block."""

    index: list[Ints] = field(default_factory=list)
    lengths: list[Ints] = field(default_factory=list)
    trained: list[Ints] = field(default_factory=list)
    starts: list[Ints] = field(default_factory=list)
    cut: dict[str, list[Ints]] = field(default_factory=lambda: defaultdict(list))
    dropped: dict[str, list[Ints]] = field(default_factory=lambda: defaultdict(list))
    little_kept: list[Ints] = field(default_factory=list)
    tokens_cut: int = 0
    tokens_dropped: int = 0

    def add_items(self, index: Ints, lengths: Ints, trained: Ints) -> None:
        self.index.append(index)
        self.lengths.append(lengths.astype(np.int32))
        self.trained.append(trained.astype(np.int32))

    def add_cut(self, reason: str, examples: Ints) -> None:
        if len(examples):
            self.cut[reason].append(examples)


def _fit_block(
    store: Store, fitting: Fitting, edges: CharacterEdges | None, examples: Ints, parts: _FitParts
) -> None:
    """Drop, chunk or cut some examples, and add what comes of them to `parts`."""
    layout, views, limit = store.layout, len(store.layout.views), fitting.max_length
    batch = store.take(examples, ids=False)
    whole = np.diff(batch.token_offsets).reshape(-1, views)
    trained = trained_per_sequence(batch, layout.roles, fitting.train_on).reshape(-1, views)
    lengths, stays = whole.copy(), np.ones(len(examples), bool)

    def drop(reason: str, which: Bools) -> None:
        which = which & stays
        if which.any():
            stays[which] = False
            parts.dropped[reason].append(examples[which])
            parts.tokens_dropped += int(whole[which].sum())

    def untrained() -> Bools:
        return np.asarray((trained == 0).any(axis=1) & (layout.task not in ("classify", "prompt")))

    if layout.label == "boolean" and batch.label is not None and not fitting.keep_false:
        drop(LABELLED_FALSE, batch.label == 0)
    drop(NOTHING_TRAINED, untrained())
    long = stays & (whole.max(axis=1) > (limit or np.inf))
    over = np.flatnonzero(long)
    if fitting.overflow == "error" and len(over):
        raise DataError(
            f"Record {batch.record[over[0]]} (example {examples[over[0]]} of {store.path}) has "
            f"{whole[over[0]].max():,} tokens, and the maximum length is {limit:,}.\n"
            f"Raise {option('max_length')}, "
            f"or pass {option('overflow', 'cut')} or {option('overflow', 'drop')}.",
            code="example_too_long",
            example=int(examples[over[0]]),
        )
    if fitting.overflow == "drop":
        drop(TOO_LONG, long)
    elif limit and layout.task == "text" and views == 1:
        parts.add_cut(CHUNKED, examples[over])
        texts = select(batch, np.flatnonzero(stays), 1)
        bounds, ids = texts.token_offsets, unread_ids(store, examples[stays], texts.token_offsets)
        starts = plan_chunks(bounds[:-1], bounds[1:], limit, edges, ids)
        _add_chunks(texts, starts, examples[stays], layout, fitting, parts)
        return
    elif limit and len(over):
        before = select(batch, over, views)
        cuts = _plan(store, examples[over], before, fitting, edges)
        after = shorten(before, cuts.heads, cuts.tails)
        lengths[over] = np.diff(after.token_offsets).reshape(-1, views)
        trained[over] = trained_per_sequence(after, layout.roles, fitting.train_on).reshape(-1, views)
        drop(TOO_LONG, (lengths.max(axis=1) > limit) | untrained())
        least_kept = np.ones(len(examples))
        least_kept[over] = cuts.least_kept
        drop(TOO_LITTLE_KEPT, least_kept < (fitting.min_kept or 0))
        if layout.task == "preference":
            alike = long & stays & (lengths[:, 0] == lengths[:, 1])
            alike[alike] = _same_ids(store, fitting, edges, examples[alike])
            drop(IDENTICAL, alike)
        for reason, had in cuts.reasons.items():
            parts.add_cut(reason, examples[over[had & stays[over]]])
        parts.little_kept.append(examples[stays & (least_kept < _LITTLE)])
        parts.tokens_cut += int((whole[over] - lengths[over])[stays[over]].sum())
    parts.add_items(examples[stays], lengths.compress(stays, axis=0), trained.sum(axis=1)[stays])


def _add_chunks(
    batch: Sequences, starts: Ints, examples: Ints, layout: Layout, fitting: Fitting, parts: _FitParts
) -> None:
    """`starts` are the chunks' places among all the tokens of `batch`."""
    text = np.searchsorted(batch.token_offsets, starts, "right") - 1
    lengths = np.diff(starts, append=batch.token_offsets[-1])
    starts = starts - batch.token_offsets[text]
    trained = trained_per_sequence(windows(batch, text, starts, lengths), layout.roles, fitting.train_on)
    useful = trained > 0
    parts.add_cut(UNTRAINED_CHUNKS, examples[np.unique(text[~useful])])
    parts.tokens_cut += int(lengths[~useful].sum())
    parts.add_items(examples[text[useful]], lengths[useful, None], trained[useful])
    parts.starts.append(starts[useful].astype(np.int32))


def _same_ids(store: Store, fitting: Fitting, edges: CharacterEdges | None, pairs: Ints) -> list[bool]:
    same: list[bool] = []
    for first in range(0, len(pairs), 256):
        batch = _cut_to_fit(store, pairs[first : first + 256], fitting, edges, ids=True)
        views = np.split(batch.ids, batch.token_offsets[1:-1])
        same += map(np.array_equal, views[::2], views[1::2])
    return same


def _cut_to_fit(
    store: Store, examples: Ints, fitting: Fitting, edges: CharacterEdges | None, *, ids: bool
) -> Sequences:
    batch = store.take(examples, ids=ids)
    if fitting.max_length is None or np.diff(batch.token_offsets).max(initial=0) <= fitting.max_length:
        return batch
    cuts = _plan(store, examples, batch, fitting, edges)
    return shorten(batch, cuts.heads, cuts.tails)


def _plan(
    store: Store, examples: Ints, batch: Sequences, fitting: Fitting, edges: CharacterEdges | None
) -> Cuts:
    """The cuts for `batch`, which holds these examples of the store, with or without their ids."""
    assert fitting.max_length is not None
    ids = batch.ids if len(batch.ids) else unread_ids(store, examples, batch.token_offsets)
    return plan_cuts(batch, store.layout, fitting.train_on, fitting.max_length, edges, ids)
