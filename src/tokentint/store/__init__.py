"""Prepared examples on disk. docs/store.md describes the format."""

from tokentint.store.example import Example
from tokentint.store.opening import open_store
from tokentint.store.store import Store

__all__ = ["Example", "Store", "open_store"]
