"""The parts of a trainer's loss.

`per_token` finds each token's loss in what a model gave, `evaluation` adds those up by role, and
`unweighted` refuses weights where a trainer's loss has no place for them.
"""
