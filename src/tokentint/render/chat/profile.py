"""What a template wants and how it ends a turn, learnt by rendering small made-up conversations."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokentint.core.pieces import TokenizerFacts
from tokentint.errors import RecipeError, TokenizerError
from tokentint.render.chat.input.messages import Conversation, parse_messages
from tokentint.render.chat.traced_chat import Draft, Form, Null, Script, Written
from tokentint.render.chat.tracing.sandbox import RefusedError, compile_template
from tokentint.render.chat.tracing.trace import UntraceableError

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
    script = Script(
        form, Conversation(tuple(parsed), texts, json.dumps(TOOLS) if tools or form.needs_tools else "")
    )
    try:
        draft = script.draft(range(len(parsed)), prompt)
    except (RefusedError, UntraceableError):
        return None
    return None if script.lost(len(parsed) - 1, Written(slot for _, slot in draft.slots)) else draft


def _tail(draft: Draft | None, message: int) -> str:
    """The template's text between a message and the next that is written, or the end."""
    if draft is None or message not in draft.firsts:
        return ""
    index, has_arguments = draft.firsts[message], False
    for _, slot in draft.slots[index:]:
        # A name after the arguments is in the header of the result.
        if slot.source.message != message or (has_arguments and slot.source.kind == "call"):
            break
        has_arguments |= slot.source.kind == "arguments"
        index += 1
    return draft.text[draft.after(index - 1) : draft.before(index)]


def _lead(draft: Draft | None, message: int) -> str:
    if draft is None or message not in draft.firsts:
        return ""
    return draft.text[draft.after(draft.firsts[message] - 1) : draft.before(draft.firsts[message])]


def _written(draft: Draft | None, message: int) -> str:
    """The text from the end of the message before `message`."""
    return draft.trace.fill(draft.text[draft.after(draft.firsts[message] - 1) :]) if draft else ""


def _writes_an_exchange(form: Form) -> bool:
    """A template that expects text may print a list of parts as it is, which keeps every word."""
    drafts = (_probe(form, [*start, ANSWER]) for start in ([QUESTION], [SYSTEM, QUESTION]))
    printed = re.compile("""["']type["']: ?["']text["']""")
    return any(draft and not (form.parts and printed.search(draft.text)) for draft in drafts)


def _find_form(form: Form) -> Form:
    trials = (replace(form, needs_tools=t, parts=p) for t, p in itertools.product((False, True), repeat=2))
    form = next(filter(_writes_an_exchange, trials), form)
    nulls: tuple[Null, ...] = ("absent", "empty", "none")
    for as_text, null in itertools.product((False, True), nulls):
        trial = replace(form, text_arguments=as_text, null_content=null)
        written = _written(_probe(trial, [QUESTION, CALL], tools=True), 1)
        # A template that expects text prints an object as Python does, and a null as a word.
        if written and "{'city': 'Oslo'}" not in written and "None" not in written:
            takes_empty = _probe(trial, [QUESTION, {**CALL, "content": ""}], tools=True)
            form = replace(trial, empty_as_null=not takes_empty)
            break
    else:
        # It knows no tool calls. Let it write such a message, so that the error says what is left out.
        form = replace(form, null_content="empty")
    thinking = [QUESTION, {**ANSWER, "reasoning_content": THOUGHT}]
    if not _probe(form, thinking):
        written = _written(_probe(replace(form, reasoning="part"), thinking), 1)
        if not written or re.search("""["']type["']""", written):  # It may merely print the part.
            return form
        form = replace(form, reasoning="part")
    inline = _probe(form, [QUESTION, {**ANSWER, "content": f"<think>\n{THOUGHT}\n</think>\n\nYes."}])
    return replace(form, keep_inline="</think>" in form.source and _written(inline, 1).count("</think>") == 1)


