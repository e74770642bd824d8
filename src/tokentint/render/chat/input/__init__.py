"""A record, in any usual shape, becomes a conversation. Nothing here imports Jinja.

shapes         which columns hold the messages, the prompt, the answer and the tools
messages       one message: its role, content, reasoning and train flag
tools          tool calls and tool definitions
conversation   what they all produce
json_fields    values that were saved as JSON text
"""
