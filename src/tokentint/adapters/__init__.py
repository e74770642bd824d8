"""Prepared data in the form that a trainer or a file format wants.

Each trainer has a module of its own, which alone imports its library: `torch`, `transformers`, `trl`,
`lightning` and `litgpt`. docs/training.md shows them all.
"""

from tokentint.exports.exporting import Export, export

__all__ = ["Export", "export"]
