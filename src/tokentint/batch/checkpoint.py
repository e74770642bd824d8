"""A loader's place as a small JSON object. docs/loader.md describes the format."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from tokentint.config.batching import LoaderSettings
from tokentint.errors import SettingError
from tokentint.plan import Mix
from tokentint.store import Store
from tokentint.store.internals import examples_digest, first_key
from tokentint.wording import warn

FORMAT = 2
"""Also names the algorithms that fit, draw, shuffle and pack: changing any order needs a new number.

Format 1 knows its data by the stores' keys, and its cuts may split characters.
"""


class SavedPlace(NamedTuple):
    epoch: int
    rows: int
    """The rows of that epoch that all ranks have consumed."""
    whole_characters: bool
    """False for a run that began under format 1. It keeps its own cuts, on which its order depends."""


def _identify(mix: Mix, identity_of: Callable[[Store], str]) -> str:
    parts = [*map(identity_of, mix.stores.values())], mix.weights, mix.by, mix.size, mix.cap, mix.temperature
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def write_state(mix: Mix, order: dict[str, Any], place: SavedPlace) -> dict[str, Any]:
    data = _identify(mix, examples_digest)
    return {"format": FORMAT, "data": data, "order": dict(order), **place._asdict()}


def _is_for(state: Mapping[str, Any], mix: Mix) -> bool:
    if state["format"] > 1:
        return state.get("data") == _identify(mix, examples_digest)
    if state.get("data") != _identify(mix, first_key):
        return False
    if any(first_key(store) != store.key for store in mix.stores.values()):
        warn(
            "The checkpoint is of format 1, which knows data by its inputs. Those are the same, but a later "
            "release prepared them. If that corrected any example, the rest of this epoch has another order.",
            stacklevel=4,
        )
    return True


def read_state(state: Mapping[str, Any], mix: Mix, order: dict[str, Any]) -> SavedPlace:
    """Where to go on, if the state is for this data in this order."""
    damaged = SettingError(
        "This is not a loader's checkpoint. Pass what Loader.state_dict() gave.", code="checkpoint_damaged"
    )
    if not isinstance(state, Mapping) or not _is_count(state.get("format")):
        raise damaged
    if state["format"] > FORMAT:
        raise SettingError(
            f"The checkpoint has format {state['format']}, and this release reads up to {FORMAT}.\n"
            "Upgrade tokentint.",
            code="checkpoint_too_new",
        )
    saved = state.get("order")
    if not (_is_count(state.get("epoch")) and _is_count(state.get("rows")) and isinstance(saved, Mapping)):
        raise damaged
    if not _is_for(state, mix):
        raise SettingError(
            "The checkpoint is for other data: another store, selection or mix.\n"
            "Use the data that it was saved with, or start without the checkpoint.",
            code="checkpoint_for_other_data",
        )
    # A setting that a checkpoint does not hold had its default then.
    defaults = {name: declared.default for name, declared in LoaderSettings.declared().items()}
    then, now = defaults | dict(saved), defaults | json.loads(json.dumps(order))
    changes = [
        f"{name} was {then.get(name)!r} and is {now.get(name)!r}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]
    if changes:
        raise SettingError(
            f"The checkpoint is for another order of rows: {'; '.join(changes)}.\n"
            "Resuming would skip some examples and repeat others. Use the saved settings.",
            code="checkpoint_for_other_order",
        )
    return SavedPlace(state["epoch"], state["rows"], bool(state.get("whole_characters")))


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
