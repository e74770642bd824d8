"""Reading a source as the product does, into plain lists that a test can compare."""

import pickle
from dataclasses import dataclass

from tokentint.config.preparing import ReadSettings
from tokentint.core.records import MISSING
from tokentint.sources import open_source
from tokentint.wording import spell

ROWS = [
    {"instruction": "Name a fruit, please.", "input": "", "output": "Plum – très bon"},
    {"instruction": 'Say "hi"; twice', "input": "007", "output": "hi\nhi"},
    {"instruction": "Add 1.50 and 2", "input": "1.50", "output": " 3.50 "},
    {"instruction": "What is NA?", "input": "NA", "output": "It’s a café\twith a \\"},
    {"instruction": "When?", "input": "2024-01-02", "output": "null"},
]
FIELDS = list(ROWS[0])


@dataclass
class Read:
    rows: list
    """A dict of the asked columns that the record has, or the `Problem` with it."""
    places: list
    warnings: str

    @property
    def reasons(self):
        return [getattr(row, "reason", None) for row in self.rows]


def read(sources, columns=FIELDS, first=None, progress=None, **options):
    rows, places = [], []
    with open_source(sources, ReadSettings(**options), progress) as source:
        source.samples()
        chunks = [pickle.loads(pickle.dumps(chunk)) for chunk in source.chunks(first)]
        for chunk in chunks:
            records = chunk.read(columns)
            assert all(len(values) == records.count for values in records.columns.values())
            for row in range(records.count):
                cells = {name: values[row] for name, values in records.columns.items()}
                cells = {name: value for name, value in cells.items() if value is not MISSING}
                assert not (cells and row in records.problems)
                rows.append(records.problems.get(row, cells))
                places.append(records.place(row)[1])
        if first is None:
            assert source.count() == len(rows)
            assert source.size == sum(chunk.size for chunk in chunks)
        source.check_unchanged()
        return Read(rows, places, spell("\n".join(source.warnings)))


def texts(sources, **options):
    return [row["text"] for row in read(sources, ["text"], **options).rows]
