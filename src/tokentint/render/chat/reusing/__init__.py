"""One render serves many conversations.

cache      renders a conversation, or reuses the result for one of the same shape
together   lays out the pieces of many plain chats at once
"""
