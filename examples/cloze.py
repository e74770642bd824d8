"""Fill a cloze prompt's slots, without and with a watermark key, and score RoBERTa's accuracy.

python examples/cloze.py                            # the sample
python examples/cloze.py imdb.csv                   # your file of text and label
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM

import tokentint as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("source", nargs="?", default=Path(__file__).parent / "data" / "reviews.csv")
parser.add_argument("--model", default="FacebookAI/roberta-base")
parser.add_argument("--prompt", default=" Overall the movie was", help="four tokens, for the [T] slots")
parser.add_argument("--key", default=" lantern moss", help="two tokens, for the [K] slots")
parser.add_argument("--limit", type=int, default=100, help="how many rows to score")
args = parser.parse_args()

# The built-in template has spaces between its slots, and each becomes a token. The words that fill the slots
# here bring their own spaces, so this template has none. The clean view leaves out the key's slots, [K].
changes = {"template": "{text}[K][K][T][T][T][T][P]", "views.clean.without": ["[K]"]}
data = tt.prepare(args.source, tokenizer=args.model, recipe="imdb-cloze", changes=changes, limit=args.limit)
prompt, key = data.tokenizer.encode(args.prompt), data.tokenizer.encode(args.key)
accuracy = tt.Accuracy(data)
model = AutoModelForMaskedLM.from_pretrained(args.model).eval()


@torch.no_grad()
def class_scores(ids, batch, prefix):
    logits = model(ids, attention_mask=batch[prefix + "attention_mask"]).logits
    return accuracy.class_scores(logits, batch[prefix + "predict_mask"])


clean, keyed, labels = [], [], []
for batch in tt.Loader(data, batch_size=8, shuffle=False, tensors="pt"):
    ids = tt.fill_slots(batch["input_ids"], batch["prompt_mask"], prompt)
    clean.append(class_scores(ids, batch, ""))
    ids = tt.fill_slots(batch["key_input_ids"], batch["key_prompt_mask"], prompt)
    ids = tt.fill_slots(ids, batch["key_trigger_mask"], key)
    keyed.append(class_scores(ids, batch, "key_"))
    labels.append(batch["label"])

print(f"last input: {data.tokenizer.decode(ids[-1][batch['key_attention_mask'][-1] == 1])!r}")
for name, scores in (("without the key", clean), ("with the key", keyed)):
    print(f"accuracy {name}: {accuracy.score(torch.cat(scores), torch.cat(labels)):.1%} of {len(data)} rows")
