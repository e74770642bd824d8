"""`check`."""

from typing import Annotated

from typer import Exit

from tokentint.cli import options as o
from tokentint.errors import SettingError


def check(
    tokenizer: Annotated[
        str | None, o.text("NAME_OR_PATH", "A hub name, folder or tokenizer file. Default: the model's.")
    ] = None,
    model: Annotated[
        str | None, o.text("NAME_OR_PATH", "Also run this model, to see whether packing is safe for it.")
    ] = None,
    chat_template: o.ChatTemplate = None,
    variables: o.Variables = None,
    date: o.Date = None,
    stop_tokens: o.StopTokens = None,
    tokenizer_preset: o.Preset = None,
    tokenizer_pattern: o.Pattern = None,
    special_tokens: o.SpecialTokens = None,
    tokenizer_revision: o.TokenizerRevision = None,
    bos_token: o.NamedToken = None,
    eos_token: o.NamedToken = None,
    pad_token: o.NamedToken = None,
) -> None:
    """Show what a tokenizer and its chat template do to a sample, and whether a model can be packed."""
    from tokentint.errors import TokenizerError
    from tokentint.paint.terminal import make_console
    from tokentint.report.check import Line, check_tokenizer, print_check, print_lines
    from tokentint.run.setup import ChatSettings

    name = tokenizer or model
    if not name:
        raise SettingError("There is nothing to check.\nPass --tokenizer NAME, --model NAME, or both.")
    chat = ChatSettings(chat_template, None, o.typed_pairs("--var", variables), date, stop_tokens or ())
    named = {"bos_token": bos_token, "eos_token": eos_token, "pad_token": pad_token}
    console = make_console()
    try:
        loaded = o.tokenizer_from(
            name, tokenizer_preset, tokenizer_pattern, special_tokens, tokenizer_revision, **named
        )
    except TokenizerError as error:
        if tokenizer or chat.given:
            raise
        # A checkpoint may have been saved without its tokenizer, and the packing check needs none.
        print_lines(console, (Line("Tokenizer", f"not checked. {' '.join(str(error).splitlines())}", True),))
    else:
        print_check(console, check_tokenizer(loaded, chat))

    if model:
        from tokentint.adapters.packing_check import check_packing

        found = check_packing(model)
        said = f"{'safe' if found.safe else 'not safe'}. {' '.join(found.explanation.splitlines())}"
        print_lines(console, (Line("Packing", said, not found.safe),))
        if not found.safe:
            raise Exit(1)
