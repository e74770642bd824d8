"""A store of small pairs, a trainer for it, and DPO computed with each side alone."""

import random

import torch

from tests.adapters.attention.forests import tiny
from tests.adapters.helpers import ANSWER, BOS, EOS, FIRST, VOCAB, plain_descent
from tests.adapters.trainers import toy_tokenizer
from tests.stores import make_store
from tokentint.core.spans import DATA, Layout, ViewLayout

VIEWS = ViewLayout("chosen", "chosen_"), ViewLayout("rejected", "rejected_")
LAYOUT = Layout("preference", ("template", "user", "assistant"), VIEWS)
WIDTH = 96


def pair_store(path, count, first=0):
    """Pairs of very different lengths under one system prompt. Some have a user's turn inside an answer."""
    draw = random.Random(first)

    def ids(least, most):
        return [draw.randrange(3, FIRST) for _ in range(draw.randint(least, most))]

    def answer(most):
        return [*ids(1, most), EOS], "assistant", ANSWER

    system, examples = ([BOS, *ids(11, 11)], "template", 0), []
    for number in range(first, first + count):
        prompt = [system, ([FIRST + number, *ids(1, 4)], "user", DATA)]
        chosen = [answer(3)] if number % 3 else [answer(20), (ids(2, 9), "user", DATA), answer(9)]
        examples.append([[*prompt, *chosen], [*prompt, answer(6), ([3], "template", 0)]])
    return make_store(path, examples, LAYOUT, vocab_size=VOCAB)


def other_weights(family, **changes):
    """A reference that differs from `tiny(family)`, so that no log-ratio is 0."""
    model = tiny(family, **changes)
    with torch.no_grad():
        for weights in model.parameters():
            weights.mul_(0.9)
    return model


def dpo_trainer(model, reference, data, folder, arguments=None, **options):
    from trl import DPOConfig

    from tokentint.adapters.trl import DPOTrainer

    args = DPOConfig(**plain_descent(folder, max_length=WIDTH, **arguments or {}))
    return DPOTrainer(model, reference, args, train_dataset=data, processing_class=toy_tokenizer(), **options)


def record_pairs(trainer):
    """A list that gains the `pair_idx` of each training step."""
    seen, step = [], trainer.training_step

    def recording(model, inputs, *more):
        seen.append(inputs["pair_idx"].tolist())
        return step(model, inputs, *more)

    trainer.training_step = recording
    return seen


def rewards_alone(model, reference, pairs):
    """The chosen sides' rewards and the rejected sides', at TRL's default beta."""

    def log_probability(model, view):
        ids, trained = torch.tensor(view.ids.tolist()), torch.tensor(view.trained.tolist())
        scores = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
        return scores.gather(1, ids[1:, None])[trained[1:]].sum()

    def reward(view):
        return 0.1 * (log_probability(model, view) - log_probability(reference, view).detach())

    return [torch.stack([reward(pair.views[side]) for pair in pairs]) for side in ("chosen", "rejected")]


def loss_alone(model, reference, pairs):
    chosen, rejected = rewards_alone(model, reference, pairs)
    return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


def descend_alone(model, reference, updates):
    """A step of plain descent on each list of pairs. Gives each step's loss and mean chosen reward."""
    logs = []
    for pairs in updates:
        model.zero_grad()
        chosen, rejected = rewards_alone(model, reference, pairs)
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        logs += [loss.item(), chosen.mean().item()]
    return logs


def logged(trainer):
    """The same of a trainer that logs every step."""
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [entry[key] for entry in steps for key in ("loss", "rewards/chosen")]
