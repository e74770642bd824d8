"""Rendering a conversation to pieces, and reusing the result for others of its shape.

A conversation's shape is all but its content and reasoning: roles, flags, tool calls, tools and variables.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from tokentint.core.notes import note
from tokentint.render.chat.input.conversation import Conversation, RowError
from tokentint.render.chat.profile import TemplateProfile
from tokentint.render.chat.roles import ROLES, Piece, pieces_of
from tokentint.render.chat.traced_chat import TracedChat, Written
from tokentint.render.chat.tracing.sandbox import RefusedError
from tokentint.render.chat.tracing.trace import COMPUTED, Hole, Origin, Step, UntraceableError
from tokentint.render.chat.turns import ChatExample, find_examples
from tokentint.wording import option

LABEL = np.dtype([("turn", "<u4"), ("role", "u1"), ("flags", "u1")])

_CACHE_ITEMS = 200_000
"""Steps and pieces in the cache before it is emptied: some tens of MB."""


@dataclass(frozen=True, slots=True)
class CachedRender:
    """A conversation's pieces, with its texts left open so that another's can be put in."""

    constants: list[str]
    select: Callable[[list[str]], Any]
    """Takes the pieces' texts from the list of values followed by `constants`."""
    labels: bytes
    """A `LABEL` for each piece."""
    lengths: tuple[int, ...]
    """The number of pieces in each example."""
    notes: tuple[str, ...]
    content_of: tuple[int, ...]
    """For each piece, the message whose content it is, in whole or in part; or -1."""


def _describe(chat: TracedChat, origin: Origin) -> str:
    if origin.message < 0:
        return f"the definition of tool {origin.number}"
    call = origin.number + 1
    names = {"call": f"tool call {call}", "arguments": f"the arguments of call {call}"}
    return f"{names.get(origin.kind, 'the ' + origin.kind)} of {chat.name_of(origin.message)}"


def _check_losses(chat: TracedChat, examples: list[ChatExample]) -> set[str]:
    """Refuse a conversation if part of it is in no example. Give notes for what may be left out."""
    written = Written(hole for example in examples for _, hole in example.output.holes)
    trained = [at for at, message in enumerate(chat.messages) if message.is_trained]
    unfinished = {example.count - 1: example.lost for example in examples}
    notes, lost = set(), []
    for at in range(-1, len(chat.messages)):  # -1 stands for the tools.
        missing = unfinished.get(at) or chat.lost(at, written)
        if missing and trained and at > trained[-1]:
            notes.add(note("later_messages_left_out"))
            continue
        if missing and at >= 0 and chat.messages[at].role == "assistant" and at not in trained:
            # An untrained answer may be shortened as history, if it is whole when it comes last.
            missing = chat.lost(at, chat.render(range(at + 1)).written)
            notes.add(note("history_shortened"))
        calls = {origin.number for origin in missing if origin.kind == "call"}
        lost += [origin for origin in missing if origin.kind != "arguments" or origin.number not in calls]
    if not lost:
        return notes
    names = [_describe(chat, origin) for origin in lost[:6]]
    if len(lost) > len(names):
        names.append(f"{len(lost) - len(names)} more")
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    raise RowError(
        "dropped by the template",
        f"the chat template leaves out {listed}",
        ", wholly or in part, so the model would never see it. "
        f"`tokentint check` shows what a template keeps; {option('chat_template')} takes another.",
    )


