"""Which render each assistant turn is trained in, and from where to where.

A turn is trained in the longest render that holds all of it, ends it with a stop token, and gives it the
context that inference would. Working back from the end, a turn that does not fit starts a new example:
the conversation up to and including that turn.
"""

import bisect
import os.path
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tokentint.core.notes import note
from tokentint.render.chat.input.messages import RowError
from tokentint.render.chat.profile import Dialect, is_thinking_tag
from tokentint.render.chat.traced_chat import Draft, Script
from tokentint.render.chat.tracing.sandbox import RefusedError
from tokentint.render.chat.tracing.trace import SLOT, Source, Trace

CONTRADICTED = note("prompt_contradicted")
NO_PROMPT = note("no_prompt")
DRESSED = note("only_last_answer_wrapped")

_CHECKED_IN_FULL = 16
"""This many turns, at the start, are always compared with their whole prompt."""


class Region(NamedTuple):
    """What the model generates for one message: positions in a draft's skeleton."""

    message: int
    start: int
    end: int


@dataclass
class Example:
    draft: Draft
    count: int
    """How many messages were rendered."""
    regions: list[Region] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    lost: list[Source] = field(default_factory=list)
    """What the template left out of the last turn, which therefore has no region."""


class _Opening(NamedTuple):
    start: int
    same_history: bool
    same_header: bool


def _same(trace: Trace, left: str, right: str) -> bool:
    """Whether two skeletons are one text with the same origins, though perhaps trimmed by other steps."""
    if left == right:
        return True
    if len(left) != len(right) or SLOT.split(left)[::2] != SLOT.split(right)[::2]:
        return False
    pairs = zip(SLOT.findall(left), SLOT.findall(right), strict=True)
    return all(trace.slots[a].source == trace.slots[b].source and trace.equal(a, b) for a, b in pairs)


def _parting(dialect: Dialect, header: str, gap: str) -> int:
    """How much of `gap`, the text before a turn's first word, the generation prompt accounts for."""
    at = len(os.path.commonprefix([header, gap]))  # noqa: RUF071
    if at == len(header):
        return at
    for text in (header, gap):
        for unit in re.finditer(dialect.control.pattern + r"|\w+", text):
            if unit.start() < at < unit.end():
                at = unit.start()
    # They may differ in how the last message ends, and agree again on the assistant's header.
    for token in dialect.control.finditer(header, at):
        again = gap.find(token[0], at)
        if again >= 0 and not is_thinking_tag(token[0]):
            return again + _parting(dialect, header[token.start() :], gap[again:])
    return at


