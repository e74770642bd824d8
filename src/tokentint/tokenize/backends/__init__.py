"""Each kind of tokenizer as plain data, with its reference library and its form for fastokens."""
