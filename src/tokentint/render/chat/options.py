"""The settings of the chat and preference recipes."""

import datetime
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None
    """The template's text. By default the tokenizer's, and its `tool_use` one for records with tools."""
    system: str | None = None
    """The system message for records that have none."""
    variables: dict[str, Any] = field(default_factory=dict)
    """Passed to the template, such as `enable_thinking`."""
    date: datetime.date | None = None
    """The day that the template takes for today."""
    stop_tokens: tuple[str, ...] = ()
    """What ends a turn, in place of what the template and the generation config say."""
    fields: dict[str, str] = field(default_factory=dict)
    """The column for each field that is not under its usual name."""
    prompt_only: bool = False
    """Give the prompt for the last assistant message, with that message's text as the `reference`."""
