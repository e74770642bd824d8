"""Which render each assistant turn is trained in, and from where to where.

A turn is trained in the longest render that holds all of it, ends it with a stop token, and gives it the
context that inference would. Working back from the end, a turn for which that fails starts a new example:
the conversation up to and including that turn.
"""

import bisect
import os.path
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokentint.core.notes import note
from tokentint.render.chat.input.conversation import RowError
from tokentint.render.chat.profile import TemplateProfile, is_thinking_tag
from tokentint.render.chat.traced_chat import TemplateOutput, TracedChat, Written
from tokentint.render.chat.tracing.sandbox import RefusedError
from tokentint.render.chat.tracing.trace import HOLE, Origin, Trace

_CHECKED_IN_FULL = 16
"""This many turns, at the start, are always compared with their whole prompt."""


class Region(NamedTuple):
    """What the model generates for one message, as positions in an output's skeleton."""

    message: int
    start: int
    end: int


@dataclass
class ChatExample:
    """One render of a conversation's first `count` messages, and the turns that are trained in it."""

    output: TemplateOutput
    count: int
    regions: list[Region] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    lost: list[Origin] = field(default_factory=list)
    """What the template left out of the last turn, which therefore has no region."""


class _TurnStart(NamedTuple):
    """Where a turn starts in an output, and how the text before it compares with its inference prompt."""

    position: int
    same_history: bool
    """The two agree through the text of the last message before the turn."""
    same_header: bool
    """They agree on the template's text between that message and the turn."""


def find_examples(chat: TracedChat, profile: TemplateProfile) -> list[ChatExample]:
    """The examples of a conversation, shortest first, each with its trained regions in order."""
    trained = [at for at, message in enumerate(chat.messages) if message.is_trained]
    if not trained:
        raise RowError("nothing to train", "the conversation has no assistant message that may be trained.")
    for at in filter(chat.is_empty, trained):
        raise RowError("empty answer", f"{chat.name_of(at)} is empty, so there is nothing to learn.")

    finder = _TurnFinder(chat, profile)
    examples = [finder.longest_example(trained[-1])]
    if complete := finder.with_all_turns_by_sampling(examples[0], trained):
        examples = [complete]
    else:
        for at in reversed(trained[:-1]):
            if not finder.add_turn(examples[-1], at):
                examples.append(finder.example_ending_with(at))
    for example in examples:
        example.regions.reverse()
    return examples[::-1]


def find_stop(chat: TracedChat, profile: TemplateProfile, output: TemplateOutput, message: int) -> int | None:
    """The end of the first stop token that follows all of a message, with nobody else's text before."""
    first = output.first_hole[message]
    for index in range(first, output.last_hole(message) + 1):
        stop = profile.stop.search(output.text, output.after(index), output.before(index + 1))
        if stop and not chat.lost(message, Written(hole for _, hole in output.holes[first : index + 1])):
            return stop.end()
    return None


