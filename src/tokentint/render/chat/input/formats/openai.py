"""What OpenAI's Chat Completions API answers, alone or as a line of a batch's output."""

from tokentint.render.chat.input.conversation import Item
from tokentint.render.chat.input.json_fields import inside


def messages_of(item: Item, where: str) -> list[Item] | None:
    message = inside(item.get("body", item), "choices", 0, "message")
    return [message] if isinstance(message, dict) else None
