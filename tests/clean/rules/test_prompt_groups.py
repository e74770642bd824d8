"""Which records share a prompt, and so must stay on one side of a split."""

import random

import numpy as np
import pytest

import tokentint as tt
from tests.clean.rules.records import chat
from tokentint.clean import find_removals
from tokentint.clean.prompt_digests import PromptDigests, group_digests
from tokentint.config.cleaning import CleanSettings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def groups(*stores):
    """For each record of the stores, the first that is in its group."""
    findings = find_removals({str(number): store for number, store in enumerate(stores)}, CleanSettings())
    digests = [digest for each in findings.values() for digest in each.prompts.tolist()]
    return [*map(digests.index, digests)]


def test_a_prompt_has_one_digest_in_any_wrapping(smollm2):
    task = {"instruction": "Add these.", "input": "2, 3", "output": "5"}
    chats = [
        chat("Add these.\n\n2, 3", "Five.", "More.", "No.", system="Be kind."),
        chat("these. Add 2, 3", "5"),
    ]
    assert groups(tt.prepare(chats, smollm2), tt.prepare([task], smollm2)) == [0, 1, 0]


@pytest.mark.parametrize("recipe", ["chat", "alpaca"])
def test_each_example_of_a_transform_has_its_prompt(recipe, smollm2):
    def one_for_each(row):
        return [{"instruction": question, "output": "Yes."} for question in row["questions"]]

    rows = [{"questions": list(letters)} for letters in ("ab", "cd", "eb", "f", "ge", "d")]
    assert groups(tt.prepare(rows, smollm2, recipe=recipe, transform=one_for_each)) == [0, 1, 0, 3, 0, 1]


def test_a_later_turn_of_a_chat_may_be_another_records_prompt(smollm2):
    whole = chat("Hello", "Hi", "Why?", "Because.", "Sure?", "Yes.", system="Be kind.")
    whole["messages"][2]["reasoning_content"] = "A greeting."
    histories = [
        ("Hello", "Hi", "Why?"),
        ("Hello", "Hi", "Why?", "Because.", "Sure?"),
        ("Hello", "Hi", "How?"),
    ]
    turns = [{"prompt": chat(*history)["messages"], "completion": "So."} for history in histories]
    chats = tt.prepare([chat("a", "b", "c", "d"), whole], smollm2, chat_template="chatml")
    assert groups(chats, tt.prepare(turns, smollm2, recipe="chat")) == [0, 1, 1, 1, 4]


def test_where_the_user_says_nothing_of_the_record_the_system_message_is_the_prompt(smollm2):
    rows = [{"text": text, "title": title} for text, title in ("ax", "by", "az")]
    messages = {"system": "{text}", "user": "Give it a title.", "assistant": "{title}"}
    assert groups(tt.prepare(rows, smollm2, messages=messages)) == [0, 1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_groups_are_those_of_merging_sets(seed):
    draw = random.Random(seed)
    records = [set(draw.sample(range(300), draw.randint(1, 3))) for _ in range(120)]
    merged = []
    for prompts in records:
        linked = [group for group in merged if group & prompts]
        merged = [group for group in merged if group not in linked] + [prompts.union(*linked)]
    blocks = [
        PromptDigests(
            len(block),
            np.repeat(np.arange(len(block)), [*map(len, block)]),
            np.array([prompt for prompts in block for prompt in prompts], np.uint64),
        )
        for block in (records[:50], records[50:])
    ]
    expected = [next(min(group) for group in merged if prompts <= group) for prompts in records]
    assert group_digests(blocks).tolist() == expected
