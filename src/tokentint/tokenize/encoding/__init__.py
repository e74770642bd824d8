"""Pieces to ids, with the number of tokens that each piece gets.

`encoder` leads. `segments` joins the pieces that are encoded together, and cuts them where `added_tokens` and
`long_text` say. One of the two `engines` encodes the segments, and `segments` gives each token back to a
piece. `probes` chooses the texts on which the fast engine is compared with the reference.
"""
