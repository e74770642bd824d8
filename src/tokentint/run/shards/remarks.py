"""From what a recipe says of rows to what a shard says of records.

A row is a record, unless a transform or a tree of replies made several rows of one. Such a record is kept
whole or skipped whole, so that records read still equal records kept plus records skipped.
"""

from tokentint.core.records import Problem, Records
from tokentint.store.format.shard import Remarks, Skip

RecordProblems = dict[int, tuple[int, Problem]]
"""For each record that gives no example, the first of its rows that has a problem, and that problem."""


def problems_by_record(records: Records, problems: dict[int, Problem]) -> RecordProblems:
    firsts: RecordProblems = {}
    for row in sorted(problems):
        firsts.setdefault(records.record_of(row), (row, problems[row]))
    return firsts


def with_siblings(records: Records, problems: RecordProblems) -> dict[int, Problem]:
    """Every row of those records, each with its record's problem."""
    if records.origins is None:
        return dict(problems.values())
    origins = records.origins[: records.count]
    return {row: problems[record][1] for row, record in enumerate(origins) if record in problems}


def remarks_on(records: Records, problems: RecordProblems, notes: dict[str, list[int]]) -> Remarks:
    """`notes` has the rows under each warning. Only records that were kept are listed under one."""
    faults, left_out = list[Skip](), list[Skip]()
    for record, (row, problem) in problems.items():
        skip = Skip(record, records.place(row)[1], problem.reason, problem.message)
        (faults if problem.is_fault else left_out).append(skip)
    kept = {key: sorted(set(map(records.record_of, rows)) - problems.keys()) for key, rows in notes.items()}
    return Remarks(faults, {key: noted for key, noted in kept.items() if noted}, left_out)
