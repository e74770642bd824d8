"""Conversations through any model's own chat template, with no code for any model.

shapes, messages   a record, in any usual shape, becomes a conversation
sandbox, budget    the template runs as in transformers, within limits
trace, strings     its output remembers which characters are the record's
script, dialect    messages are given in the form that this template reads
turns, labels      each turn is found, and each piece gets its role and flags
plans              the result is reused for conversations of the same shape

Names load on first use, so that `looks_like` does not pay for importing Jinja.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokentint.render.chat.input.shapes import looks_like

if TYPE_CHECKING:
    from tokentint.render.chat.capabilities import TemplateReport, check_template
    from tokentint.render.chat.renderer import ChatRenderer, PreferenceRenderer

__all__ = [
    "ChatRenderer",
    "PreferenceRenderer",
    "TemplateReport",
    "check_template",
    "looks_like",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        import_module(f"{__name__}.{'renderer' if name.endswith('Renderer') else 'capabilities'}"), name
    )
