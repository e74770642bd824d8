"""Forests made by hand, tiny models of several families, and stores whose examples share prefixes."""

import random

import numpy as np

from tests.adapters.helpers import ANSWER, BOS, EOS, FIRST, VOCAB
from tests.stores import make_store
from tokentint.core.spans import DATA, KEEP_HEAD

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
}
FAMILIES = {
    "llama": SIZES,
    "qwen3": SIZES,
    "gemma3_text": SIZES | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": SIZES | {"sliding_window": 6},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
}


def tiny(family, attn_implementation=None, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
    settings = ids | {"initializer_range": 0.2} | FAMILIES.get(family, SIZES) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation)


def random_forest(seed, rows, width, longest=6):
    """`position_ids` and `visible_until`. After each stretch, the next starts at any depth on the path."""
    draw, depths = random.Random(seed), []
    for _ in range(rows):
        row = []
        while len(row) < width:
            depth = draw.randint(0, row[-1] + 1) if row and draw.random() < 0.8 else 0
            row += range(depth, depth + draw.randint(1, longest))
        depths.append(row[:width])
    until = [
        [next((j for j in range(i + 1, width) if row[j] <= row[i]), width) for i in range(width)]
        for row in depths
    ]
    return np.array(depths), np.array(until)


def forest_batch(seed=0, rows=2, width=30):
    import torch

    positions, until = map(torch.tensor, random_forest(seed, rows, width))
    ids = torch.randint(3, VOCAB, (rows, width), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "position_ids": positions, "visible_until": until, "use_cache": False}


def logits_alone(model, batch):
    """For each token, from a run of the model on nothing but the tokens that it may see."""
    import torch

    rows = []
    for ids, until in zip(batch["input_ids"], batch["visible_until"].tolist(), strict=True):
        logits = {}
        for last in reversed(range(len(ids))):
            if last not in logits:
                path = [place for place in range(last + 1) if last < until[place]]
                logits |= dict(zip(path, model(input_ids=ids[path][None]).logits[0], strict=True))
        rows.append(torch.stack([logits[place] for place in range(len(ids))]))
    return torch.stack(rows)


def store_with_prefixes(path, count):
    """As `numbered_store`, but each example starts with one of two system prompts and one of two tasks."""
    draw = random.Random(0)

    def ids(length):
        return [draw.randrange(3, FIRST) for _ in range(length)]

    systems, tasks = [ids(18), ids(23)], [ids(17), ids(20)]
    examples = [
        [
            ([BOS, *draw.choice(systems)], "template", 0),
            (
                [*draw.choice(tasks), FIRST + number, *ids(draw.randint(1, 4))],
                "instruction",
                DATA | KEEP_HEAD,
            ),
            (ids(draw.randint(1, 9)), "response", DATA | ANSWER),
            ([EOS], "response", ANSWER),
        ]
        for number in range(count)
    ]
    return make_store(path, examples, vocab_size=VOCAB)
