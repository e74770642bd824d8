"""Overlap with test sets: prompts.py reads their items, and coverage.py finds the records that hold one."""
