"""The forms of each service and tool, rewritten as OpenAI's chat messages. docs/records.md lists them.

A module has up to three functions, each of which gives None for what is not in its format:

messages_of    one entry of a list of messages, as OpenAI messages
functions_of   one tool definition, as the functions that it defines
fields_of      a record's fields, as those that `shapes` and `pairs` read
"""

from tokentint.render.chat.input.conversation import Item, RecordFields
from tokentint.render.chat.input.formats import (
    anthropic,
    bedrock,
    gemini,
    hermes,
    langchain,
    openai,
    responses,
    swift,
    transcript,
    trees,
    turn_pairs,
    xlam,
)

__all__ = [
    "fields_of",
    "functions_of",
    "gemini",
    "hermes",
    "messages_of",
    "transcript",
    "trees",
    "turn_pairs",
    "xlam",
]

_MESSAGE_FORMATS = (openai, responses, gemini, bedrock, anthropic, langchain, turn_pairs)
_TOOL_FORMATS = (responses, gemini, bedrock, anthropic)
_RECORD_FORMATS = (responses, gemini, bedrock, swift, transcript)


def messages_of(item: Item, where: str) -> list[Item]:
    """`where` is for errors."""
    for module in _MESSAGE_FORMATS:
        messages: list[Item] | None = module.messages_of(item, where)
        if messages is not None:
            return messages
    return [item]


def functions_of(tool: Item) -> list[Item] | None:
    for module in _TOOL_FORMATS:
        functions: list[Item] | None = module.functions_of(tool)
        if functions is not None:
            return functions
    return None


def fields_of(row: RecordFields) -> RecordFields:
    for module in _RECORD_FORMATS:
        row = module.fields_of(row) or row
    return row
