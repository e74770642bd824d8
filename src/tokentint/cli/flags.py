"""Options that several commands take, and the parsing of NAME=VALUE."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from tokentint.errors import SettingError

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def value(flag: str, metavar: str, help: str, name: str | None = None, **more: Any) -> Decorator:
    """`name` is the function's parameter, where that is not the flag's own."""
    return click.option(flag, *filter(None, [name]), metavar=metavar, help=help, show_default=True, **more)


def switch(flag: str, help: str, name: str | None = None) -> Decorator:
    return click.option(flag, *filter(None, [name]), is_flag=True, help=help)


def choice(flag: str, choices: Sequence[str], help: str) -> Decorator:
    """The first is the default."""
    return click.option(flag, type=click.Choice(choices), default=choices[0], show_default=True, help=help)


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = switch("--json", "Print one JSON object on standard output.", "as_json")

fitting = _together(
    value("--max-length", "N", "Fit each example to N tokens.", type=int),
    choice("--overflow", ["cut", "drop", "error"], "What to do with a longer example."),
    value("--train-on", "all|last|ROLE,...", "Default: what the model generates."),
    switch("--keep-false", "Keep the chats that are labelled false."),
    switch("--beyond-model", "Allow a --max-length above the model's own."),
    value("--min-kept", "SHARE", "Drop an example that would keep less of some field.", type=float),
)
"""The fields of `Fitting`."""

chat = _together(
    value("--chat-template", "FILE", "A Jinja chat template, in place of the tokenizer's."),
    value("--var", "NAME=VALUE", "A variable for the chat template.", "variables", multiple=True),
    value("--date", "DAY", "The date for a template that reads the clock. Default: today."),
    value("--stop-token", "TEXT", "A token that ends a turn.", "stop_tokens", multiple=True),
)

tokenizer_details = _together(
    value("--tokenizer-preset", "NAME", "The pattern and special tokens for a tiktoken rank file.", "preset"),
    value("--tokenizer-pattern", "REGEX", "Your own split pattern for a rank file.", "pattern"),
    value("--special-token", "TEXT", "Your own for a rank file, in order.", "special_tokens", multiple=True),
    value("--tokenizer-revision", "REV", "The hub tokenizer's branch, tag or commit."),
    *(value(f"--{name}-token", "TEXT", "In place of the tokenizer's own.") for name in ("bos", "eos", "pad")),
)
"""What `tokenizer_from` takes beside the name."""


def pairs(flag: str, given: Sequence[str]) -> dict[str, str]:
    found = {}
    for pair in given:
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise SettingError(f'{flag} takes NAME=VALUE, and got "{pair}".')
        found[name] = text
    return found


def typed_pairs(flag: str, given: Sequence[str]) -> dict[str, Any]:
    """Values are JSON where they parse as that, and Python's spellings of its three words count too.

    >>> typed_pairs("--var", ["think=False", "depth=3", "tone=dry", 'id="7"'])
    {'think': False, 'depth': 3, 'tone': 'dry', 'id': '7'}
    """

    def typed(text: str) -> Any:
        try:
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            return text

    return {name: typed(text) for name, text in pairs(flag, given).items()}


def tokenizer_from(
    name: str,
    preset: str | None,
    pattern: str | None,
    special_tokens: Sequence[str],
    tokenizer_revision: str | None,
    **named: Any,
) -> "Tokenizer":
    from tokentint.tokenize import load_tokenizer

    return load_tokenizer(
        name,
        preset,
        revision=tokenizer_revision,
        pattern=pattern,
        special_tokens=list(special_tokens) or None,
        **named,
    )
