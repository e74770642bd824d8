"""Give a model an embedding for each colour, so that it can tell instructions from data, and train it.

python examples/color_embedding.py                  # the sample
python examples/color_embedding.py alpaca.json      # your file of instruction, input and output
"""

import argparse
import itertools
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tokentint as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("source", nargs="?", default=Path(__file__).parent / "data" / "alpaca.jsonl")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--new-tokens", type=int, default=24)
args = parser.parse_args()


class Colored(torch.nn.Module):
    def __init__(self, model, colors):
        super().__init__()
        self.model = model
        self.colors = torch.nn.Embedding(colors, model.get_input_embeddings().embedding_dim)
        torch.nn.init.zeros_(self.colors.weight)  # It starts out as the pretrained model.

    def forward(self, input_ids, colors, **more):
        embedded = self.model.get_input_embeddings()(input_ids) + self.colors(colors)
        return self.model(inputs_embeds=embedded, **more)


data = tt.prepare(args.source, tokenizer=args.model, recipe="alpaca")
batches = tt.Loader(data, batch_size=2, max_length=256, tensors="pt")

torch.manual_seed(0)
model = Colored(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), len(data.roles)
).train()
optimizer = torch.optim.AdamW(
    [{"params": model.model.parameters()}, {"params": model.colors.parameters(), "lr": 1e-3}], lr=1e-4
)
epochs = itertools.chain.from_iterable(itertools.repeat(batches))
for step, batch in enumerate(itertools.islice(epochs, args.steps), 1):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
for role, vector in zip(data.roles, model.colors.weight, strict=True):
    print(f"{role} embedding: norm {vector.norm().item():.3f}")

# At inference the prompt gets the same colours, and each new token gets the response's.
question = {"instruction": "Is the review positive or negative?", "input": "The bread was stale."}
prompt = tt.prepare([question], tokenizer=args.model, recipe="alpaca", prompt_only=True)[0]
ids, colors = prompt.ids.tolist(), prompt.colors.tolist()
model.eval()
with torch.no_grad():
    for _ in range(args.new_tokens):
        token = model(torch.tensor([ids]), torch.tensor([colors])).logits[0, -1].argmax().item()
        if token == data.tokenizer.eos_id:
            break
        ids.append(token)
        colors.append(data.roles.index("response"))
print(f"{question['instruction']} {question['input']}")
print(f"answer: {data.tokenizer.decode(ids[len(prompt) :])!r}")
