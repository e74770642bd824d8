"""Steps that make other records of a source's own, before any recipe sees them.

`transform` runs the user's function, and `linked_rows` joins rows that reply to each other, using `forest`
and `turn_columns`. Both run in the calling process, and `remade` keeps what they make in a temporary file.
"""