def _freeze(examples: list[list[Piece]], notes: set[str]) -> CachedRender:
    """Join neighbouring fixed texts with one label, and note where each piece's text will come from.

    A piece's place is an index into `values + constants`. Constants count from the end (-1, -2 and so on), so
    they are kept in reverse, and their places do not depend on the number of values.
    """
    constants: dict[str, int] = {}
    places, labels, lengths, messages = [], [], [], {}
    for pieces in examples:
        merged: list[tuple[list[str] | int, tuple[int, int, int]]] = []
        for text, role, flags, turn in pieces:
            label = (turn, ROLES.index(role), flags)
            if isinstance(text, Hole) and text.place >= 0:
                merged.append((text.place, label))
                if text.origin.kind == "content":
                    messages[text.place] = text.origin.message
                continue
            value = text.value if isinstance(text, Hole) else text
            if merged and merged[-1][1] == label and isinstance(merged[-1][0], list):
                merged[-1][0].append(value)
            else:
                merged.append(([value], label))
        for item, label in merged:
            if isinstance(item, list):
                item = -1 - constants.setdefault("".join(item), len(constants))
            places.append(item)
            labels.append(label)
        lengths.append(len(merged))
    select = itemgetter(*places) if len(places) > 1 else lambda values: [values[at] for at in places]
    packed_labels = np.array(labels, LABEL).tobytes()
    content_of = tuple(messages.get(place, -1) for place in places)
    return CachedRender(
        list(constants)[::-1], select, packed_labels, tuple(lengths), tuple(sorted(notes)), content_of
    )


def _render_anew(chat: TracedChat, profile: TemplateProfile, prompt_only: bool) -> CachedRender:
    try:
        if prompt_only:
            count = len(chat.messages)
            examples = [ChatExample(chat.render(range(count), prompt=True, verify=True), count)]
        else:
            examples = find_examples(chat, profile)
        notes = _check_losses(chat, examples).union(*(example.notes for example in examples))
    except RefusedError as error:
        message = f"the chat template refuses it: {str(error)[:500]}"
        raise RowError("refused by the template", message) from None
    except UntraceableError as error:
        message = f"the record's text cannot be told from the chat template's, because {error}."
        raise RowError("cannot be traced", message) from None
    if len(examples) > 1:
        notes.add(note("split_chat"))
    pieces = [pieces_of(chat, profile, example, example is examples[-1]) for example in examples]
    return _freeze(pieces, notes)


class RenderCache:
    """Gives each conversation's pieces, by a render or from the cached render of one like it.

    The steps of the traces of one shape form a tree that forks at each question. A conversation that
    reaches a leaf would have taken the same path through the template and through this package, so the
    result never depends on what was seen before.

    A node is `(function, operands, computes, branches)`: a `Step`, and the next node for each answer.
    For a template that trims a message and asks whether it is empty, the path is:

        shape -> strip(values[0]), which adds values[1] -> bool(values[1]) -True-> CachedRender
    """

    def __init__(self, profile: TemplateProfile, prompt_only: bool) -> None:
        self.profile, self.prompt_only = profile, prompt_only
        self._trees: dict[Hashable, Any] = {}
        self._items = 0

    def pieces(self, conversation: Conversation) -> tuple[CachedRender, Any]:
        """The conversation's pieces, and the text of each. This runs for every record, so it is tight."""
        shape = (conversation.messages, conversation.tools, conversation.variables)
        node, values = self._trees.get(shape), conversation.texts.copy()
        while type(node) is tuple:
            function, operands, computes, branches = node
            if type(operands) is int:
                result = function(values[operands])
            else:
                result = function(*[values[at] for at in operands])
            if computes:
                values.append(result)
                result = COMPUTED
            node = branches.get(result)
        if node is None:
            chat = TracedChat(self.profile.setup, conversation)
            node = _render_anew(chat, self.profile, self.prompt_only)
            values = [hole.value for hole in chat.trace.holes.values() if hole.place >= 0]
            if chat.trace.reusable:
                self._remember(shape, chat.trace.steps, node, conversation)
        return node, node.select(values + node.constants)

    def _remember(
        self, shape: Hashable, steps: list[Step], cached: CachedRender, conversation: Conversation
    ) -> None:
        chars = len(conversation.tools) + sum(len(m.calls) + len(m.details) for m in conversation.messages)
        items = len(steps) + sum(cached.lengths) // 8 + (chars + sum(map(len, cached.constants))) // 256
        if self._items + items > _CACHE_ITEMS:
            self._trees, self._items = {}, 0
        self._items += items
        branches, key = self._trees, shape
        for function, operands, answer in steps:
            branches = branches.setdefault(key, (function, operands, answer is COMPUTED, {}))[3]
            key = answer
        branches[key] = cached