class _TurnFinder:
    """Locates turns by comparing renders. A `message` is always an index into `chat.messages`."""

    def __init__(self, chat: TracedChat, profile: TemplateProfile) -> None:
        self.chat, self.profile = chat, profile
        self.answers = [at for at, message in enumerate(chat.messages) if message.role == "assistant"]
        self.questions = [at for at, message in enumerate(chat.messages) if message.role == "user"]

    def longest_example(self, last_trained: int) -> ChatExample:
        """The example for the last trained turn. Later messages stay as context, unless they change it."""
        count = len(self.chat.messages)
        if last_trained < count - 1 and self._try_render(range(count)):
            example = ChatExample(self.chat.render(range(count), verify=True), count)
            if self.add_turn(example, last_trained):
                return example
        return self.example_ending_with(last_trained)

    def example_ending_with(self, message: int) -> ChatExample:
        """The conversation through one turn, with that turn trained."""
        chat, profile = self.chat, self.profile
        output = chat.render(range(message + 1), verify=True)
        example = ChatExample(output, message + 1, lost=chat.lost(message, output.written))
        if example.lost:
            return example  # Reported later, together with all else that is lost.
        if message not in output.first_hole:  # It is only a separator, such as `</think>`.
            raise RowError("empty answer", f"the chat template writes nothing of {chat.name_of(message)}.")
        end = find_stop(chat, profile, output, message)
        if end is None:
            if output.last_hole(message) < len(output.holes) - 1:
                raise RowError(
                    "mixed turn",
                    f"the chat template writes other text of the record inside {chat.name_of(message)}, "
                    "before any stop token, so what the model generates cannot be told apart.",
                )
            output.text += profile.call_stop if chat.messages[message].calls else profile.answer_stop
            end = len(output.text)
        prompt = self._try_render(range(message), prompt=True)
        if prompt is None:
            start = output.start_of(message)
            example.notes.add(note("no_prompt"))
        else:
            start, same_history, same_header = self._turn_start(prompt, output, message)
            if not (same_history and same_header):
                example.notes.add(note("prompt_contradicted"))
        example.regions.append(Region(message, start, end))
        return example

    def add_turn(self, example: ChatExample, message: int, in_full: bool = True) -> bool:
        """Train an earlier turn in `example` too, if possible. Say whether it was.

        All of the turn must be there, with a stop token. And the text before it must be its inference
        prompt, or at least the same as in an example that ends with this turn, which would be no better.
        Without `in_full`, only the recent history is compared.
        """
        output = example.output
        end = find_stop(self.chat, self.profile, output, message) if message in output.first_hole else None
        if end is None:
            return False
        history, since = (list(range(message)), None) if in_full else self._recent_history(message)
        prompt = self._try_render(history, prompt=True)
        if prompt is None:
            if in_full:
                example.notes.add(note("no_prompt"))
                example.regions.append(Region(message, output.start_of(message), end))
            return in_full
        start, same_history, same_header = self._turn_start(prompt, output, message, since)
        if not (same_history and same_header):
            as_last = self._try_render([*history, message])
            if as_last is None or message not in as_last.first_hole or not (in_full or same_history):
                return False
            start_as_last = self._turn_start(prompt, as_last, message).position
            if not self._same_up_to(as_last, start_as_last, output, start, since):
                return False
            example.notes.add(note("prompt_contradicted"))
        elif self.profile.wraps_only_last_answer and self.chat.messages[message + 1].role == "user":
            example.notes.add(note("only_last_answer_wrapped"))
        example.regions.append(Region(message, start, end))
        return True

    def with_all_turns_by_sampling(self, example: ChatExample, trained: list[int]) -> ChatExample | None:
        """A long conversation's one example; None if it is short, or if any turn cannot be added.

        Rendering every prompt takes quadratic time. So only some turns are compared with their whole prompt:
        the first, the last, ever fewer between, and those near a number that is written in the template.
        """
        if len(trained) <= _CHECKED_IN_FULL + 1 or not self.questions or self.questions[0] >= trained[2]:
            return None
        sampled = {*trained[:_CHECKED_IN_FULL], *trained[-3:]}
        sampled.update(trained[2**power] for power in range((len(trained) - 1).bit_length()))
        for number in self.chat.template.numbers:
            for near in range(max(number - 2, _CHECKED_IN_FULL + 1), number + 3):
                sampled.update((near, *self.answers[near : near + 1]))  # It may count messages or answers.
        trial = ChatExample(example.output, example.count, list(example.regions), set(example.notes))
        all_added = all(self.add_turn(trial, at, in_full=at in sampled) for at in reversed(trained[:-1]))
        return trial if all_added else None

    def _try_render(self, messages: Sequence[int], prompt: bool = False) -> TemplateOutput | None:
        try:
            return self.chat.render(messages, prompt) if messages else None
        except RefusedError:
            return None

    def _recent_history(self, message: int) -> tuple[list[int], int]:
        """A short history for a turn, and the message from which it is the same as the real one.

        For message 20 of system, user, assistant, user and so on, that is `[0, 15, 16, 17, 18, 19], 15`.
        """
        answer = self.answers[bisect.bisect_left(self.answers, message) - 2]
        question = self.questions[bisect.bisect(self.questions, answer) - 1]
        history = [*range(self.questions[0]), question, *range(answer, message)]
        return history, question if question == answer - 1 else answer

    def _turn_start(
        self, prompt: TemplateOutput, output: TemplateOutput, message: int, since: int | None = None
    ) -> _TurnStart:
        prompt_header_start = prompt.after(len(prompt.holes) - 1)
        prompt_header = prompt.text[prompt_header_start:]
        header_start = output.after(output.first_hole[message] - 1)
        header = output.text[header_start : output.start_of(message)]
        length = _prompted_length(self.profile.control, prompt_header, header)
        same_history = self._same_up_to(prompt, prompt_header_start, output, header_start, since)
        return _TurnStart(header_start + length, same_history, header[:length] == prompt_header)

    def _same_up_to(
        self, one: TemplateOutput, end: int, other: TemplateOutput, other_end: int, since: int | None
    ) -> bool:
        """Whether two outputs start alike. With `since`, earlier exchanges than that message are ignored."""
        trace = self.chat.trace
        if since is None:
            return _same(trace, one.text[:end], other.text[:other_end])
        if since not in one.first_hole or since not in other.first_hole:
            return False
        left, right = one.text[one.start_of(since) : end], other.text[other.start_of(since) : other_end]
        return _same(trace, self._preamble(one), self._preamble(other)) and _same(trace, left, right)

    def _preamble(self, output: TemplateOutput) -> str:
        """All that precedes the first question."""
        end = next((at for at, hole in output.holes if hole.origin.message >= self.questions[0]), 0)
        return output.text[:end]


def _same(trace: Trace, left: str, right: str) -> bool:
    """Whether two skeletons are one text with the same origins, though perhaps trimmed by other steps."""
    if left == right:
        return True
    if len(left) != len(right) or HOLE.split(left)[::2] != HOLE.split(right)[::2]:
        return False
    pairs = zip(HOLE.findall(left), HOLE.findall(right), strict=True)
    return all(trace.holes[a].origin == trace.holes[b].origin and trace.equal(a, b) for a, b in pairs)


def _prompted_length(control: re.Pattern[str], prompt_header: str, header: str) -> int:
    """How much of `header`, the template's text before a turn's first word, the generation prompt gives.

    The model generates the rest. The boundary is never inside a word or a token that `control` finds.

    >>> control = re.compile("<[a-z/]+>")
    >>> _prompted_length(control, "<bot>", "<bot><think>"), _prompted_length(control, "<bot><a>", "<bot><b>")
    (5, 5)
    """
    at = len(os.path.commonprefix([prompt_header, header]))  # noqa: RUF071
    if at == len(prompt_header):
        return at
    for text in (prompt_header, header):
        for unit in re.finditer(control.pattern + r"|\w+", text):
            if unit.start() < at < unit.end():
                at = unit.start()
    # They may differ in how the last message ends, and agree again on the assistant's header.
    for token in control.finditer(prompt_header, at):
        again = header.find(token[0], at)
        if again >= 0 and not is_thinking_tag(token[0]):
            return again + _prompted_length(control, prompt_header[token.start() :], header[again:])
    return at
