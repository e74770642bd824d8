"""From examples to the files and lines that they came from."""

import numpy as np

from tokentint.core.arrays import Ints
from tokentint.core.positions import position_of
from tokentint.store.table import Shards


def places_at(shards: Shards, sources: list[str], rows: Ints) -> list[str]:
    """The place of each of these rows of the table. `sources` are the manifest's."""
    numbers = np.searchsorted(shards.first_example, rows, "right") - 1
    within = rows - shards.first_example[numbers]
    positions = {number: shards.shard(number).positions for number in np.unique(numbers).tolist()}
    places = []
    for number, example in zip(numbers.tolist(), within.tolist(), strict=True):
        source = sources[shards.entries[number].source]
        if positions[number]:
            places.append(f"{source}, {position_of(positions[number], example)}")
        else:
            record = shards.first_record[number] + shards.shard(number).sections["record"].cast("I")[example]
            places.append(f"{source}, record {record} (a store of format 1 has no lines)")
    return places
