"""A loader's place as a small JSON object. docs/loader.md describes the format."""

from collections.abc import Mapping
from typing import Any

import xxhash

from tokentint.errors import SettingError
from tokentint.plan import Pool

FORMAT = 1
"""Also names the algorithms that fit, draw, shuffle and pack: changing any order needs a new number."""


def identify(pool: Pool) -> str:
    """Covers the content and selection of each store, and how they are mixed, but no name or path."""
    mix = pool.mix
    parts = (
        [store.key for store in mix.stores.values()],
        mix.weights,
        mix.by,
        mix.size,
        mix.cap,
        mix.temperature,
    )
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def write_state(data: str, order: dict[str, Any], epoch: int, rows: int) -> dict[str, Any]:
    return {"format": FORMAT, "data": data, "order": dict(order), "epoch": epoch, "rows": rows}


def read_state(state: Mapping[str, Any], data: str, order: dict[str, Any]) -> tuple[int, int]:
    """The epoch and the rows consumed in it, if the state is for this data in this order."""
    damaged = SettingError("This is not a loader's checkpoint. Pass what Loader.state_dict() gave.")
    if not isinstance(state, Mapping) or not _is_count(state.get("format")):
        raise damaged
    if state["format"] > FORMAT:
        raise SettingError(
            f"The checkpoint has format {state['format']}, and this release reads up to {FORMAT}.\n"
            "Upgrade tokentint."
        )
    saved = state.get("order")
    if not (_is_count(state.get("epoch")) and _is_count(state.get("rows")) and isinstance(saved, Mapping)):
        raise damaged
    if state.get("data") != data:
        raise SettingError(
            "The checkpoint is for other data: another store, selection or mix.\n"
            "Use the data that it was saved with, or start without the checkpoint."
        )
    changes = [
        f"{key} was {saved.get(key)!r} and is {now!r}" for key, now in order.items() if saved.get(key) != now
    ]
    if changes:
        raise SettingError(
            f"The checkpoint is for another order of rows: {'; '.join(changes)}.\n"
            "Resuming would skip some examples and repeat others. Use the saved settings."
        )
    return state["epoch"], state["rows"]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
