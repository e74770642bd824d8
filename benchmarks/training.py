"""Trained tokens a second: packed rows of two lengths, traces with and without shared prefixes, and DPO.

    python benchmarks/training.py --chats chat.jsonl --traces retail.jsonl --pairs pairs.jsonl

On a GPU the model is a random Llama of 1B parameters in bf16, and times are wall time. On a CPU it is a small
one in float32, and times are processor time on one core. A step is forward, backward and AdamW. The ways that
are compared step by step take turns, so that a machine's drift affects them alike.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tokentint as tt
from tokentint.adapters.torch import DataLoader, Dataset
from tokentint.adapters.transformers import use_packed_attention

Batch = dict[str, Any]

SIZE_NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SIZE_NAMES += "num_key_value_heads", "vocab_size"
MODELS = {"small": (128, 512, 2, 2, 1, 2048), "1b": (2048, 8192, 16, 32, 8, 128256)}
SHORT_ROW, LONG_ROW = 2048, 16384


@dataclass(frozen=True)
class Way:
    """One way to train. Each step is a list of batches, whose gradients are accumulated."""

    name: str
    steps: list[list[Batch]]
    packed_attention: bool = True


class Bench:
    def __init__(self, size: str, device: str, checkpointing: bool) -> None:
        self.device = torch.device(device)
        torch.manual_seed(0)
        sizes = dict(zip(SIZE_NAMES, MODELS[size], strict=True))
        config = LlamaConfig(
            **sizes, max_position_embeddings=131072, tie_word_embeddings=True, use_cache=False
        )
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        with self.device:
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        if checkpointing:
            self.model.gradient_checkpointing_enable()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def compare(self, ways: list[Way]) -> None:
        """Prints each way's speed, also as a multiple of the first's."""
        seconds = np.zeros(len(ways))
        if self.device.type != "cpu":
            for way in ways:
                self._time(way, way.steps[0])  # A first step also loads kernels and reserves memory.
        turns = list(zip(*(way.steps for way in ways), strict=False))
        for turn in turns:
            seconds += [self._time(way, step) for way, step in zip(ways, turn, strict=True)]
        batches = [[batch for step in way.steps[: len(turns)] for batch in step] for way in ways]
        trained = np.array([sum(int((batch["labels"] != -100).sum()) for batch in each) for each in batches])
        speeds = trained / seconds
        for way, each, speed in zip(ways, batches, speeds, strict=True):
            positions = sum(batch["input_ids"].numel() for batch in each)
            print(
                f"  {way.name:44}{speed:9,.0f} a second {speed / speeds[0]:6.2f}x {positions:11,} positions"
            )

    def _time(self, way: Way, step: list[Batch]) -> float:
        with use_packed_attention(self.model) if way.packed_attention else nullcontext():
            started = self.now()
            for batch in step:
                self.model(**self._for_model(batch)).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return self.now() - started

    def _for_model(self, batch: Batch) -> Batch:
        """Ids are folded into the model's vocabulary, so that any tokenizer will do."""
        size, labels = self.model.config.vocab_size, batch["labels"]
        folded = {"input_ids": batch["input_ids"] % size, "labels": labels.where(labels < 0, labels % size)}
        inputs = {key: value for key, value in (batch | folded).items() if key != "colors"}
        return {
            key: value.to(self.device) if torch.is_tensor(value) else value for key, value in inputs.items()
        }

    def now(self) -> float:
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()


def row_lengths(store: tt.Store, options: argparse.Namespace) -> Iterator[Way]:
    """Steps of as many positions, drawn from the examples that fit a short row."""
    fitting = store[np.flatnonzero(store.lengths <= SHORT_ROW)]
    for packed_attention in [True, False] if options.default_attention else [True]:
        for width in SHORT_ROW, LONG_ROW:
            loader = DataLoader(fitting, LONG_ROW // width, width, pack=True, beyond_model=True)
            steps = min(options.steps, max(len(loader) - 1, 1))  # An epoch's last step is not full.
            name = f"rows of {width:,}" + ("" if packed_attention else ", transformers' attention")
            yield Way(name, [[batch] for batch in islice(loader, steps)], packed_attention)


def shared_prefixes(store: tt.Store, options: argparse.Namespace) -> Iterator[Way]:
    """The same examples both ways. Alone, each is a batch: it has no padding and needs no mask."""
    rows = Dataset(store, options.shared_row, pack=True, share_prefixes=True, beyond_model=True)
    chosen = [
        rows[int(number)] for number in np.random.default_rng(0).permutation(len(rows))[: options.steps]
    ]
    alone = Dataset(store, options.shared_row, beyond_model=True).collate
    yield Way("each alone", [[alone([example]) for example in row] for row in chosen], packed_attention=False)
    yield Way(f"shared, in rows of {options.shared_row:,}", [[rows.collate([row])] for row in chosen])


CASES: dict[str, tuple[str, Callable[[tt.Store, argparse.Namespace], Iterator[Way]] | None]] = {
    "chats": ("Packed rows (target: long rows within 15% of short ones)", row_lengths),
    "traces": ("Shared prefixes (target: 1.3x on a CPU, 1.7x on a GPU)", shared_prefixes),
    "pairs": ("DPO (target: 2x on a CPU)", None),
}
"""For each flag that names a source: a heading, and the ways to compare. DPO compares whole trainers."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, (heading, _) in CASES.items():
        parser.add_argument(f"--{flag}", type=Path, help=f"A file or store for: {heading.partition(' (')[0]}")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", choices=MODELS, help="Default: small on a CPU, and 1b elsewhere")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--shared-row", type=int, default=32768)
    parser.add_argument("--checkpointing", action="store_true", help="For a GPU with too little memory")
    parser.add_argument("--default-attention", action="store_true", help="Also time packed rows without ours")
    options = parser.parse_args()
    sources = {flag: source for flag in CASES if (source := getattr(options, flag))}
    if not sources:
        parser.error(f"give at least one of --{', --'.join(CASES)}")

    if options.device == "cpu":
        torch.set_num_threads(1)
    size = options.model or ("small" if options.device == "cpu" else "1b")
    bench = Bench(size, options.device, options.checkpointing)
    print(f"{bench.model.num_parameters():,} parameters on {options.device}, PyTorch {torch.__version__}")
    for flag, source in sources.items():
        with tempfile.TemporaryDirectory() as folder:
            if source.is_dir():
                store = tt.open(source)
            else:
                store = tt.prepare(source, options.tokenizer, out=Path(folder, "store"), progress=False)
            heading, ways = CASES[flag]
            print(f"{heading}, in trained tokens:")
            if ways is not None:
                bench.compare(list(ways(store, options)))
            else:
                from training_pairs import compare_on_pairs  # Only this case needs TRL.

                compare_on_pairs(store, bench.model, bench.now, options.steps, options.checkpointing)


if __name__ == "__main__":
    main()
