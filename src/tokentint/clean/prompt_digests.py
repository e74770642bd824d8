"""What counts as a record's prompt, and digests that are equal where the words are.

A record can have several prompts: one before each answer of a chat, and one for each example that a
`transform` made of it. Records that share any of theirs must stay on one side of a validation split.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokentint.clean.own_text import CONTEXT_ROLES, OwnText, first_of_runs
from tokentint.clean.word_hashes import HashedWords, Hashes
from tokentint.core.arrays import Bools, Ints, offsets_of, ranges, row_sums, splitmix


class PromptDigests(NamedTuple):
    """Of all prompts of a block of records, in any order."""

    record_count: int
    owners: Ints
    """For each digest, its record's place in the block."""
    digests: Hashes


def digests_of(words: HashedWords) -> Hashes:
    """For each text, a hash of all its words in their order."""
    return row_sums(_terms(words), words.offsets).view(np.uint64)


def _terms(words: HashedWords) -> Ints:
    """A hash of each word with its place in its text. The first n add up to the digest of n words."""
    places = ranges(np.zeros_like(words.counts), words.counts).view(np.uint64)
    return splitmix(words.hashes + places, 0).view(np.int64)


def words_by_record(text: OwnText, chosen: Bools) -> HashedWords:
    """For each record, the words of its chosen passages."""
    passages = np.flatnonzero(chosen)
    return text.words.take(passages).joined(text.first_of_each(passages))


def said_by_user(text: OwnText) -> Bools:
    """The passages of a test item's prompt: a chat's user messages, or a recipe's fields but the answer."""
    is_chat = "user" in text.layout.roles
    return _first_present([text.has_role("user") if is_chat else text.is_prompt], text.first_passages)


def _first_present(choices: Sequence[Bools], first_passages: Ints) -> Bools:
    """For each run of passages, those of the first choice that has any of them.

    Failing that, all of them: a plain document is its own prompt.
    """
    chosen = np.zeros(first_passages[-1], bool)
    for choice in (*choices, True):
        chosen |= choice & np.repeat(row_sums(chosen, first_passages) == 0, np.diff(first_passages))
    return chosen


def prompt_digests(text: OwnText) -> PromptDigests:
    """Of what stands before each answer, without the system message, the tools and any reasoning."""
    is_said = ~text.has_role(*CONTEXT_ROLES, "reasoning")
    starts = first_of_runs(text.conversation)
    opening = np.flatnonzero(_first_present([text.is_prompt & is_said, text.is_prompt], starts))
    owners = text.owner[starts[:-1]]
    digests = digests_of(text.words.take(opening).joined(np.searchsorted(opening, starts)))

    said = np.flatnonzero(is_said & (text.view == 0))
    is_answer = text.has_role("assistant", "tool_call")[said]
    is_later_question = ~is_answer & ~text.is_prompt[said]
    is_same_conversation = np.diff(text.conversation[said]) == 0
    later_answers = 1 + np.flatnonzero(is_later_question[:-1] & is_answer[1:] & is_same_conversation)
    if len(later_answers):
        words, firsts = text.words.take(said), np.searchsorted(said, starts)
        sums = offsets_of(_terms(words.joined(firsts)))[words.offsets]  # Up to each passage.
        openings = firsts[np.searchsorted(firsts, later_answers, "right") - 1]
        owners = np.append(owners, text.owner[said[later_answers]])
        digests = np.append(digests, (sums[later_answers] - sums[openings]).view(np.uint64))
    return PromptDigests(len(text.records), owners, digests)


def group_digests(blocks: Sequence[PromptDigests]) -> Hashes:
    """For each record of the blocks, the least digest among all records that shared prompts link it to.

    The second record here links the first to the fourth:

    >>> owners, digests = np.array([0, 1, 1, 2, 3]), np.array([8, 8, 5, 7, 5], np.uint64)
    >>> group_digests([PromptDigests(4, owners, digests)]).tolist()
    [5, 5, 7, 5]
    """
    if not blocks:
        return np.empty(0, np.uint64)
    firsts = offsets_of(np.array([block.record_count for block in blocks]))
    owners = np.concatenate([first + block.owners for first, block in zip(firsts, blocks, strict=False)])
    digests = np.concatenate([block.digests for block in blocks])
    order = np.argsort(digests)
    shared = np.flatnonzero(np.diff(digests[order]) == 0)
    leaders = _leaders(owners[order[shared]], owners[order[shared + 1]], firsts[-1])
    least = np.full(len(leaders), 2**64 - 1, np.uint64)
    np.minimum.at(least, leaders[owners], digests)
    return least[leaders]


def _leaders(left: Ints, right: Ints, count: int) -> Ints:
    """For each of `count` records, the first of those that the pairs link it to, directly or not."""
    leaders = np.arange(count)
    while (is_apart := leaders[left] != leaders[right]).any():
        left, right = leaders[left[is_apart]], leaders[right[is_apart]]
        np.minimum.at(leaders, np.maximum(left, right), np.minimum(left, right))
        while ((further := leaders[leaders]) != leaders).any():
            leaders = further
    return leaders
