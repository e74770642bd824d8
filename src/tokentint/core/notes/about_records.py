"""Notes about what a record of a conversation holds."""

SENTENCES = {
    "labelled_false": "labelled false, and so left out of batches and exports unless you pass {keep_false}",
    "odd_label": "the label is neither true nor false, and is ignored",
    "identical_pair": "the chosen and rejected answers are the same",
}
