"""Write chats of real text that does not repeat: the Python files of the installed packages.

    python benchmarks/source_chats.py source.jsonl

Each chat holds a stretch of one file, and no stretch is written twice.
"""

import argparse
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def stretches(folder: Path, chance: random.Random) -> Iterator[str]:
    """Runs of 5 to 40 lines, each once."""
    seen = set()
    for path in sorted(folder.rglob("*.py")):
        lines, start = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True), 0
        while start < len(lines):
            end = start + chance.randint(5, 40)
            text, start = "".join(lines[start:end]).strip(), end
            if text and hash(text) not in seen:
                seen.add(hash(text))
                yield text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--megabytes", type=float, default=300, help="at most")
    args = parser.parse_args()

    texts, room = stretches(Path(sysconfig.get_path("purelib")), random.Random(0)), args.megabytes * 1e6
    with args.out.open("wb") as out:
        for exchanges in zip(texts, texts, texts, texts, strict=False):
            roles = ["user", "assistant"] * 2
            messages = [{"role": role, "content": text} for role, text in zip(roles, exchanges, strict=True)]
            room -= out.write(json.dumps({"messages": messages}, ensure_ascii=False).encode() + b"\n")
            if room <= 0:
                break
    print(f"{args.out}: {args.out.stat().st_size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
