"""Notes about what a record of a conversation holds."""

SENTENCES = {
    "labelled_false": "labelled false, and so left out of batches and exports unless you pass {keep_false}",
    "odd_label": "the label is neither true nor false, and is ignored",
    "identical_pair": "the chosen and rejected answers are the same",
    "prompt_flagged_trained": "a message that is not the assistant's is flagged to be trained, and is not",
    "empty_answer_kept": "an empty answer was kept as context, and is not trained",
    "empty_answer_dropped": "an empty answer was left out, with its question",
    "passage_joined": '"{column}" was joined to the question with a blank line',
    "variable_unread": '"{column}" has no effect, since the chat template never reads that variable',
    "column_left_out": '"{column}" is not read, though it may change what the record means. '
    "To read it, use {way}",
    "media_left_out": '"{column}" is not read, since tokentint prepares only text',
}
