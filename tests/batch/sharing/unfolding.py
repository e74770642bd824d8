"""What a model learns from a batch, read off it token by token, and data that has much to share."""

import random
from collections import Counter

from tests.plan.made import chat
from tokentint.core.spans import REPEATED

TOKEN_KEYS = ("input_ids", "colors")
TARGET_KEYS = ("labels", "loss_weights")


def paths(batch, row):
    """For each token of a row, the places of the tokens that it attends to, by the documented rule."""
    until = batch["visible_until"][row].tolist()
    seen = [[i for i in range(j + 1) if j < until[i]] for j in range(len(until))]
    for j, path in enumerate(seen):
        assert path[-1] == j
        assert batch["position_ids"][row][j] == len(path) - 1
        assert len(path) == 1 or seen[path[-2]] == path[:-1], "a token sees what its parent sees"
    return seen


def forest_targets(batch, *, shift=False, ignore=-100):
    """Each target as (context, target, side), where the context has every column of the tokens seen."""
    targets = []
    for row in range(len(batch["input_ids"])):
        seen, labels = paths(batch, row), batch["labels"][row].tolist()
        tokens = list(zip(*(batch[key][row].tolist() for key in TOKEN_KEYS), strict=True))
        for j, label in enumerate(labels):
            side = int(batch["side_idx"][row][j]) if "side_idx" in batch else None
            if label == ignore:
                assert side in (None, -1)
                assert "loss_weights" not in batch or batch["loss_weights"][row][j] == 0
                continue
            if not shift:
                assert seen[j][-2] == j - 1, "a model predicts it at the position before"
            context = tuple(tokens[i] for i in seen[j if shift else j - 1])
            target = tuple(batch[key][row][j].item() for key in TARGET_KEYS if key in batch)
            targets.append((context, target, side))
    return targets


def example_targets(example, prefix=""):
    tokens = list(zip(*(example[prefix + key] for key in TOKEN_KEYS), strict=True))
    targets = zip(*(example[prefix + key] for key in TARGET_KEYS if prefix + key in example), strict=True)
    return Counter((tuple(tokens[:j]), target) for j, target in enumerate(targets) if target[0] != -100)


def made_up_chats(seed, count, *, pairs=False):
    """Chats with a few system messages that start alike. Some are split, with an example for each answer."""
    draw = random.Random(seed)

    def ids(most):
        return draw.choices((10, 11, 12), k=draw.randint(1, most))

    systems = [ids(20)]
    for _ in range(draw.randint(0, 4)):
        stem = draw.choice(systems)
        systems.append(stem[: draw.randint(0, len(stem))] + ids(16))
    made = []
    while len(made) < count:
        system, exchanges = draw.choice(systems), [(ids(12), ids(6)) for _ in range(draw.randint(1, 4))]
        history = [(*exchange, REPEATED) for exchange in exchanges]
        if pairs:
            sides = [[*history[:-1], (exchanges[-1][0], [first, *ids(20)])] for first in (13, 14)]
            made.append([chat(*side, system=system) for side in sides])
        elif draw.random() < 0.5:
            made += [chat(*history[:turn], last, system=system) for turn, last in enumerate(exchanges)]
        else:
            made.append(chat(*exchanges, system=system))
    return made
