"""Files, folders, URLs and Python objects, as chunks of records that workers read in parallel."""

from tokentint.records.chunk import Chunk
from tokentint.records.columns import column_key
from tokentint.records.flan import FLAN_URL, flan_subsets
from tokentint.records.options import ReadOptions
from tokentint.records.source import Source, open_source

__all__ = ["FLAN_URL", "Chunk", "ReadOptions", "Source", "column_key", "flan_subsets", "open_source"]
