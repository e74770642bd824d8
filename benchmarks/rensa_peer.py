"""Count a file's near-duplicates with rensa, on several cores. clean.py runs it.

    python benchmarks/rensa_peer.py FILE {strings,hashes} WORKERS THRESHOLD

rensa takes n-grams, which Python must make. `strings` finds words with a regular expression and joins them.
`hashes` is the fastest way that we found: it splits ASCII text with a table, and gives rensa the hashes of
tuples in one array. Neither checks a match exactly, or says where it is.
"""

import functools
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

os.environ["RAYON_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each core has a process.

import msgspec
import numpy as np
from rensa import RMinHash, RMinHashLSH

PERMUTATIONS, BANDS, SEED = 128, 16, 0
CHUNK_BYTES = 2**20
WORD = re.compile(r"\w+")
ASCII_WORDS = str.maketrans({chr(point): " " for point in range(128) if not WORD.match(chr(point))})


def texts(path: str, start: int) -> Iterator[str]:
    """Of the lines that start in one chunk, in lower case."""
    with open(path, "rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        while file.tell() < start + CHUNK_BYTES and (line := file.readline()):
            row = msgspec.json.decode(line)
            if "messages" in row:
                messages = [message for message in row["messages"] if message["role"] != "system"]
                fields = [
                    each.get(key) or "" for each in messages for key in ("reasoning_content", "content")
                ]
            else:
                fields = row.values()
            yield " ".join(fields).lower()


def five_grams(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(words, words[1:], words[2:], words[3:], words[4:], strict=False)


def by_strings(path: str, start: int) -> list[RMinHash]:
    ngrams = [[*map(" ".join, five_grams(WORD.findall(text)))] for text in texts(path, start)]
    return RMinHash.from_token_sets([each for each in ngrams if each], PERMUTATIONS, SEED)


def by_hashes(path: str, start: int) -> Any:
    rows = [np.empty(0, np.int64)]
    for text in texts(path, start):
        words = text.translate(ASCII_WORDS).split() if text.isascii() else WORD.findall(text)
        if len(words) >= 5:
            rows.append(np.fromiter(map(hash, five_grams(words)), np.int64, len(words) - 4))
    return np.concatenate(rows).view(np.uint64), np.cumsum([*map(len, rows)], dtype=np.uint64)


def main(path: str, way: str, workers: str, threshold: str) -> None:
    index, found, count = RMinHashLSH(float(threshold), PERMUTATIONS, BANDS), 0, 0
    task = functools.partial(by_strings if way == "strings" else by_hashes, path)
    # Forked workers hash strings alike. rensa's matrices cannot be pickled, so they are made here.
    with multiprocessing.get_context("fork").Pool(int(workers)) as pool:
        for result in pool.imap(task, range(0, os.path.getsize(path), CHUNK_BYTES)):
            if way == "strings":
                for sketch in result:
                    if index.query(sketch):
                        found += 1
                    else:
                        index.insert(count, sketch)
                        count += 1
            else:
                matrix = RMinHash.digest_matrix_from_flat_token_hashes(*result, PERMUTATIONS, SEED)
                found += sum(index.insert_matrix_and_query_duplicate_flags(matrix, count))
                count += matrix.len()
    print(found)


if __name__ == "__main__":
    main(*sys.argv[1:])
