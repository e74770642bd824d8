"""Passes over a store's examples that choose some of them."""
