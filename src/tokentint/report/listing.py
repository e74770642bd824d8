"""The records behind the counts: each one that was skipped, warned of, cut or dropped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tokentint.paint.phrases import one_line
from tokentint.plan import Fit
from tokentint.store.internals import places_of, places_of_records

_BLOCK = 1 << 14


@dataclass(frozen=True)
class Entry:
    kind: Literal["skipped", "warning", "cut", "dropped"]
    reason: str
    record: int
    example: int | None = None
    """For a cut or a drop, the index that `show` takes."""
    message: str | None = None
    """For a skipped record, its place in its file and what is wrong with it."""
    place: str = ""

    def __str__(self) -> str:
        example = None if self.example is None else f"example {self.example}"
        cells = (self.kind, self.reason, f"record {self.record}", example, self.message or self.place)
        return "\t".join(map(one_line, filter(None, cells)))


def entries(fitted: Fit) -> Iterator[Entry]:
    store = fitted.store
    for skip in store.skipped():
        yield Entry(
            "skipped", skip.reason, skip.record, message=f"{skip.place}: {skip.message}", place=skip.place
        )
    for note, records in store.notes().items():
        for record, place in zip(records, places_of_records(store, records), strict=True):
            yield Entry("warning", note, record, place=place)
    cut = fitted.cut | {"under a tenth of a field kept": fitted.little_kept}
    for table in (cut, fitted.dropped):
        for reason, examples in table.items():
            for first in range(0, len(examples), _BLOCK):
                block = examples[first : first + _BLOCK]
                records = store.take(block, ids=False).record.tolist()
                for record, example, place in zip(
                    records, block.tolist(), places_of(store, block), strict=True
                ):
                    yield Entry("cut" if table is cut else "dropped", reason, record, example, place=place)
