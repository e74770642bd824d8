"""Prepared examples on disk. docs/store.md describes the format.

`format` has the files: the manifest and the shards. `writing` makes and publishes a build, `checking` finds
damage in one, and `opening` opens one, through `remote` if it is at a URL. `table` reads all shards as one
table, and `places` says where its rows came from.
`store` is the public face of that table, and gives an `example`; `internals` is its face towards plan/
and batch/. `passes` go over the examples to choose some of them.
"""

from tokentint.store.example import Example
from tokentint.store.opening import open_store
from tokentint.store.store import Store

__all__ = ["Example", "Store", "open_store"]
