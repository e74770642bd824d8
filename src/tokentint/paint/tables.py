"""Tables as lines of plain text, without the cost of importing rich."""

import unicodedata
from collections.abc import Iterator, Sequence

from tokentint.paint.phrases import one_line


def aligned(table: Sequence[Sequence[str | int]], text_columns: int = 1) -> Iterator[str]:
    """The first columns are set left, and the numbers right.

    >>> list(aligned([["name", "n"], ["新闻", 1200]]))
    ['name      n', '新闻  1,200']
    """
    rows = [[f"{cell:,}" if isinstance(cell, int) else one_line(cell) for cell in row] for row in table]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + pads[at] if at < text_columns else pads[at] + cell for at, cell in enumerate(row)]
        yield "  ".join(cells).rstrip()


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
