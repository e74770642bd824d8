"""What counts as a record's prompt, and digests that are equal where the words are."""

import numpy as np

from tokentint.clean.own_text import CONTEXT_ROLES, OwnText
from tokentint.clean.word_hashes import HashedWords, Hashes
from tokentint.core.arrays import Bools, ranges, row_sums, splitmix


def digests_of(words: HashedWords) -> Hashes:
    """For each text, a hash of all its words in their order."""
    places = ranges(np.zeros_like(words.counts), words.counts).view(np.uint64)
    return row_sums(splitmix(words.hashes + places, 0).view(np.int64), words.offsets).view(np.uint64)


def words_by_record(text: OwnText, chosen: Bools) -> HashedWords:
    """For each record, the words of its chosen passages."""
    passages = np.flatnonzero(chosen)
    return text.words.take(passages).joined(text.first_of_each(passages))


def said_by_user(text: OwnText) -> Bools:
    """The passages of a test item's prompt: a chat's user messages, or a recipe's fields but the answer."""
    is_chat = "user" in text.layout.roles
    return _or_all(text, text.has_role("user") if is_chat else text.is_prompt)


def prompt_digests(text: OwnText) -> Hashes:
    """For each record, a digest of what comes before its first answer, without system message and tools.

    Chats that open alike count as one prompt, since a template may make an example of each one's first turn.
    """
    return digests_of(words_by_record(text, _or_all(text, text.is_prompt & ~text.has_role(*CONTEXT_ROLES))))


def _or_all(text: OwnText, chosen: Bools) -> Bools:
    """A record without a chosen passage, such as a plain document, is its own prompt."""
    return np.asarray(chosen | (row_sums(chosen, text.first_passages) == 0)[text.owner])
