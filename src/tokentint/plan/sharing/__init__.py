"""Plans for packed rows that hold common context only once.

A sequence's *context* is what it may share: its tokens up to, but without, the one before its first target.
`contexts` compares those. `pairs` fits both sides of a pair into one row. `prefix_order` sorts items so that
those with a common prefix are neighbours, `bundling` packs them in that order, and `swapping` makes each
epoch's rows from that one packing.
"""
