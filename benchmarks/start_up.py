"""Time `tokentint prepare` on a small file, beside a Python process that only loads the tokenizer.

python benchmarks/start_up.py examples/data/alpaca.jsonl FOLDER_WITH_TOKENIZER_JSON
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from measure import run, tokentint

ONLY_LOAD = "import sys, tokenizers; tokenizers.Tokenizer.from_file(sys.argv[1])"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--repeat", type=int, default=9, help="timed runs of each; the medians count")
    args = parser.parse_args()

    ours, loading = [], []
    for _ in range(args.repeat + 1):  # The first run only fills the page cache.
        loading.append(run([sys.executable, "-c", ONLY_LOAD, str(args.tokenizer / "tokenizer.json")]).seconds)
        with tempfile.TemporaryDirectory() as store:
            ours.append(
                run(tokentint("prepare", args.file, "--tokenizer", args.tokenizer, "--out", store)).seconds
            )
    prepare, load = statistics.median(ours[1:]), statistics.median(loading[1:])
    print(f"prepare {prepare:.2f} s, loading alone {load:.2f} s: {prepare / load:.2f} times")


if __name__ == "__main__":
    main()
