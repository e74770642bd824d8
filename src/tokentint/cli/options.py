"""Options that several commands take, and the parsing of NAME=VALUE."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from tokentint.errors import SettingError

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer


def text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


StorePath = Annotated[str, Argument(metavar="STORE", help="The folder or URL that prepare printed.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

MaxLength = Annotated[int | None, text("N", "Fit each example to N tokens.")]
Overflow = Annotated[Literal["cut", "drop", "error"], Option(help="What to do with a longer example.")]
TrainOn = Annotated[str | None, text("all|last|ROLE,...", "Default: what the model generates.")]
KeepFalse = Annotated[bool, Option("--keep-false", help="Keep the chats that are labelled false.")]
BeyondModel = Annotated[bool, Option("--beyond-model", help="Allow a --max-length above the model's own.")]

TokenizerName = Annotated[str, text("NAME_OR_PATH", "A hub name, a model's folder, or a tokenizer file.")]
Preset = Annotated[str | None, text("NAME", "The pattern and special tokens for a tiktoken rank file.")]
Pattern = Annotated[str | None, text("REGEX", "Your own split pattern for a rank file.")]
SpecialTokens = Annotated[
    list[str] | None, text("TEXT", "Your own special tokens for a rank file, in order.", "--special-token")
]
TokenizerRevision = Annotated[str | None, text("REV", "The hub tokenizer's branch, tag or commit.")]
NamedToken = Annotated[str | None, text("TEXT", "In place of the tokenizer's own.")]

ChatTemplate = Annotated[str | None, text("FILE", "A Jinja chat template, in place of the tokenizer's.")]
Variables = Annotated[list[str] | None, text("NAME=VALUE", "A variable for the chat template.", "--var")]
Date = Annotated[str | None, text("DAY", "The date for a template that reads the clock. Default: today.")]
StopTokens = Annotated[list[str] | None, text("TEXT", "A token that ends a turn.", "--stop-token")]


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    found = {}
    for pair in given or ():
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise SettingError(f'{flag} takes NAME=VALUE, and got "{pair}".')
        found[name] = value
    return found


def typed_pairs(flag: str, given: list[str] | None) -> dict[str, Any]:
    """Values are JSON where they parse as that, and Python's spellings of its three words count too.

    >>> typed_pairs("--var", ["think=False", "depth=3", "tone=dry", 'id="7"'])
    {'think': False, 'depth': 3, 'tone': 'dry', 'id': '7'}
    """

    def typed(value: str) -> Any:
        try:
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except (ValueError, RecursionError):
            return value

    return {name: typed(value) for name, value in pairs(flag, given).items()}


def tokenizer_from(
    name: str,
    preset: str | None,
    pattern: str | None,
    special_tokens: list[str] | None,
    revision: str | None,
    **named: Any,
) -> "Tokenizer":
    from tokentint.tokenize import load_tokenizer

    return load_tokenizer(
        name, preset, revision=revision, pattern=pattern, special_tokens=special_tokens, **named
    )
