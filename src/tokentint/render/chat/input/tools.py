"""Tool calls and tool definitions in the many ways that people write them, brought to one form."""

from typing import Any

from tokentint.render.chat.input.conversation import RowError
from tokentint.render.chat.input.json_fields import dump_json, kind_of, load_json


def parse_calls(value: Any, where: str) -> list[Any]:
    """Tool calls in OpenAI's form, but with objects for arguments.

    >>> parse_calls('{"name": "add", "args": {"a": 1}}', "message 2")
    [{'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 1}}}]
    """
    value = load_json(value, f"the tool call in {where}")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function: Any = (call.get("function") or call) if isinstance(call, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not name or not isinstance(name, str):
            raise RowError("bad tool call", f'a tool call in {where} has no "name".')
        keys = ("arguments", "parameters", "input", "args")
        arguments: Any = next((function[key] for key in keys if function.get(key) not in (None, "")), {})
        for _ in range(2):  # Some exports encode them twice.
            arguments = load_json(arguments, f'"arguments" of the tool call in {where}')
        if not isinstance(arguments, dict):
            message = f"the arguments in {where} are {kind_of(arguments)}, and should be an object."
            raise RowError("bad tool call", message)
        call_id = {"id": call["id"]} if call.get("id") is not None else {}
        calls.append({**call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def parse_tools(value: Any, column: str) -> str:
    """Tool definitions as JSON, each in OpenAI's wrapper; or nothing, if there are none."""
    tools = load_json(value, f'"{column}"') if not isinstance(value, str) or value.strip() else None
    if not tools:
        return ""
    listed = tools if isinstance(tools, list) else [tools]
    tools = [load_json(tool, f'a tool in "{column}"') for tool in listed]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("wrong type", f'"{column}" should be a list of objects, one for each tool.')
    wrapped = [{"type": "function", "function": t} if "name" in t and "type" not in t else t for t in tools]
    return dump_json(wrapped, f'"{column}"')
