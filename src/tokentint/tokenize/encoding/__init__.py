"""Pieces to ids, with the number of tokens that each piece gets.

`encoder` leads. `segments` joins the pieces that are encoded together, and cuts them where `added_tokens` and
`long_text` say. One of the two `engines` encodes the segments, and `segments` gives each token back to a
piece. `repeats` spares the fast engine a chat template's own text, and `probes` chooses the texts on which
that engine is compared with the reference.
"""
