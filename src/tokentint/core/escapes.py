"""Keeping users' text from acting on the terminal."""

import re

# Control characters but tab and line feed, and the marks that reorder or break lines.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with each control character written as its escape.

    >>> print(printable("\x1b[2Jhi\r"))
    \x1b[2Jhi\r
    """
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
