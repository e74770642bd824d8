"""Telling a file's format from its content, and from its name only where that leaves a doubt."""

import contextlib

from tokentint.records.chunk import Part
from tokentint.records.json_array import open_json_items
from tokentint.records.json_lines import open_json_lines
from tokentint.records.options import ReadOptions
from tokentint.records.text import open_text


def open_file(path: str, name: str, options: ReadOptions, size: int, stack: contextlib.ExitStack) -> Part:
    file = open_text(path, name, options.encoding)
    head = file.head()
    if head.lstrip().startswith(b"["):
        return open_json_items(file, size, head.index(b"["))
    return open_json_lines(file, size)