class _Turns:
    def __init__(self, script: Script, dialect: Dialect) -> None:
        self.script, self.dialect = script, dialect
        self.answers = [at for at, message in enumerate(script.messages) if message.role == "assistant"]
        self.askers = [at for at, message in enumerate(script.messages) if message.role == "user"]
        self.rank = {at: rank for rank, at in enumerate(self.answers)}

    def render(self, chosen: list[int], prompt: bool = False) -> Draft | None:
        try:
            return self.script.draft(chosen, prompt) if chosen else None
        except RefusedError:
            return None

    def window(self, message: int) -> tuple[list[int], int]:
        """A short history for a turn, and the message from which it is the same as the real one."""
        since = self.answers[self.rank[message] - 2]
        asker = self.askers[bisect.bisect(self.askers, since) - 1]
        head = [*range(self.askers[0]), asker]
        return [*head, *range(since, message)], asker if asker == since - 1 else since

    def opening(self, prompt: Draft, draft: Draft, message: int, since: int | None = None) -> _Opening:
        first = draft.firsts[message]
        last, gap = prompt.after(len(prompt.slots) - 1), draft.after(first - 1)
        header = prompt.text[last:]
        agreed = _parting(self.dialect, header, draft.text[gap : draft.before(first)])
        same = self.same_start(prompt, last, draft, gap, since)
        return _Opening(gap + agreed, same, draft.text[gap : gap + agreed] == header)

    def same_start(self, one: Draft, end: int, other: Draft, other_end: int, since: int | None) -> bool:
        if since is None:
            return _same(self.script.trace, one.text[:end], other.text[:other_end])
        if since not in one.firsts or since not in other.firsts:
            return False
        left, right = one.before(one.firsts[since]), other.before(other.firsts[since])
        return _same(self.script.trace, self.preamble(one), self.preamble(other)) and _same(
            self.script.trace, one.text[left:end], other.text[right:other_end]
        )

    def preamble(self, draft: Draft) -> str:
        """All that precedes the first question."""
        return draft.text[
            : next((at for at, slot in draft.slots if slot.source.message >= self.askers[0]), 0)
        ]

    def ending(self, draft: Draft, message: int) -> int | None:
        """The end of the first stop token that follows all of a message, with nobody else's text before."""
        written = []
        for index in range(draft.firsts[message], len(draft.slots)):
            slot = draft.slots[index][1]
            if slot.source.message != message:
                break
            written.append(slot)
            stop = self.dialect.stop.search(draft.text, draft.after(index), draft.before(index + 1))
            if stop and not self.script.lost(message, written):
                return stop.end()
        return None

    def fit(self, example: Example, message: int, whole: bool) -> bool:
        """Train a turn in a render that goes on after it, if that is as good as in its own."""
        draft = example.draft
        end = self.ending(draft, message) if message in draft.firsts else None
        if end is None:
            return False
        history, since = (list(range(message)), None) if whole else self.window(message)
        prompt = self.render(history, prompt=True)
        if prompt is None:
            if not whole:
                return False
            example.notes.add(NO_PROMPT)
            example.regions.append(Region(message, draft.before(draft.firsts[message]), end))
            return True
        opening = self.opening(prompt, draft, message, since)
        if not (opening.same_history and opening.same_header):
            own = self.render([*history, message])
            if own is None or message not in own.firsts or not (whole or opening.same_history):
                return False
            if not self.same_start(
                own, self.opening(prompt, own, message).start, draft, opening.start, since
            ):
                return False
            example.notes.add(CONTRADICTED)
        elif self.dialect.dresses_last and self.script.messages[message + 1].role == "user":
            example.notes.add(DRESSED)
        example.regions.append(Region(message, opening.start, end))
        return True

    def own_example(self, message: int) -> Example:
        """The conversation through one turn, with that turn trained."""
        script, dialect = self.script, self.dialect
        draft = script.draft(range(message + 1), verify=True)
        example = Example(draft, message + 1)
        example.lost = script.lost(message, (slot for _, slot in draft.slots))
        if example.lost:
            return example  # Reported later, together with all else that is lost.
        end = self.ending(draft, message)
        if end is None:
            if any(slot.source.message != message for _, slot in draft.slots[draft.firsts[message] :]):
                raise RowError(
                    "mixed turn",
                    f"the chat template writes other text of the record inside {name_of(script, message)}, "
                    "before any stop token, so what the model generates cannot be told apart.",
                )
            draft.text += dialect.call_closer if script.messages[message].calls else dialect.closer
            end = len(draft.text)
        prompt = self.render(list(range(message)), prompt=True)
        if prompt is None:
            start = draft.before(draft.firsts[message])
            example.notes.add(NO_PROMPT)
        else:
            start, *same = self.opening(prompt, draft, message)
            example.notes.update(() if all(same) else [CONTRADICTED])
        example.regions.append(Region(message, start, end))
        return example

    def sampled(self, trained: list[int]) -> set[int]:
        """The turns of a long conversation that are compared with their whole prompt.

        They are the first, the last, ever fewer between, and those near a number in the template.
        """
        chosen = {*trained[:_CHECKED_IN_FULL], *trained[-3:]}
        chosen.update(trained[2**power] for power in range((len(trained) - 1).bit_length()))
        for number in self.script.template.numbers:
            for near in range(number - 2, number + 3):
                chosen.update((near, *self.answers[near : near + 1]) if near > _CHECKED_IN_FULL else ())
        return chosen


def name_of(script: Script, message: int) -> str:
    number = message + 1 - script.conversation.added
    return f"message {number} ({script.messages[message].role})" if number else "the system message"


def describe(script: Script, source: Source) -> str:
    if source.message < 0:
        return f"the definition of tool {source.number}"
    what = {
        "call": f"tool call {source.number + 1}",
        "arguments": f"the arguments of call {source.number + 1}",
    }
    return f"{what.get(source.kind, 'the ' + source.kind)} of {name_of(script, source.message)}"


def find_examples(script: Script, dialect: Dialect) -> list[Example]:
    """The examples of a conversation, shortest first, each with its trained regions in order."""
    turns, count = _Turns(script, dialect), len(script.messages)
    trained = [at for at in turns.answers if script.messages[at].use == "train"]
    if not trained:
        raise RowError("nothing to train", "the conversation has no assistant message that may be trained.")
    for at in trained:
        if not script.lost(at, ()):
            raise RowError("empty answer", f"{name_of(script, at)} is empty, so there is nothing to learn.")

    last, waiting = None, trained[:-1]
    if trained[-1] < count - 1 and turns.render(list(range(count))):
        last = Example(script.draft(range(count), verify=True), count)
        last = last if turns.fit(last, trained[-1], whole=True) else None
    examples = [last or turns.own_example(trained[-1])]

    # Rendering every prompt takes quadratic time. So while no turn misfits, most turns of a long
    # conversation are checked on their nearest history only. One misfit, and all are checked in full.
    if len(waiting) > _CHECKED_IN_FULL and turns.askers and turns.askers[0] < trained[2]:
        sampled, first = turns.sampled(trained), examples[0]
        trial = Example(first.draft, first.count, list(first.regions), set(first.notes))
        if all(turns.fit(trial, at, whole=at in sampled) for at in reversed(waiting)):
            examples, waiting = [trial], []
    for at in reversed(waiting):
        if not turns.fit(examples[-1], at, whole=True):
            examples.append(turns.own_example(at))
    for example in examples:
        example.regions.reverse()
    return examples[::-1]
