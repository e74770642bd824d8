"""Files, folders, URLs and Python objects, as chunks of records that workers read in parallel."""

from tokentint.sources.chunks.chunk import Chunk
from tokentint.sources.chunks.column_names import column_key
from tokentint.sources.find.flan import FLAN_URL, flan_subsets
from tokentint.sources.source import Source, open_source

__all__ = ["FLAN_URL", "Chunk", "Source", "column_key", "flan_subsets", "open_source"]
