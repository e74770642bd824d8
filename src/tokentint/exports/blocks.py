"""Going through many examples in little memory."""

import numpy as np

from tokentint.core.arrays import Ints
from tokentint.plan import Pool


def runs(pool: Pool, items: Ints, tokens: int = 1 << 20) -> list[Ints]:
    """`items` in order, in runs of about so many tokens."""
    running = np.cumsum(pool.lengths.sum(axis=1)[items])
    return list(np.split(items, np.flatnonzero(np.diff(running // tokens)) + 1))
