"""An independent judge of a rendered conversation, built on transformers' own rendering.

It knows nothing of tracing: every text in its conversations is a word that occurs nowhere else, so it
can find them by searching.
"""

import datetime
import functools
import json
import os.path
from unittest import mock

from tests.render.chat.helpers import DAY, NAMED, assistant, call, system, tool, user
from tokentint.core import spans

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "door_state",
            "description": "Zdefinition",
            "parameters": {
                "type": "object",
                "properties": {"door": {"type": "string", "description": "Which one."}},
                "required": ["door"],
            },
        },
    }
]


def _asks(number):
    return call("door_state", {"door": f"Zcall{number} é<b"}, id=f"call0000{number}")


def _answers(number):
    return tool(f"Ztool{number}", tool_call_id=f"call0000{number}", name="door_state")


_PLAIN = [user("Zuser1"), assistant("Zanswer1"), user("Zuser2"), assistant("Zanswer2")]
CONVERSATIONS = {
    "plain": {"messages": [*_PLAIN, user("Zuser3"), assistant("Zanswer3")]},
    "system": {"messages": [system("Zsystem"), *_PLAIN]},
    "padded": {"messages": [{**m, "content": f" \n{m['content']}\n\n "} for m in _PLAIN]},
    "reasoning": {
        "messages": [
            user("Zuser1"),
            assistant("Zanswer1", reasoning_content="Zthought1"),
            user("Zuser2"),
            assistant("Zanswer2", reasoning_content="Zthought2"),
        ]
    },
    "tool": {
        "tools": TOOLS,
        "messages": [
            user("Zuser1"),
            assistant("", tool_calls=[_asks(1)]),
            _answers(1),
            assistant("Zanswer1"),
            user("Zuser2"),
            assistant("Zanswer2"),
        ],
    },
    "parallel": {
        "tools": TOOLS,
        "messages": [
            user("Zuser1"),
            assistant("Zanswer1", reasoning_content="Zthought1", tool_calls=[_asks(1), _asks(2)]),
            _answers(1),
            _answers(2),
            assistant("Zanswer2", reasoning_content="Zthought2"),
        ],
    },
}


class _Clock(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(DAY.year, DAY.month, DAY.day)


@functools.cache
def _tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **NAMED)


def reference(source, messages, tools=None, prompt=False, **variables):
    with mock.patch("transformers.utils.chat_template_utils.datetime", _Clock):
        return _tokenizer().apply_chat_template(
            messages,
            tools=tools,
            chat_template=source,
            add_generation_prompt=prompt,
            tokenize=False,
            **variables,
        )


def tagged(source, messages, tools=None):
    """Each run of text inside `{% generation %}` tags."""
    from transformers.utils.chat_template_utils import render_jinja_template

    with mock.patch("transformers.utils.chat_template_utils.datetime", _Clock):
        (text,), (marks,) = render_jinja_template(
            [messages], tools=tools, chat_template=source, return_assistant_tokens_mask=True, **NAMED
        )
    runs = []
    for start, end in marks:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    return [text[start:end] for start, end in runs if start < end]


def words_of(message):
    """The unique words of a message, each with the role that its tokens should have."""
    found = {message["content"].strip(): message["role"], message.get("reasoning_content", ""): "reasoning"}
    for asked in message.get("tool_calls", ()):
        found[asked["function"]["arguments"]["door"].split()[0]] = "tool_call"
    return {word: role for word, role in found.items() if word}


def as_parts(messages):
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


def as_api(messages):
    """With arguments as JSON text, as OpenAI's API gives them."""
    messages = json.loads(json.dumps(messages))
    for asked in (asked for message in messages for asked in message.get("tool_calls", ())):
        asked["function"]["arguments"] = json.dumps(asked["function"]["arguments"], ensure_ascii=False)
    return messages


def judge(result, record, write, stops, reported):
    """Fail unless the examples are right. `write(messages, prompt)` is the reference's text."""
    messages = record["messages"]
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    turns = [(sequence, run) for sequence in result.sequences for run in sequence.runs(spans.GENERATED)]
    assert len(turns) == len(answers), "each assistant message is trained once"
    for at, (sequence, (start, end)) in zip(answers, turns, strict=True):
        trained, prompt = sequence.text[start:end], write(messages[:at], True)
        assert trained.endswith(stops)
        assert sum(trained.count(stop) for stop in stops) == 1
        for other, message in enumerate(messages):
            for word in words_of(message):
                assert (word in trained) == (other == at), word
        if sequence.text[:start] != prompt:
            assert reported, "the context differs from the inference prompt, in silence"
            agreed = os.path.commonprefix([prompt, sequence.text])  # noqa: RUF071
            assert "Zuser" not in trained
            assert start >= len(agreed) - len("</think>"), "what the prompt supplies is trained"
        if end == sequence.runs(spans.GENERATED)[-1][1]:
            own = write(messages[: at + 1], False)
            assert sequence.text in (own, *(own + stop for stop in stops if not own.endswith(stop)))
    assert [s.flagged(spans.FINAL) for s in result.sequences if s.runs(spans.FINAL)] == [[trained]]
    roles = {word: role for message in messages for word, role in words_of(message).items()}
    roles.update({"Zdefinition": "tool_definition"} if "tools" in record else {})
    for word, role in roles.items():
        holders = [piece for sequence in result.sequences for piece in sequence if word in piece.text]
        assert holders, f"{word} is lost"
        assert all(piece.role == role and piece.flags & spans.DATA for piece in holders), word
        assert sum(s.text.count(word) for s in result.sequences) == sum(p.text.count(word) for p in holders)
