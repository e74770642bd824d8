"""Saving rows by taking the emptiest apart, and putting their items in the gaps of the others.

Whole bundles can pack badly: if each takes 55% of a row, no two go together.
"""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray

from tokentint.core.arrays import Ints, offsets_of
from tokentint.plan.shuffling import sorted_by


def empty_rows(row: NDArray[np.uint32], alone: Ints, shared: Ints, width: int) -> NDArray[np.uint32]:
    """Each item's new row. An item takes `alone` positions, less `shared` if it stays with the one before.

    Three rows hold two items each, in 6 of their 10 positions. Each item would take 4 by itself:

    >>> row = np.array([0, 0, 1, 1, 2, 2], np.uint32)
    >>> empty_rows(row, np.full(6, 4), np.array([0, 2, 0, 2, 0, 2]), width=10).tolist()
    [2, 1, 1, 1, 2, 2]
    """
    by_row, offsets = sorted_by(row), offsets_of(np.bincount(row))
    rooms = width - np.add.reduceat((alone - shared)[by_row], offsets[:-1], dtype=np.int64)
    with_a_gap = np.flatnonzero(rooms >= alone.min())
    gaps, row = _Gaps(), row.copy()
    for number, room in zip(with_a_gap.tolist(), rooms[with_a_gap].tolist(), strict=True):
        gaps.set_room(number, room)

    longest = np.maximum.reduceat(alone[by_row], offsets[:-1])
    candidates = np.flatnonzero((longest <= rooms.max()) & (rooms > 0))
    has_gained: set[int] = set()
    for number in candidates[np.argsort(-rooms[candidates], kind="stable")].tolist():
        if gaps.total < width - rooms[number]:
            break
        if number in has_gained:
            continue
        members = by_row[offsets[number] : offsets[number + 1]]
        if new_rows := gaps.take_in(number, alone[members].tolist(), shared[members].tolist()):
            row[members] = new_rows
            has_gained.update(new_rows)
    return row


class _Gaps:
    """The free room of rows, by size."""

    def __init__(self) -> None:
        self.total = 0
        self._room_of: dict[int, int] = {}
        self._rows_with: dict[int, dict[int, None]] = {}
        self._rooms: list[int] = []

    def set_room(self, row: int, room: int) -> int:
        """Gives the room that the row had."""
        before = self._room_of.pop(row, 0)
        if before:
            del self._rows_with[before][row]
            if not self._rows_with[before]:
                del self._rows_with[before], self._rooms[bisect_left(self._rooms, before)]
        if room:
            if room not in self._rows_with:
                insort(self._rooms, room)
            self._room_of[row] = room
            self._rows_with.setdefault(room, {})[row] = None
        self.total += room - before
        return before

    def take_in(self, row: int, alone: list[int], shared: list[int]) -> list[int]:
        """Other rows for all the items of `row`, which is then gone. If some has none, nothing changes."""
        rooms_before = {row: self.set_room(row, 0)}
        new_rows: list[int] = []
        for size, saved in zip(alone, shared, strict=True):
            if saved and size - saved <= self._room_of.get(new_rows[-1], 0):
                target, needed = new_rows[-1], size - saved
            elif (tightest := bisect_left(self._rooms, size)) < len(self._rooms):
                target, needed = next(reversed(self._rows_with[self._rooms[tightest]])), size
            else:
                for changed, room in rooms_before.items():
                    self.set_room(changed, room)
                return []
            rooms_before.setdefault(target, self.set_room(target, self._room_of[target] - needed))
            new_rows.append(target)
        return new_rows
