"""Which chat template is used: the user's file or text, the built-in `chatml`, or the tokenizer's own."""

import os
from pathlib import Path

from tokentint.config.preparing import ChatSettings
from tokentint.config.recipe import BUILT_IN_FOLDER
from tokentint.config.user_paths import to_open
from tokentint.core.pieces import TokenizerFacts
from tokentint.errors import RecipeError
from tokentint.wording import option

CHATML = "chatml"


def _is_chatml(settings: ChatSettings) -> bool:
    """A file of that name comes first."""
    return settings.chat_template == CHATML and not os.path.isfile(to_open(CHATML))


def tokens_to_add(settings: ChatSettings) -> tuple[str, ...]:
    return ("<|im_start|>", "<|im_end|>") if _is_chatml(settings) else ()


def choice_warnings(settings: ChatSettings) -> list[str]:
    if settings.chat_template != CHATML or _is_chatml(settings):
        return []
    return [
        f"The file named {CHATML} in the working folder is used, and not the built-in template of that name. "
        f"Pass {option('chat_template', './' + CHATML)} to confirm that, or rename the file."
    ]


def templates_by_name(facts: TokenizerFacts, settings: ChatSettings) -> dict[str, str]:
    """`default`, and for some tokenizers `tool_use`."""
    if _is_chatml(settings):
        bos = "{{- bos_token }}\n" if facts.adds_bos else ""
        return {"default": bos + _template_text(BUILT_IN_FOLDER / "chatml.jinja")}
    if settings.chat_template is not None:
        return {"default": _template_text(settings.chat_template)}
    if "default" not in facts.chat_templates:
        others = f" (only {', '.join(facts.chat_templates)})" if facts.chat_templates else ""
        raise RecipeError(
            f"The tokenizer has no default chat template{others}.\nPass {option('chat_template', CHATML)} "
            f"to teach the model the built-in one, or {option('chat_template', 'FILE')} for your own, or use "
            "the tokenizer of an instruction-tuned model.",
            code="no_template",
        )
    return {name: text for name, text in facts.chat_templates.items() if name in ("default", "tool_use")}


def _template_text(template: str | os.PathLike[str]) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    try:
        return Path(to_open(template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        advice = f"Give {option('chat_template')} a Jinja file, or {CHATML} for the built-in template."
        message = f"Cannot read the chat template {template}: {cause}.\n{advice}"
        raise RecipeError(message, code="no_template") from None
