"""Notes: why a record that was kept deserves a warning.

A note is a code with fields, in one string so that it can be a key. That string is what shards hold, so
rewording a sentence here changes no store. A code is never removed: old stores may have it.

>>> note("capped_characters", column="text", cap=2000)
'capped_characters {"cap":2000,"column":"text"}'
>>> sentence(_)
'"text" was cut to its cap of 2,000 characters'
"""

import msgspec

from tokentint.wording import option, spell

SENTENCES = {
    # Fields of a recipe.
    "capped_characters": '"{column}" was cut to its cap of {cap:,} characters',
    "capped_tokens": "the {role} was cut to its cap of {cap:,} tokens",
    "empty_field": '"{column}" is empty',
    "blank_answer": '"{column}" is only white space',
    "number_as_text": '"{column}" is a number, which was written as text',
    "kept_column_missing": '"{column}" is missing, and was kept as null',
    "prompt_ends_in_space": "the prompt ends in a space, so the answer starts with unusual tokens",
    "no_class": '"{column}" gives no class, so the label is -1',
    "class_by_number": "the source's class {stored!r} was taken for {name!r}, by its number alone",
    # Conversations.
    "labelled_false": "labelled false, and so left out of batches and exports unless you pass {keep_false}",
    "odd_label": "the label is neither true nor false, and is ignored",
    "identical_pair": "the chosen and rejected answers are the same",
    # Chat templates.
    "split_chat": "split into several examples, so that each turn has its inference prompt: the template "
    "changes earlier turns, as by removing their reasoning",
    "later_messages_left_out": "messages after the last trained turn are left out",
    "history_shortened": "the template leaves out part of an untrained answer once it is history, as at "
    "inference",
    "prompt_contradicted": "the template writes a turn otherwise than its generation prompt; trained from "
    "where they part",
    "no_prompt": "the template has no prompt for an assistant message; trained from its first word",
    "only_last_answer_wrapped": "earlier answers are trained without the text that the template adds only to "
    "the last, such as an empty think block; their prompts are those of inference",
    # Encoding.
    "special_token_as_text": "a special token's spelling in the data was kept as text ({allow_special} makes "
    "it the token)",
    "token_straddles": "a token straddles prompt and answer, and counts as part of the answer",
    "characters_lost": "the tokenizer drops some characters, or turns them into its unknown token",
}
"""Each reads well after "12 records: "."""

_SWITCHES = {name: option(name, True) for name in ("keep_false", "allow_special")}


def note(code: str, **fields: object) -> str:
    """The string that stands for a note, in a renderer's output and in shards."""
    assert code in SENTENCES, f"Add a sentence for {code} to core/notes.py."
    return f"{code} {msgspec.json.encode(fields, order='sorted').decode()}" if fields else code


def sentence(stored: str) -> str:
    """A note in words. Stores of format 1 hold the words themselves."""
    code, _, fields = stored.partition(" ")
    if code not in SENTENCES:
        return stored
    return spell(SENTENCES[code].format(**_SWITCHES | msgspec.json.decode(fields or "{}")))
