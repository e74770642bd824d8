"""Tokens drawn in the colours of their roles.

runs       a sequence becomes runs of readable text, with long stretches folded
palette    a colour for each role
terminal   runs as lines of text, in colour or without
web        runs as HTML
notebook   an example for a notebook's cell
"""
