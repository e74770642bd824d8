"""What fitting cost, in sentences for a warning."""

from collections.abc import Sequence

import numpy as np

from tokentint.plan.fitted import LITTLE, Fit
from tokentint.wording import option


def describe(fits: Sequence[Fit]) -> str:
    """The counts of what was cut, dropped and so left untrained, or "" if nothing was."""
    clauses = []
    for verb, total, tables in (
        ("cut", sum(fit.examples_cut for fit in fits), [fit.cut for fit in fits]),
        ("dropped", sum(fit.examples_dropped for fit in fits), [fit.dropped for fit in fits]),
    ):
        reasons = dict.fromkeys(reason for table in tables for reason in table)
        counts = [f"{reason}: {sum(len(table.get(reason, ())) for table in tables):,}" for reason in reasons]
        if total:
            clauses.append(f"{verb} {total:,} ({'; '.join(counts)})")
    if not clauses:
        return ""
    sentences = [f"Of {sum(len(fit.store) for fit in fits):,} examples, fitting {' and '.join(clauses)}."]
    if little := sum(len(fit.little_kept) for fit in fits):
        sentences.append(
            f"{little:,} kept under a tenth of a field: {option('min_kept', LITTLE)} drops those."
        )
    if lost := sum(fit.trained_lost for fit in fits):
        before = sum(fit.trained_before for fit in fits)
        sentences.append(f"Fitting loses {lost:,} of {before:,} trained tokens ({percent(lost, before)}).")
    if any(fit.windows_would_help for fit in fits):
        sentences.append(f"{option('overflow', 'window')} splits long chats, and keeps their later answers.")
    if preambles := describe_preambles(fits):
        sentences.append(f"{preambles} Shorten those, or raise {option('max_length')}.")
    return " ".join(sentences)


def describe_preambles(fits: Sequence[Fit]) -> str:
    """A sentence on the chats that no cut and no window can fit, or "" if there are none."""
    lengths = np.concatenate([fit.long_preambles for fit in fits])
    if not len(lengths):
        return ""
    chats = "1 chat" if len(lengths) == 1 else f"{len(lengths):,} chats"
    most = f"{lengths.max():,}" if lengths.min() == lengths.max() else f"up to {lengths.max():,}"
    return f"In {chats}, the system message and tools alone take {most} tokens, which leaves no room."


def percent(part: float, whole: float = 1) -> str:
    """Never rounds some to none, or most to all.

    >>> percent(1, 3), percent(1, 50), percent(1, 10**6), percent(9999, 10**4), percent(0, 0)
    ('33%', '2.0%', '<0.1%', '>99.9%', '0%')
    """
    share = part / whole if whole else 0
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"
