"""Labels, colours and batches, derived from spans when they are read.

The `loader` asks plan/ for a step's examples. `unpadded` gives their columns, and `collating` lays those out
as a batch, with `forests` for rows that share context. `refusals` checks the loader's settings against the
data, and `checkpoint` saves its place. `cloze` helps with slots, and `filler_labels` with
one kind of empty batch. `ignored_keys` warns a loop whose model would ignore part of a batch.
"""

from tokentint.batch.cloze import Accuracy, fill_slots
from tokentint.batch.collating import Collator
from tokentint.batch.loader import Loader
from tokentint.batch.unpadded import examples, read_columns

__all__ = ["Accuracy", "Collator", "Loader", "examples", "fill_slots", "read_columns"]
