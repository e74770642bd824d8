"""Fine-tune a small language model on FLAN rows, in packed batches.

python examples/finetune_flan.py                    # the sample
python examples/finetune_flan.py flan:snli,rte      # FLAN's own subsets, or your file of inputs and targets
"""

import argparse
import itertools
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tokentint as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("source", nargs="?", default=Path(__file__).parent / "data" / "flan.jsonl")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

data = tt.prepare(args.source, tokenizer=args.model, recipe="flan")
train, validation = data.split(min(16, max(len(data) // 6, 1)), seed=0)
batches = tt.Loader(train, batch_size=1, max_length=256, pack=True, tensors="pt")
held_out = tt.Loader(validation, batch_size=4, max_length=256, shuffle=False, tensors="pt")

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


@torch.no_grad()
def validation_loss():
    """Each batch counts by its trained tokens, so the result does not depend on the batch size."""
    model.eval()
    total = tokens = 0
    for batch in held_out:
        loss = model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss
        total += loss.item() * held_out.trained_tokens()
        tokens += held_out.trained_tokens()
    return total / tokens


before = validation_loss()
model.train()
epochs = itertools.chain.from_iterable(itertools.repeat(batches))
for step, batch in enumerate(itertools.islice(epochs, args.steps), 1):
    # Packed examples stay apart only with their position_ids, no attention mask and no cache.
    loss = model(
        batch["input_ids"], position_ids=batch["position_ids"], labels=batch["labels"], use_cache=False
    ).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
print(f"validation loss: {before:.3f} before, {validation_loss():.3f} after")
