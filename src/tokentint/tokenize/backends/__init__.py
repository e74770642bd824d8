"""Each kind of tokenizer as plain data, with its reference library and its form for fastokens.

`spec` says what a tokenizer is: a `Model`, which encodes ordinary text, and the added tokens around it.
There are three models: `pipeline` (a `tokenizer.json`, run by `reference`), `ranks` (a tiktoken rank file)
and `spm` (a SentencePiece model). Each one's reference gives `token_spans`.

`steps` and `alphabet` are the parts from which a `tokenizer.json` is made. `digits` and `words`
each avoid one slow case of fastokens.
"""
