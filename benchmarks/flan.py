"""Download and prepare 66 made-up FLAN subsets from a server on loopback, and report the peak memory."""

import argparse
import functools
import http.server
import json
import random
import string
import tempfile
import threading
from pathlib import Path

from measure import run, tokentint

from tokentint.sources import flan_subsets


def write_subsets(folder: Path, megabytes: float) -> None:
    """Subsets as uneven as FLAN's: the largest is about a hundred times the smallest."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(20_000)]
    often = [1 / rank for rank in range(1, len(words) + 1)]
    stream = " ".join(draw.choices(words, often, k=2_000_000))
    weights = {name: 100 ** draw.random() for name in flan_subsets()}
    folder.mkdir()
    for name, weight in weights.items():
        room = megabytes * 1e6 * weight / sum(weights.values())
        with (folder / f"{name.removesuffix('_10templates')}_10templates_train.jsonl").open("w") as file:
            while room > 0:
                at, size = draw.randrange(len(stream) - 3000), draw.randint(40, 1600)
                inputs, targets = stream[at : at + size].strip(), stream[at + size : at + size + 60].strip()
                room -= file.write(f'{{"inputs": "{inputs}", "targets": "{targets}", "task": "{name}"}}\n')


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2000)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_subsets(folder / "train", args.megabytes)
        with http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Files, directory=folder)
        ) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            where = [
                "--url",
                f"http://127.0.0.1:{server.server_port}",
                "--download-dir",
                folder / "downloads",
            ]
            command = tokentint("prepare", "flan:", *where, "--tokenizer", args.tokenizer, "--json")
            done = run([*command, "--out", str(folder / "store")], watch_every=0.05)
            server.shutdown()
    summary = json.loads(done.output)
    print(
        f"{len(summary['sources'])} subsets, {args.megabytes:,.0f} MB, {summary['examples']:,} examples: "
        f"{done.seconds:.1f} s, peak memory {done.peak_mb:,.0f} MB"
    )


if __name__ == "__main__":
    main()
