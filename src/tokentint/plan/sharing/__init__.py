"""Plans for packed rows that hold common context only once.

A sequence's *context* is what it may share: its tokens up to, but without, the one before its first target.
`contexts` compares those. `pair_fitting` fits both sides of a pair into one row.

Across examples, `prefix_order` sorts items so that those with a common prefix are neighbours, and
`prefix_families` picks the prefixes that are worth it. `bundling` packs the items, with help from `emptying`,
and the `planner` makes each epoch's rows from that. A plan never counts more than is shared, and
batch/forests.py may find a little more.
"""
