"""The files of a store. docs/store.md describes them."""
