"""How a turn follows its inference prompt, where the finished conversation writes it otherwise.

A *header* is the template's text between the last word before a turn and the turn's first word. The prompt
has one and the finished turn has one. With `T` for reasoning and `A` for the answer:

    prompt            finished turn       example
    <bot>             <bot><think>T...    the prompt, then `<think>T...`
    <bot><think>      <bot>A              the prompt, then `T</think>A`, or `</think>A` without reasoning
    <bot></think>     <bot>A              the prompt, then `A`
    <bot>             <call>...           the prompt, then `<call>...`, if a first call starts so
    <bot>Reasoning:   <bot>T...           the prompt, then `T...`
    <bot></think>     <bot><think>T...    the finished turn, with a note that names the variable to set
"""

import os.path
import re
from typing import NamedTuple

from tokentint.core.notes import note
from tokentint.render.chat.adapting.switches import Switch, Switches
from tokentint.render.chat.profile import TemplateProfile, is_about_thinking
from tokentint.wording import option


class Joint(NamedTuple):
    """The header of a turn in its example."""

    prompted: str
    generated: str
    notes: tuple[str, ...] = ()


def shared_lengths(control: re.Pattern[str], prompt_header: str, header: str) -> tuple[int, int]:
    """How far into each of the two headers they agree. That is never inside a word or a control token.

    >>> control = re.compile("<[a-z/]+>")
    >>> shared_lengths(control, "<bot>", "<bot><think>"), shared_lengths(control, "<bot><a>", "<bot><b>")
    ((5, 5), (5, 5))
    >>> shared_lengths(control, " /go<bot>", "<bot>")
    (9, 5)
    """
    at = len(os.path.commonprefix([prompt_header, header]))  # noqa: RUF071
    if at == len(prompt_header):
        return at, at
    for text in (prompt_header, header):
        for unit in re.finditer(control.pattern + r"|\w+", text):
            if unit.start() < at < unit.end():
                at = unit.start()
    # They may differ in how the last message ends, and agree again on the assistant's header.
    for token in control.finditer(prompt_header, at):
        again = header.find(token[0], at)
        if again >= 0 and not is_about_thinking(token[0]):
            in_prompt, in_turn = shared_lengths(control, prompt_header[token.start() :], header[again:])
            return token.start() + in_prompt, again + in_turn
    return at, at


def _naming(switch: Switch | None, code: str, otherwise: str = "") -> tuple[str, ...]:
    if switch:
        return (note(code, variable=option("variables", switch)),)
    return (note(otherwise),) if otherwise else ()


def join_written_turn(
    profile: TemplateProfile,
    switches: Switches,
    prompt_header: str,
    header: str,
    *,
    turn_reasons: bool,
    record_reasons: bool,
) -> Joint:
    """The header for a turn of which the template has written everything."""
    in_prompt, in_turn = shared_lengths(profile.control, prompt_header, header)
    rest, thought = header[in_turn:], profile.thought
    if in_prompt == len(prompt_header):
        return Joint(
            prompt_header, rest, _naming(switches.for_reasoning if turn_reasons else None, "other_mode")
        )
    opened = thought is not None and thought.is_opened_by(prompt_header)
    closed = thought is not None and thought.is_closed_by(prompt_header)
    if thought and not turn_reasons:
        _, tag, after = rest.partition(thought.tags[1])
        if closed:
            return Joint(prompt_header, after.lstrip() if tag else rest)
        if opened:
            # A record with reasoning elsewhere was made in this mode. Another is best left in the other mode.
            switch = None if record_reasons else switches.for_plain_answers
            if not (tag and switch):
                generated = tag + after if tag else thought.closing + rest.lstrip()
                return Joint(
                    prompt_header, generated, (note("empty_reasoning"), *_naming(switch, "other_mode"))
                )
    elif opened:
        return Joint(prompt_header, "")
    only_in_prompt = profile.ending.sub("", prompt_header[in_prompt:])
    if not (
        opened or closed or is_about_thinking(only_in_prompt) or (only_in_prompt.strip() and rest.strip())
    ):
        return Joint(prompt_header, rest if rest.strip() else "")  # Neither says what the other denies.
    switch = switches.for_reasoning if turn_reasons else switches.for_plain_answers
    if not (switch or opened or closed):
        asks_for_reasoning = turn_reasons and not rest.strip()
        if asks_for_reasoning or (rest.strip() and rest in profile.turn_openings):
            return Joint(prompt_header, rest if rest.strip() else "")
    return Joint(prompt_header[:in_prompt], rest, _naming(switch, "other_mode", "prompt_contradicted"))


def join_with_reasoning(
    profile: TemplateProfile,
    switches: Switches,
    prompt_header: str,
    header: str,
    reasoning: str,
    between: str,
) -> Joint | None:
    """The header for a turn whose reasoning the template left out, if the prompt leaves room for that.

    `between` is what the record itself has between the reasoning and the answer, if anything.
    """
    thought = profile.thought
    if thought is None or thought.is_closed_by(prompt_header):
        return None
    in_prompt, in_turn = shared_lengths(profile.control, prompt_header, header)
    opened = thought.is_opened_by(prompt_header)
    if not opened and in_prompt < len(prompt_header):
        return None
    before, tag, after = header[in_turn:].partition(thought.tags[1])
    if tag:  # The template wrote an empty block, which shows how the model spaces one.
        opening, closing = before if thought.tags[0] in before else thought.opening, tag + after
    else:
        opening, closing = thought.opening, (between or thought.closing) + before.lstrip()
    notes = (note("reasoning_inline"), *_naming(switches.for_reasoning, "other_mode"))
    return Joint(prompt_header, ("" if opened else opening) + reasoning + closing, notes)
