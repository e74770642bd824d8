"""Attention for packed rows that costs only what each example needs, and the check that a model can use it.

branches       which keys each token of a packed batch attends to
by_branch      attention with one call for each branch, on any device
two_parts      the same for one branch on a CPU, with no mask
varlen         attention with one call for all branches, on a GPU, once it has checked itself
registered     the attention and mask functions that transformers calls
adapting       hooks that hand a model's packed batches to those, and can be removed again
probing        runs a model on made-up rows, to see whether it keeps examples apart
trials         finds by probing what a model needs, and what it can do
for_trainers   what makes a trainer do all this
"""
