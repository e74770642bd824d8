"""Encode extreme texts with each tokenizer given, and check that nothing is lost and memory stays low.

    python benchmarks/long_text.py openai-community/gpt2 path/to/qwen.tiktoken=qwen

Each case runs in a process of its own, whose peak resident memory is reported. The exit status is 1 if a
case loses text or passes the limit. Give byte-level tokenizers: others change white space by design.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np

from tokentint.core.pieces import Pieces
from tokentint.core.spans import DATA
from tokentint.tokenize import Encoder, load_tokenizer

TEXTS = ("spaces", "no-spaces", "prose")
ROUTES = ("encode", "Encoder", "reference")
LIMIT_MB = 2000


def make_text(kind: str, megabytes: float) -> str:
    random = np.random.default_rng(0)
    if kind == "spaces":
        return " " * 1_200_000
    if kind == "no-spaces":
        return random.integers(97, 123, 1_200_000, np.uint8).tobytes().decode()
    words = ["the", "a", "river", "quietly", "1987", "naïve", "数据", "😀", "it's", "end.\n\n", "so,", "(a)"]
    lines = [" ".join(random.choice(words, 40)) + ".\n" for _ in range(2000)]
    count = int(megabytes * 1e6 / np.mean([len(line.encode()) for line in lines])) + 1
    return "".join(lines[n] for n in random.integers(len(lines), size=count))


def run_case(source: str, kind: str, route: str, megabytes: float) -> dict[str, float]:
    name, _, preset = source.partition("=")
    tokenizer, text = load_tokenizer(name, preset or None), make_text(kind, megabytes)
    start = time.process_time()
    if route == "encode":
        ids = tokenizer.encode(text)
    else:
        one = np.ones(1, np.uint8)
        pieces = Pieces(
            [text], np.array([-1], np.int32), one, one.astype(np.uint32), one * DATA, np.arange(2)
        )
        ids = Encoder(tokenizer, fast=route == "Encoder").encode(pieces).ids
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    table = np.array([tokenizer.token_bytes(id) for id in range(tokenizer.vocab_size)], object)
    back = b"".join(b"".join(table[ids[at : at + 10**6]]) for at in range(0, len(ids), 10**6))
    return {"tokens": len(ids), "seconds": seconds, "peak": peak, "whole": back == text.encode()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizers", nargs="*", default=["openai-community/gpt2"], metavar="SOURCE[=PRESET]")
    parser.add_argument("--megabytes", type=float, default=50, help="the size of the prose")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES[:2])
    parser.add_argument("--case", choices=TEXTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(run_case(args.tokenizers[0], args.case, args.routes[0], args.megabytes)))
        return 0
    passed = True
    print("| tokenizer | text | through | tokens | CPU s | peak MB | whole |\n" + "|---" * 7 + "|")
    for source in args.tokenizers:
        for kind in TEXTS:
            for route in args.routes:
                options = ["--case", kind, "--megabytes", str(args.megabytes), "--routes", route]
                case = json.loads(subprocess.check_output([sys.executable, __file__, source, *options]))
                passed &= case["whole"] and case["peak"] < LIMIT_MB
                print(
                    f"| {source} | {kind} | {route} | {case['tokens']:,} | {case['seconds']:.1f} "
                    f"| {case['peak']:.0f} | {'yes' if case['whole'] else 'NO'} |",
                    flush=True,
                )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
