"""Overlap with test sets.

prompts.py        reading the test sets
prompt_fields.py  which of a record's fields are its prompt
coverage.py       which texts have over half of an item's words in their 8-grams
overlapping.py    that and the rule for short items, on a block of records
"""
