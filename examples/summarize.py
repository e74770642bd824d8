"""Train a summariser, then generate from evaluation prompts and print each beside its reference.

python examples/summarize.py                        # the sample
python examples/summarize.py validation.csv         # your file of article and highlights
"""

import argparse
import itertools
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tokentint as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("source", nargs="?", default=Path(__file__).parent / "data" / "news.csv")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--new-tokens", type=int, default=32)
args = parser.parse_args()

# The first three records are for evaluation. Fitting to 256 tokens cuts articles, and never a summary.
settings = {"tokenizer": args.model, "recipe": "cnn-dailymail"}
train = tt.prepare(args.source, **settings)[3:]
prompts = tt.prepare(args.source, **settings, prompt_only=True, limit=3)
batches = tt.Loader(train, batch_size=2, max_length=256, tensors="pt")
tokenizer = train.tokenizer

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
model.resize_token_embeddings(tokenizer.vocab_size)  # The recipe adds [PAD] and [START].
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
epochs = itertools.chain.from_iterable(itertools.repeat(batches))
for step, batch in enumerate(itertools.islice(epochs, args.steps), 1):
    loss = model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

# Prompts are padded on the left, and each batch carries its own references.
model.eval()
for batch in tt.Loader(prompts, batch_size=3, max_length=256, tensors="pt"):
    generated = model.generate(
        batch["input_ids"],
        attention_mask=batch["attention_mask"],
        max_new_tokens=args.new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.pad_id,
        eos_token_id=tokenizer.eos_id,
    )
    for ids, reference in zip(generated[:, batch["input_ids"].shape[1] :], batch["reference"], strict=True):
        summary = list(itertools.takewhile(lambda id_: id_ != tokenizer.eos_id, ids.tolist()))
        print(f"\ngenerated: {tokenizer.decode(summary)!r}\nreference: {reference!r}")
