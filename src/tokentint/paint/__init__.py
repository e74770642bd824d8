"""Tokens drawn in the colours of their roles.

picture    a sequence becomes runs of readable text, with long stretches folded
phrases    counts in words, and users' text on one safe line
tables     rows of text and numbers in aligned columns
palette    a colour for each role
terminal   runs as lines of text, in colour or without
web        runs as HTML
notebook   an example for a notebook's cell
"""
