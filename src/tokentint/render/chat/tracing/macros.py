"""Which of a template's macros need to run only once for the same arguments.

A conversation is rendered many times over, and some templates spend most of each render in a macro that
writes the tools. If it reads nothing that may differ between those renders, its first result serves for all.

>>> import jinja2
>>> source = "{% macro a(x) %}{{ x }}{% endmacro %}{% macro b(x) %}{{ x ~ messages[0] }}{% endmacro %}"
>>> repeatable_macros(jinja2.Environment().parse(source))
frozenset({'a'})
"""

import collections
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context, Macro

from tokentint.render.chat.tracing.record_values import RecordNumber, RecordValue
from tokentint.render.chat.tracing.trace import Traced

_DIFFER_BETWEEN_RENDERS = frozenset({"messages", "add_generation_prompt", "self"})


def repeatable_macros(template: nodes.Template) -> frozenset[str]:
    """The macros that read only their arguments, variables that nothing sets, and other such macros."""
    definitions = collections.Counter(macro.name for macro in template.find_all(nodes.Macro))
    changing = set(_DIFFER_BETWEEN_RENDERS)
    for statement in template.body:
        if not isinstance(statement, nodes.Macro):
            changing.update(_assigned_names(statement))
    reads = {
        macro.name: set(_outer_names([*macro.defaults, *macro.body], {name.name for name in macro.args}))
        for macro in template.body
        if isinstance(macro, nodes.Macro) and definitions[macro.name] == 1
    }
    changing.update(definitions.keys() - reads.keys())
    while more := {name for name in reads.keys() - changing if reads[name] & changing}:
        changing |= more
    return frozenset(reads.keys() - changing)


def _assigned_names(node: nodes.Node) -> set[str]:
    names = [node] if isinstance(node, nodes.Name) else node.find_all(nodes.Name)
    return {name.name for name in names if name.ctx != "load"}


def _outer_names(sequence: Iterable[nodes.Node], local: set[str]) -> Iterator[str]:
    """The names that these nodes may take from outside. A name is `local` once it has surely been set."""
    local = set(local)
    for node in sequence:
        if isinstance(node, nodes.NSRef) or (isinstance(node, nodes.Name) and node.ctx == "load"):
            yield from {node.name} - local
        elif isinstance(node, nodes.For):
            yield from _outer_names([node.iter, *node.else_], local)
            inside = [node.test, *node.body] if node.test else node.body
            yield from _outer_names(inside, {*local, *_assigned_names(node.target), "loop"})
        else:  # Each field by itself: what one branch of an `if` sets is not set in the other.
            for _, field in node.iter_fields():
                children = field if isinstance(field, list) else [field]
                yield from _outer_names((each for each in children if isinstance(each, nodes.Node)), local)
            if isinstance(node, nodes.Assign):
                local |= _assigned_names(node.target)


class MacroRunner:
    """Runs a template's macros for one conversation, and keeps the results of those that are `repeatable`."""

    def __init__(self, repeatable: frozenset[str]) -> None:
        self._repeatable = repeatable
        self._results: dict[Hashable, Any] = {}

    def run(self, context: Context, macro: Macro, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = _key_of((*args, *kwargs.values())) if macro.name in self._repeatable else None
        if arguments is None:
            return macro(context.eval_ctx, *args, **kwargs)
        key = (macro.name, arguments, *kwargs)
        if key not in self._results:
            self._results[key] = macro(context.eval_ctx, *args, **kwargs)
        return self._results[key]


def _key_of(arguments: Iterable[Any]) -> tuple[Hashable, ...] | None:
    """What tells these arguments from others. None if all are constants, or if one may change."""
    keys: list[Any] = []
    constants = 0
    for value in arguments:
        if type(value) is Traced:
            keys.append((Traced, value._skeleton, value._markup))
        elif value is None or type(value) in (str, int, bool):
            keys.append((type(value), value))
            constants += 1
        elif isinstance(value, RecordValue | RecordNumber):
            keys.append(value._place)
        else:
            return None
    return tuple(keys) if constants < len(keys) else None
