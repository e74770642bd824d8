"""LangChain's `messages_to_dict`: the role is the `type`, and the rest is in `data`."""

from tokentint.render.chat.input.conversation import Item


def messages_of(item: Item, where: str) -> list[Item] | None:
    if "type" not in item or "role" in item or not isinstance(item.get("data"), dict):
        return None
    return [{"type": item["type"]} | item["data"]]
