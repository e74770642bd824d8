"""What a store knows of the inputs that it was made from. Like `internals`, it is not for users."""

import weakref
from typing import Any, NamedTuple

from tokentint.core.arrays import Ints
from tokentint.store.format.manifest import Manifest
from tokentint.store.store import Store
from tokentint.store.table import Shards


class LiveInputs(NamedTuple):
    """The inputs that no manifest can hold. The process that prepared the store still has them."""

    source: Any = None
    transform: Any = None


_LIVE: "weakref.WeakKeyDictionary[Shards, LiveInputs]" = weakref.WeakKeyDictionary()


def remember_inputs(store: Store, inputs: LiveInputs) -> None:
    """For as long as the store, or a selection from it, is in use. They are never pickled with it."""
    _LIVE[store._shards] = inputs


def live_inputs(store: Store) -> LiveInputs:
    return _LIVE.get(store._shards, LiveInputs())


def manifest_of(store: Store) -> Manifest:
    return store._manifest


def whole_table(store: Store) -> tuple[Shards, Ints]:
    """Every example that was built, with duplicates and the unselected, and the store's rows among them."""
    return store._shards, store._all_rows()
