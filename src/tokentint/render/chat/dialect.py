"""What a template wants and how it ends a turn, learnt by rendering small made-up conversations."""

import datetime
import itertools
import json
import os.path
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokentint.errors import RecipeError, TokenizerError
from tokentint.pieces import TokenizerFacts
from tokentint.render.chat.messages import Conversation, parse_messages
from tokentint.render.chat.sandbox import RefusedError, compile_template
from tokentint.render.chat.script import Draft, Form, Script, Written
from tokentint.render.chat.trace import UntraceableError

SYSTEM = {"role": "system", "content": "Answer in a few words."}
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
ANSWER = {"role": "assistant", "content": "It is raining."}
FOLLOW_UP = [
    {"role": "user", "content": "Do I need a coat?"},
    {"role": "assistant", "content": "Yes, take one."},
]
THOUGHT = "Oslo is often wet."
_CALL = {"id": "call00001", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALL = {"role": "assistant", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "rain, 9 C"}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_TOOL = {"name": "weather", "description": "The weather now.", "parameters": {**_CITY, "required": ["city"]}}
TOOLS = [{"type": "function", "function": _TOOL}]

_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    form: Form
    tokens: tuple[str, ...]
    """The added tokens that the template writes."""
    closer: str
    """The stop token that the template gives an answer, and that is added where it gives none."""
    call_closer: str
    """The same after tool calls."""
    stops: tuple[str, ...]
    markers: frozenset[str]
    dresses_last: bool
    """The last answer starts otherwise than earlier ones: it may get an empty think block."""
    warnings: tuple[str, ...]

    @cached_property
    def control(self) -> re.Pattern[str]:
        """Finds added tokens, and what looks like one, in the template's own text."""
        return _any_of(self.tokens, _TAG)

    @cached_property
    def stop(self) -> re.Pattern[str]:
        return _any_of(self.stops)


def _any_of(texts: Iterable[str], *patterns: str) -> re.Pattern[str]:
    return re.compile("|".join([*map(re.escape, sorted(texts, key=len, reverse=True)), *patterns]))


def is_thinking_tag(token: str) -> bool:
    return bool(_THINKING.search(token))


def _probe(form: Form, messages: list[Any], prompt: bool = False, tools: bool = False) -> Draft | None:
    """The render of some messages, unless the template refuses them or loses part of the last."""
    parsed, texts = parse_messages(messages, "", compile_template(form.source).words)
    script = Script(form, Conversation(tuple(parsed), texts, json.dumps(TOOLS) if tools else ""))
    try:
        draft = script.draft(range(len(parsed)), prompt)
    except (RefusedError, UntraceableError):
        return None
    return None if script.lost(len(parsed) - 1, Written(slot for _, slot in draft.slots)) else draft


def _tail(draft: Draft | None, message: int) -> str:
    """The template's text between a message and the next that is written, or the end."""
    if draft is None or message not in draft.firsts:
        return ""
    index, seen = draft.firsts[message], set()
    while index < len(draft.slots) and draft.slots[index][1].source.message == message:
        seen.add(draft.slots[index][1].source)
        index += 1
        if index < len(draft.slots) and draft.slots[index][1].source.kind == "call":
            if draft.slots[index][1].source in seen and any(source.kind == "arguments" for source in seen):
                break  # The header of the result names the call again.
    return draft.text[draft.after(index - 1) : draft.before(index)]


def _lead(draft: Draft | None, message: int) -> str:
    if draft is None or message not in draft.firsts:
        return ""
    return draft.text[draft.after(draft.firsts[message] - 1) : draft.before(draft.firsts[message])]


def _find_form(form: Form) -> Form:
    if not _probe(form, [QUESTION, ANSWER]) and _probe(replace(form, parts=True), [QUESTION, ANSWER]):
        form = replace(form, parts=True)
    for as_text, null in itertools.product((False, True), ("absent", "empty", "none")):
        trial = replace(form, text_arguments=as_text, null_content=null)  # type: ignore[arg-type]
        draft = _probe(trial, [QUESTION, CALL], tools=True)
        # A template that expects text would print an object as Python does, and a null as a word.
        if draft and not re.search(
            r"\{'city': 'Oslo'\}|None", draft.trace.fill(draft.text[draft.after(0) :])[-200:]
        ):
            form = replace(
                trial, empty_as_null=not _probe(trial, [QUESTION, {**CALL, "content": ""}], tools=True)
            )
            break
    thinking = [QUESTION, {**ANSWER, "reasoning_content": THOUGHT}]
    if not _probe(form, thinking):
        if "thinking" not in form.source or not _probe(replace(form, reasoning="part"), thinking):
            return form
        form = replace(form, reasoning="part")
    inline = _probe(form, [QUESTION, {**ANSWER, "content": f"<think>\n{THOUGHT}\n</think>\n\nYes."}])
    written = _lead(inline, 1) + inline.text[inline.before(inline.firsts[1]) :] if inline else ""
    return replace(form, keep_inline="</think>" in form.source and written.count("</think>") == 1)


def learn(
    source: str, facts: TokenizerFacts, variables: dict[str, Any], date: datetime.date, stops: tuple[str, ...]
) -> Dialect:
    """Study a template. `stops`, if any, are the user's and replace those found."""
    form = _find_form(Form(source, {**facts.named, **variables}, date))
    system = [SYSTEM] if not _probe(form, [QUESTION, ANSWER]) else []
    one, two = (
        _probe(form, [*system, QUESTION, ANSWER]),
        _probe(form, [*system, QUESTION, ANSWER, *FOLLOW_UP]),
    )
    if one is None:
        raise _unusable(form)
    first = len(system)
    calling = _probe(form, [*system, QUESTION, CALL], tools=True)
    called = _probe(form, [*system, QUESTION, CALL, RESULT], prompt=True, tools=True)
    twice = _probe(form, [*system, QUESTION, {**CALL, "tool_calls": [_CALL, _CALL]}], tools=True)
    asked = [_probe(form, [*system, QUESTION], prompt) for prompt in (False, True)]
    instructed = _probe(form, [SYSTEM, QUESTION, ANSWER])

    texts = [source, *facts.named.values(), *(d.text for d in (one, two, called, instructed) if d)]
    written = "\n".join(texts)
    tokens = tuple(token for token in facts.added if token in written and not token.isspace())
    control = _any_of(tokens, _TAG)
    known = [*facts.generation_stops, *filter(None, [facts.named.get("eos_token")])]
    has_prompt = _tail(asked[0], first) != _tail(asked[1], first)

    def pick(text: str, last: bool) -> str | None:
        """The token in `text` that most likely stops a turn. One that the tokenizer has is preferred."""
        found: list[str] = control.findall(text)
        real = [token for token in found if token in facts.added] or found
        return next((t for t in real if t in known), real[-1 if last else 0] if real else None)

    ending, between = _tail(one, first + 1), _tail(two, first + 1)
    shared = "".join(os.path.commonprefix([control.findall(ending), control.findall(between)]))
    closer = pick(shared, last=has_prompt) or pick(ending, last=False)
    call_ending, call_closer = _tail(calling, first + 1), None
    if closer is None:
        # Nothing closes an answer, so the model stops on the header of the next message.
        closer = next((t for t in control.findall(between)[:1] if t in facts.added or "|" in t), None)
        after_call = control.findall(_tail(called, first + 1))[len(control.findall(call_ending)) :]
        call_closer = after_call[0] if closer and after_call else None
    elif calling and not any(token in call_ending for token in [closer, *known]):
        # A token that also stands between two calls ends a call, not the turn.
        inner = twice.text[twice.before(twice.firsts[first + 1]) : twice.slots[-1][0]] if twice else ""
        call_closer = next((t for t in control.findall(call_ending)[-1:] if t not in inner), None)
    closer = closer or next(iter(known), None)
    if stops:
        closer = closer if closer in stops else stops[0]
        call_closer = call_closer if call_closer in stops else None
    elif closer is None:
        raise TokenizerError(
            "The chat template does not end the assistant's turn, and the tokenizer has no EOS token. "
            "Name the token that ends a turn with --eos-token or --stop-token."
        )
    else:
        seen = [t for t in known if t in facts.generation_stops or t in call_ending]
        stops = tuple(dict.fromkeys([closer, call_closer or closer, *seen]))

    headers = [_lead(instructed, 0), _tail(instructed, 0), _tail(two or one, first), between, ending]
    headers.append(_tail(asked[1], first))
    markers = {t for t in control.findall("\n".join(headers)) if not is_thinking_tag(t)}
    around_result = control.findall(_tail(called, first + 1) + _tail(called, first + 2))
    markers |= {t for t in around_result if not re.fullmatch(r"</?\w+>", t) and not is_thinking_tag(t)}
    warnings = [
        f"The chat template ends a turn with {stop}, which this tokenizer does not have as a token. It is "
        "trained as ordinary text, so stop generation on that string, or use the template's own tokenizer."
        for stop in dict.fromkeys([closer, call_closer or closer])
        if stop not in facts.added
    ]
    if not has_prompt and _lead(one, first + 1).removeprefix(_tail(asked[1], first)).strip():
        warnings.append(
            "The chat template has no generation prompt, so the assistant's header is trained: "
            "at inference the model must write it."
        )
    return Dialect(
        form,
        tokens,
        closer,
        call_closer or closer,
        stops,
        frozenset(token for token in (*markers, *stops) if token in facts.added),
        dresses_last=two is not None and _lead(two, first + 1) != _lead(one, first + 1),
        warnings=tuple(warnings),
    )


def _unusable(form: Form) -> RecipeError:
    messages, texts = parse_messages([QUESTION, ANSWER], "", ())
    try:
        Script(form, Conversation(tuple(messages), texts)).draft(range(2))
        cause = "it leaves out the answer."
    except (RefusedError, UntraceableError) as error:
        cause = str(error)
    unset = [name for name in ("bos_token", "eos_token") if name in cause and name not in form.variables]
    advice = f"Name it with --{unset[0].replace('_', '-')}." if unset else ""
    return RecipeError(
        f"The chat template cannot render a question and its answer: {cause}\n"
        + (advice or "Give it what it needs with --var NAME=VALUE, or pass another with --chat-template.")
    )
