"""Merge lists for vocabularies that only rank their tokens: rank files and SentencePiece BPE."""

from collections.abc import Sequence

import msgspec

from tokentint.core.pieces import Json


def merges_json(ranked: Sequence[str]) -> bytes:
    """Every way to join two tokens into a third, in the order of the third.

    Listing them all is exact: the bytes of a token always merge in the same order, so only one of
    its splits is ever met.

    >>> merges_json(["a", "b", "ab", "abb"])
    b'[["a","b"],["ab","b"]]'
    """
    known = set(ranked)
    return msgspec.json.encode(
        [
            (left, right)
            for token in ranked
            for cut in range(1, len(token))
            if (right := token[cut:]) in known and (left := token[:cut]) in known
        ]
    )


def bpe_settings(**changes: object) -> Json:
    """The settings of a BPE model in a `tokenizer.json`."""
    unset = dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    off = dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
    return {"type": "BPE", **unset, **off, **changes}
