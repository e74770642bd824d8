"""Records become pieces of text, each with a role: by a recipe's template, or by a chat template.

`base` says what a renderer takes and gives, `recipes/` and `chat/` hold the two kinds, and `choose` picks a
recipe where the user has named none. `tokenized` passes on rows that hold ids already, and `kept_columns`
carries columns beside the tokens.
"""
