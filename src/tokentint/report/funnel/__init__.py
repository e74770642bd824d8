"""The way from records read to tokens trained, for a store or for a source of a mixture.

funnel_steps   the counts at each step
samples        some of the records that cleaning removed, beside what they matched
marking        the words in those that show why
"""
