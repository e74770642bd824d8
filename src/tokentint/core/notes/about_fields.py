"""Notes about a recipe's fields, and their encoding."""

SENTENCES = {
    "capped_characters": '"{column}" was cut to its cap of {cap:,} characters',
    "capped_tokens": "the {role} was cut to its cap of {cap:,} tokens",
    "empty_field": '"{column}" is empty',
    "blank_answer": '"{column}" is only white space',
    "number_as_text": '"{column}" is a number, which was written as text',
    "kept_column_missing": '"{column}" is missing, and was kept as null',
    "prompt_ends_in_space": "the prompt ends in a space, so the answer starts with unusual tokens",
    "no_class": '"{column}" gives no class, so the label is -1',
    "class_by_number": "the source's class {stored!r} was taken for {name!r}, by its number alone",
    "padding_removed": "the tokens that the attention mask hides were removed as padding",
    "trained_whole": "there are no labels or masks, so every token is trained",
    "stop_token_in_answer": "an answer ends in the stop token that the template adds, which is written once",
    "special_token_as_text": "a special token's spelling in the data was kept as text ({allow_special} makes "
    "it the token)",
    "token_straddles": "a token straddles prompt and answer, and counts as part of the answer",
    "characters_lost": "the tokenizer drops some characters, or turns them into its unknown token",
}
