"""The records behind the counts: each one that was skipped, warned of, cut or dropped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tokentint.paint.phrases import one_line
from tokentint.plan import Fit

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

    def __str__(self) -> str:
        last = self.message if self.example is None else f"example {self.example}"
        return "\t".join(map(one_line, filter(None, (self.kind, self.reason, f"record {self.record}", last))))


def entries(fitted: Fit) -> Iterator[Entry]:
    store = fitted.store
    for skip in store.skipped():
        yield Entry("skipped", skip.reason, skip.record, message=f"{skip.place}: {skip.message}")
    for note, records in store.notes().items():
        yield from (Entry("warning", note, record) for record in records)
    cut = fitted.cut | {"under a tenth of a field kept": fitted.little_kept}
    for table in (cut, fitted.dropped):
        for reason, examples in table.items():
            for first in range(0, len(examples), _BLOCK):
                block = examples[first : first + _BLOCK]
                records = store.take(block, ids=False).record.tolist()
                for record, example in zip(records, block.tolist(), strict=True):
                    yield Entry("cut" if table is cut else "dropped", reason, record, example)