class _Study:
    """A template's own text around the messages of the made-up conversations."""

    def __init__(self, form: Form, facts: TokenizerFacts) -> None:
        start = [QUESTION] if _probe(form, [QUESTION, ANSWER]) else [SYSTEM, QUESTION]
        one, two = _probe(form, [*start, ANSWER]), _probe(form, [*start, ANSWER, *FOLLOW_UP])
        if one is None:
            raise _unusable(form)
        at = len(start)
        called = _probe(form, [*start, CALL, RESULT], prompt=True, tools=True)
        twice = _probe(form, [*start, {**CALL, "tool_calls": [_CALL, _CALL]}], tools=True)
        instructed = _probe(form, [SYSTEM, QUESTION, ANSWER])
        self.prompt = _tail(_probe(form, start, prompt=True), at - 1)
        self.has_prompt = self.prompt != _tail(_probe(form, start), at - 1)
        self.before_last, self.after_last = _lead(one, at), _tail(one, at)
        self.before_past, self.after_past = _lead(two or one, at), _tail(two, at)
        self.around_system = _lead(instructed, 0) + "\n" + _tail(instructed, 0)
        self.after_last_call = _tail(_probe(form, [*start, CALL], tools=True), at)
        self.after_spoken_call = _tail(_probe(form, [*start, {**ANSWER, **CALL}], tools=True), at)
        self.after_past_call, self.after_result = _tail(called, at), _tail(called, at + 1)
        self.between_calls = twice.text[twice.before(twice.firsts[at]) : twice.slots[-1][0]] if twice else ""

        texts = [form.source, *facts.named.values(), *(d.text for d in (one, two, called, instructed) if d)]
        written = "\n".join(texts)
        self.tokens = tuple(token for token in facts.added if token.strip() and token in written)
        self.controls: Callable[[str], list[str]] = _any_of(self.tokens, _TAG).findall
        self.known = [*facts.generation_stops, *filter(None, [facts.named.get("eos_token")])]

    def _pick(self, found: list[str], last: bool) -> str | None:
        """The token that most likely stops a turn. One that the tokenizer has is preferred."""
        real = [token for token in found if token in self.tokens] or found
        return next((token for token in real if token in self.known), real[-last] if real else None)

    def closers(self) -> tuple[str | None, str | None]:
        """The token that stops an answer, and the one that stops tool calls if that is another."""
        last, past = self.controls(self.after_last), self.controls(self.after_past)
        after_call = self.controls(self.after_last_call)
        # What follows the last answer only, such as a further EOS, is not the turn's. Without a
        # generation prompt, even what both have may end in the next header.
        shared = [
            one for one, _ in itertools.takewhile(lambda p: p[0] == p[1], zip(last, past, strict=False))
        ]
        headers = set(self.controls(self.prompt)[1:]) - {*self.known, *shared[:1]}
        shared = [token for token in shared if token not in headers]
        closer = self._pick(shared, last=self.has_prompt) or self._pick(last, last=False)
        if closer is None:
            # Nothing closes an answer, so the model stops on the header of the next message.
            if not past or not (past[0] in self.tokens or "|" in past[0]):
                return next(iter(self.known), None), None
            return past[0], next(iter(self.controls(self.after_past_call)[len(after_call) :]), None)
        if any(token in self.after_last_call + self.after_spoken_call for token in [closer, *self.known]):
            return closer, None
        # A token that also stands between two calls ends a call, not the turn.
        return closer, next((token for token in after_call[-1:] if token not in self.between_calls), None)

    def markers(self) -> set[str]:
        """The tokens that open or close a message. Plain tags around a tool's result are not among them."""
        headers = (self.around_system, self.prompt, self.before_past, self.after_past, self.after_last)
        results = self.controls(self.after_past_call + "\n" + self.after_result)
        found = self.controls("\n".join(headers)) + [t for t in results if not re.fullmatch(r"</?\w+>", t)]
        return {token for token in found if not is_thinking_tag(token)}


def learn(
    source: str, facts: TokenizerFacts, variables: dict[str, Any], date: datetime.date, stops: tuple[str, ...]
) -> Dialect:
    """Study a template. `stops`, if any, are the user's and replace those found."""
    form = _find_form(Form(source, {**facts.named, **variables}, date))
    study = _Study(form, facts)
    closer, call_closer = study.closers()
    if stops:
        closer = closer if closer is not None and closer in stops else stops[0]
        call_closer = call_closer if call_closer in stops else None
    elif closer is None:
        raise TokenizerError(
            "The chat template does not end the assistant's turn, and the tokenizer has no EOS token. "
            "Name the token that ends a turn with --eos-token or --stop-token."
        )
    else:
        after_call = "" if closer in study.after_last_call else study.after_last_call
        others = [token for token in study.known if token in facts.generation_stops or token in after_call]
        stops = tuple(dict.fromkeys([closer, call_closer or closer, *others]))
    warnings = [
        f"A turn ends with {stop}, which this tokenizer does not have as a token. It is trained as "
        "ordinary text, so stop generation on that string, or use the chat template's own tokenizer."
        for stop in dict.fromkeys([closer, call_closer or closer])
        if stop not in facts.added
    ]
    for name in ("bos_token", "eos_token"):
        if name not in form.variables and name in compile_template(source).names:
            warnings.append(
                f"The chat template writes {name}, which this tokenizer does not name, so it is left out. "
                f"Name it with --{name.replace('_', '-')}."
            )
    if not study.has_prompt and study.before_last.removeprefix(study.prompt).strip():
        warnings.append(
            "The chat template has no generation prompt, so the assistant's header is trained: "
            "at inference the model must write it."
        )
    if study.prompt.endswith(" "):
        warnings.append(
            "The chat template's generation prompt ends in a space. Most tokenizers join one to the next "
            "word, so each answer starts with unusual tokens, which it will not have as history. "
            "Remove the space from the generation prompt alone."
        )
    return Dialect(
        form,
        study.tokens,
        closer,
        call_closer or closer,
        stops,
        frozenset(token for token in (*study.markers(), *stops) if token in facts.added),
        dresses_last=study.before_past != study.before_last,
        warnings=tuple(warnings),
    )


def _unusable(form: Form) -> RecipeError:
    messages, texts = parse_messages([QUESTION, ANSWER], "", ())
    try:
        Script(form, Conversation(tuple(messages), texts)).draft(range(2))
        cause = "it leaves out the answer, wholly or in part."
    except (RefusedError, UntraceableError) as error:
        cause = str(error)
    unset = [name for name in ("bos_token", "eos_token") if name in cause and name not in form.variables]
    advice = f"Name it with --{unset[0].replace('_', '-')}." if unset else ""
    return RecipeError(
        f"The chat template cannot render a question and its answer: {cause}\n"
        + (advice or "Give it what it needs with --var NAME=VALUE, or pass another with --chat-template.")
    )
