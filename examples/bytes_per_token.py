"""Measure a corpus's bytes per token with a tiktoken rank file.

python examples/bytes_per_token.py                  # the sample, with a rank file made from GPT-2
python examples/bytes_per_token.py corpus.txt --ranks qwen.tiktoken --preset kimi-audio
"""

import argparse
import base64
import math
import tempfile
from pathlib import Path

import tokentint as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("texts", nargs="*", type=Path, default=[Path(__file__).parent / "data" / "corpus.txt"])
parser.add_argument("--ranks", type=Path, help="a rank file")
parser.add_argument("--preset", help="its split pattern and special tokens")
args = parser.parse_args()


def write_gpt2_ranks(path):
    """A rank file has a line for each ordinary token: its bytes in base64, and its id."""
    gpt2 = tt.load_tokenizer("openai-community/gpt2")
    lines = (b"%s %d\n" % (base64.b64encode(gpt2.token_bytes(id_)), id_) for id_ in range(gpt2.eos_id))
    path.write_bytes(b"".join(lines))
    return path


with tempfile.TemporaryDirectory() as folder:
    if args.ranks:
        tokenizer = tt.load_tokenizer(args.ranks, preset=args.preset)
    else:
        tokenizer = tt.load_tokenizer(write_gpt2_ranks(Path(folder, "gpt2.tiktoken")), preset="r50k_base")
    tokens = size = 0
    for path in args.texts:
        ids = tokenizer.encode(path.read_bytes().decode("utf-8"))
        tokens += len(ids)
        size += tokenizer.count_bytes(ids)

if not tokens:
    raise SystemExit("The corpus is empty.")
print(f"{size:,} bytes in {tokens:,} tokens: {size / tokens:.3f} bytes per token")
print(f"bits per byte = loss in nats per token x {tokens / size / math.log(2):.4f}")
