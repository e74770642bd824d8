"""The printable characters with which byte-level vocabularies spell bytes."""

_AS_IS = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = sorted(set(range(256)) - set(_AS_IS))
_CHAR_OF = {byte: byte for byte in _AS_IS} | {byte: 256 + n for n, byte in enumerate(_MOVED)}
_BYTE_OF = {char: byte for byte, char in _CHAR_OF.items()}


def spell(data: bytes) -> str:
    """One character for each byte.

    >>> spell(b" a\\n")
    'ĠaĊ'
    """
    return data.decode("latin-1").translate(_CHAR_OF)


def unspell(piece: str) -> bytes:
    """The bytes of a vocabulary entry. One with other characters stands for its own text.

    >>> unspell("ĠaĊ"), unspell("<｜>")
    (b' a\\n', b'<\\xef\\xbd\\x9c>')
    """
    try:
        return bytes(_BYTE_OF[ord(char)] for char in piece)
    except KeyError:
        return piece.encode()
