"""Notes about what a chat template does to a conversation."""

SENTENCES = {
    "split_chat": "split into several examples, so that each turn has its inference prompt: the template "
    "changes earlier turns, as by removing their reasoning",
    "later_messages_left_out": "messages after the last trained turn are left out",
    "history_shortened": "the template leaves out part of an untrained answer once it is history, as at "
    "inference",
    "prompt_contradicted": "the template writes a turn otherwise than its generation prompt; trained from "
    "where they part",
    "no_prompt": "the template has no prompt for an assistant message; trained from its first word",
    "only_last_answer_wrapped": "earlier answers are trained without the text that the template adds only to "
    "the last, such as an empty think block; their prompts are those of inference",
}
