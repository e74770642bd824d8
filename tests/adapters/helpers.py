"""Tiny stores and models, and a loss computed without any of the code under test."""

import random

from tests.stores import make_store
from tokentint.core.spans import DATA, FINAL, GENERATED, KEEP_HEAD

VOCAB, BOS, EOS, FIRST = 400, 1, 2, 200
ANSWER = GENERATED | FINAL


def numbered_store(path, count, seed=0, first=FIRST):
    """Examples of 5 to 22 tokens. The second token of example n is `first + n`, and occurs nowhere else."""
    draw = random.Random(seed)

    def ids(most):
        return [draw.randrange(3, FIRST) for _ in range(draw.randint(1, most))]

    examples = [
        [
            ([BOS, first + number], "template", 0),
            (ids(7), "instruction", DATA | KEEP_HEAD),
            (ids(12), "response", DATA | ANSWER),
            ([EOS], "response", ANSWER),
        ]
        for number in range(count)
    ]
    return make_store(path, examples, vocab_size=VOCAB)


def numbers_in(input_ids):
    """The examples in a batch, padded or packed, in order."""
    return (input_ids[input_ids >= FIRST] - FIRST).tolist()


def tiny_llama(**changes):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": VOCAB, "initializer_range": 0.2} | sizes | changes))


def tiny_bloom():
    from transformers import BloomConfig, BloomForCausalLM

    return BloomForCausalLM(BloomConfig(vocab_size=VOCAB, hidden_size=16, n_layer=2, n_head=2))


def watch(model):
    """A list that gains the inputs of each training step of the model."""
    seen = []

    def note(module, _, inputs):
        if module.training:
            seen.append(inputs)

    model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def reference_loss(model, examples):
    """The mean over all trained tokens, with each example run alone."""
    import torch

    total = count = 0
    for example in examples:
        ids, trained = torch.tensor(example.ids.tolist()), torch.tensor(example.trained.tolist())
        logits = model(input_ids=ids[None]).logits[0, :-1]
        total = (
            total + torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[trained[1:]].sum()
        )
        count += int(trained[1:].sum())
    return total / count


def reference_steps(model, steps, learning_rate):
    """Plain gradient descent, with a list of examples for each step."""
    import torch

    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for examples in steps:
        optimizer.zero_grad()
        reference_loss(model, examples).backward()
        optimizer.step()
    return model


def weights(model):
    import torch

    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def plain_descent(folder, **changes):
    """Training arguments under which a step is exactly one of `reference_steps` at 0.1."""
    return {
        "output_dir": str(folder),
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    } | changes
