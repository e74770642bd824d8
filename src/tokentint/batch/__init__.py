"""Labels, colours and batches, derived from spans when they are read."""

from tokentint.batch.cloze import Accuracy, fill_slots
from tokentint.batch.collating import Collator
from tokentint.batch.loader import Loader
from tokentint.batch.unpadded import examples, read_columns

__all__ = ["Accuracy", "Collator", "Loader", "examples", "fill_slots", "read_columns"]
