"""Plans: a conversation's pieces with its texts left open, so that others of its shape need no render."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from tokentint.core.notes import note
from tokentint.render.chat.input.messages import Conversation, RowError
from tokentint.render.chat.profile import Dialect
from tokentint.render.chat.roles import ROLES, Piece, pieces_of
from tokentint.render.chat.traced_chat import Script, Written
from tokentint.render.chat.tracing.sandbox import RefusedError
from tokentint.render.chat.tracing.trace import COMPUTED, Slot, Step, UntraceableError
from tokentint.render.chat.turns import Example, describe, find_examples

SPLIT = note("split_chat")
LEFT_OUT = note("later_messages_left_out")
HISTORY_LOST = note("history_shortened")

LABEL = np.dtype([("turn", "<u4"), ("role", "u1"), ("flags", "u1")])

_CACHE_ITEMS = 200_000
"""Steps and pieces in the cache before it is emptied: some tens of MB."""


@dataclass(frozen=True, slots=True)
class Plan:
    constants: list[str]
    select: Callable[[list[str]], Any]
    """Takes the pieces' texts from the list of values followed by `constants`."""
    labels: bytes
    """A `LABEL` for each piece."""
    lengths: tuple[int, ...]
    """The number of pieces in each example."""
    notes: tuple[str, ...]


def _check_losses(script: Script, examples: list[Example]) -> set[str]:
    """Refuse a conversation if part of it is in no example. Give notes for what may be left out."""
    written = Written(slot for example in examples for _, slot in example.draft.slots)
    trained = [at for at, m in enumerate(script.messages) if (m.role, m.use) == ("assistant", "train")]
    unfinished = {example.count - 1: example.lost for example in examples}
    notes, lost = set(), []
    for at in range(-1, len(script.messages)):
        missing = unfinished.get(at) or script.lost(at, written)
        if missing and trained and at > trained[-1]:
            notes.add(LEFT_OUT)
            continue
        if (
            missing
            and at >= 0
            and script.messages[at].role == "assistant"
            and script.messages[at].use != "train"
        ):
            missing = script.lost(at, (slot for _, slot in script.draft(range(at + 1)).slots))
            notes.add(HISTORY_LOST)
        calls = {source.number for source in missing if source.kind == "call"}
        lost += [source for source in missing if source.kind != "arguments" or source.number not in calls]
    if lost:
        names = [describe(script, source) for source in lost[:6]] + [f"{len(lost) - 6} more"] * (
            len(lost) > 6
        )
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        raise RowError(
            "dropped by the template",
            f"the chat template leaves out {listed}, wholly or in part, so the model would never see it. "
            "`tokentint check` shows what a template keeps; --chat-template takes another.",
        )
    return notes


def _freeze(examples: list[list[Piece]], notes: set[str]) -> Plan:
    constants: dict[str, int] = {}
    places, labels, lengths = [], [], []
    for pieces in examples:
        merged: list[tuple[list[str] | int, tuple[int, int, int]]] = []
        for text, role, turn, flags in pieces:
            label = (turn, ROLES.index(role), flags)
            if isinstance(text, Slot) and text.place >= 0:
                merged.append((text.place, label))
                continue
            value = text.value if isinstance(text, Slot) else text
            if merged and merged[-1][1] == label and isinstance(merged[-1][0], list):
                merged[-1][0].append(value)
            else:
                merged.append(([value], label))
        for item, label in merged:
            places.append(
                item if isinstance(item, int) else ~constants.setdefault("".join(item), len(constants))
            )
            labels.append(label)
        lengths.append(len(merged))
    select = itemgetter(*places) if len(places) > 1 else lambda values: [values[at] for at in places]
    return Plan(
        list(constants)[::-1], select, np.array(labels, LABEL).tobytes(), tuple(lengths), tuple(sorted(notes))
    )


def _plan(script: Script, dialect: Dialect, prompt_only: bool) -> Plan:
    try:
        if prompt_only:
            count = len(script.messages)
            examples = [Example(script.draft(range(count), prompt=True, verify=True), count)]
        else:
            examples = find_examples(script, dialect)
        notes = _check_losses(script, examples).union(*(example.notes for example in examples))
    except RefusedError as error:
        raise RowError(
            "refused by the template", f"the chat template refuses it: {str(error)[:500]}"
        ) from None
    except UntraceableError as error:
        raise RowError(
            "cannot be traced", f"the record's text cannot be told from the chat template's, because {error}."
        ) from None
    notes.update([SPLIT] if len(examples) > 1 else [])
    return _freeze(
        [pieces_of(script, dialect, example, example is examples[-1]) for example in examples], notes
    )


class Planner:
    """Gives each conversation's pieces, by a render or from the plan of one like it.

    The steps of the traces of one shape form a tree that forks at each question. A conversation that
    reaches a leaf would have taken the same path through the template and through this package, so the
    result never depends on what was seen before.
    """

    def __init__(self, dialect: Dialect, prompt_only: bool) -> None:
        self.dialect, self.prompt_only = dialect, prompt_only
        self._trees: dict[Hashable, Any] = {}
        self._items = 0

    def pieces(self, conversation: Conversation) -> tuple[Plan, Any]:
        """The plan, and the text of each of its pieces."""
        shape = (conversation.messages, conversation.tools, conversation.variables)
        node, values = self._trees.get(shape), conversation.texts.copy()
        while type(node) is tuple:
            function, operands, computes, branches = node
            result = (
                function(values[operands])
                if type(operands) is int
                else function(*[values[at] for at in operands])
            )
            if computes:
                values.append(result)
                result = COMPUTED
            node = branches.get(result)
        if node is None:
            script = Script(self.dialect.form, conversation)
            node = _plan(script, self.dialect, self.prompt_only)
            values = [slot.value for slot in script.trace.slots.values() if slot.place >= 0]
            if script.trace.reusable:
                self._remember(shape, script.trace.steps, node, conversation)
        return node, node.select(values + node.constants)

    def _remember(self, shape: Hashable, steps: list[Step], plan: Plan, conversation: Conversation) -> None:
        chars = len(conversation.tools) + sum(len(m.calls) + len(m.details) for m in conversation.messages)
        items = len(steps) + sum(plan.lengths) // 8 + (chars + sum(map(len, plan.constants))) // 256
        if self._items + items > _CACHE_ITEMS:
            self._trees, self._items = {}, 0
        self._items += items
        branches, key = self._trees, shape
        for function, operands, answer in steps:
            branches = branches.setdefault(key, (function, operands, answer is COMPUTED, {}))[3]
            key = answer
        branches[key] = plan
