"""`to="messages"`: a store's examples as text again, in OpenAI's shape.

Tokens do not give the records back, so `rereading` opens the store's source again. `chat_rows` and
`recipe_rows` turn its records into rows, and `lines` writes those of the chosen examples, in their order.
"""
