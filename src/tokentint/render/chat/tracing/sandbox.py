"""Jinja's sandbox, set up as transformers sets it up, plus tracing and limits."""

import datetime
import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, MappingView
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing
from jinja2.visitor import NodeTransformer

from tokentint.errors import RecipeError
from tokentint.render.chat.tracing import strings
from tokentint.render.chat.tracing.budget import Budget, refusal, size_of
from tokentint.render.chat.tracing.json_values import (
    RecordDict,
    RecordNumber,
    RecordValue,
    read_number,
    untraced,
    with_numbers_read,
)
from tokentint.render.chat.tracing.macros import key_of_arguments, repeatable_macros
from tokentint.render.chat.tracing.trace import HOLE, Traced, UntraceableError
from tokentint.wording import option

_budget: ContextVar[Budget] = ContextVar("budget")
MacroResults = dict[Hashable, Any]
"""What the repeatable macros have given so far, for one conversation."""
_macro_results: ContextVar[tuple[frozenset[str], MacroResults]] = ContextVar("macro_results")
"""The names of the repeatable macros of the template that is running, and their results."""
_SETTING = option("chat_template")

# Filters and tests that touch a string only through its operators, or not at all.
_UNWRAPPED_FILTERS = "attr count d default first items last length list map reject rejectattr reverse"
_UNWRAPPED_FILTERS += " select selectattr"
_READING_TESTS = ("lower", "upper", "filter", "test", "odd", "even", "divisibleby")
_LAZY: Any = (Iterator, MappingView)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_DICT_READERS = frozenset({"get", "items", "keys", "values"})
_STRING_METHODS = frozenset(name for name in dir(str) if not name.startswith(("_", "format")))
"""Those that Jinja's sandbox gives as they are."""
_COMPARISONS = {"eq": "eq", "ne": "ne", "gt": "gt", "gteq": "ge", "lt": "lt", "lteq": "le"}


class RefusedError(Exception):
    """The template raised an error for this conversation."""


class _Generation(Extension):
    """Accepts transformers' `{% generation %}` tag, which writes its body and no more."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _hook(name: str, subject: nodes.Expr, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(subject, name, list(args), [], None, None, lineno=subject.lineno)


class _Hooks(NodeTransformer):
    """Sends what Jinja would do with bare Python, and so unseen, through the filters below."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_hook("_write", child) for child in node.nodes]
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_hook("_tick", nodes.Const(None, lineno=node.lineno))))
        if node.test is not None:
            node.test = _hook("_tick", node.test)  # type: ignore[arg-type]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _hook("_concat", *node.nodes)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        left, (first, *others) = node.expr, node.ops
        is_length = isinstance(left, nodes.Filter) and left.name in ("length", "count")
        if is_length and not others and first.op in _COMPARISONS:
            return _hook("_length_is", left.node, nodes.Const(_COMPARISONS[first.op]), first.expr)  # type: ignore[attr-defined]
        for operand in node.ops:
            if operand.op in ("in", "notin"):
                operand.expr = _hook("_searched", operand.expr)
        return node


class _Searched(str):
    """The template's own text, when something may be looked for in it."""

    def __contains__(self, part: object) -> bool:
        return bool(strings.follow("in", str.__contains__, self, part))


def _show(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, RecordValue):  # The record's own values are within the budget.
        _budget.get().allow(size_of(value))
    return strings.show(value)


@jinja2.pass_context
def _write(_: Context, value: Any) -> str:
    text = value if isinstance(value, str) else _show(value)
    _budget.get().write(str.__len__(text))
    return text


def _tick(value: Any) -> Any:
    _budget.get().tick()
    return value


def _concat(items: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for item in items:
        kept.append(item)
        size += str.__len__(item)
        if size > budget.chars:
            budget.allow(size)
    return strings.concat(kept)


def _join(separator: str, items: Iterable[str]) -> str:
    return _concat(part for at, item in enumerate(items) for part in (separator if at else "", item))


def _length_is(value: Any, name: str, bound: Any) -> Any:
    """`value | length > 0` and the like, as one logged question. A bare length would forbid reuse."""
    compare = getattr(operator, name)
    if type(value) is Traced and type(bound) is int:
        return value._trace.ask(value._skeleton, ("length", name, bound), lambda v: compare(len(v), bound))
    return compare(len(value), bound)


def _searched(value: Any) -> Any:
    return _Searched(value) if type(value) is str else value


def _method(text: str, name: str, *args: Any, **kwargs: Any) -> Any:
    """Call a string's method for the template, within the budget and without losing the trace."""
    if name == "join" and type(text) in (str, Traced):
        return _join(text, *args)
    if name == "replace" or kwargs or not all(arg is None or isinstance(arg, str) for arg in args):
        args, kwargs = with_numbers_read((args, kwargs))
        _budget.get().allow_call(name, (text, *args), kwargs)
    if type(text) is Traced:
        return strings.call_method(text, name, args, kwargs)
    if name == "replace" and len(args) == 2 and type(text) is type(args[0]) is str and args[0]:
        return strings.join(args[1], text.split(args[0]))
    return strings.follow(name, getattr(type(text), name), text, *args, **kwargs)


@jinja2.pass_environment
def _join_filter(environment: jinja2.Environment, value: Any, d: Any = "", attribute: Any = None) -> str:
    items = value if attribute is None else map(make_attrgetter(environment, attribute), value)
    return _join(_show(d), map(_show, items))


def _replace(s: Any, old: Any, new: Any, count: int | None = None) -> Any:
    text, old, new = (strings.concat([_show(value)]) for value in (s, old, new))
    return _method(text, "replace", old, new, *(() if count is None else (count,)))


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, *args: Any, **kwargs: Any) -> str:
    indent = read_number(indent)
    width = indent if isinstance(indent, int) else size_of(indent or "")
    if width > 8 or not isinstance(value, RecordValue):
        _budget.get().allow(size_of(value, width))
    return strings.to_json(value, ensure_ascii, indent, *args, **kwargs)


def _followed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of Jinja's own filters or tests."""
    skip = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        values = tuple(list(arg) if isinstance(arg, _LAZY) else arg for arg in args[skip:])
        values, kwargs = with_numbers_read((values, kwargs))
        _budget.get().allow_call(name, values, kwargs)
        return strings.follow(name, functools.partial(function, *args[:skip]), *values, **kwargs)

    return wrapper


def _sorting_by_key(dictsort: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja's `dictsort`, which for one of the record's objects needs to read only the keys."""

    def wrapper(value: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(value, RecordDict) or args or kwargs:
            return dictsort(value, *args, **kwargs)
        return sorted(value.items(), key=lambda item: str.lower(item[0]))

    return wrapper


def _of_type(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A test that depends only on a value's type, which is logged already."""
    return lambda value: test(untraced(value) if type(value) is RecordNumber else value)


def _raise(message: Any) -> NoReturn:
    raise RefusedError(strings.read(_show(message)))


class _Namespace(Namespace):
    """Takes no name with a leading underscore, which could pass for one of Python's hooks.

    Its values are ordinary attributes, which are far quicker to read than those of Jinja's own class.
    """

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"it sets {name!r} in a namespace.")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Dict:
    """`dict`, without the methods of the class, which would change the messages."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


def _call_macro(context: Context, macro: Macro, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    repeatable, results = _macro_results.get()
    arguments = key_of_arguments((*args, *kwargs.values())) if macro.name in repeatable else None
    if arguments is None:
        return macro(context.eval_ctx, *args, **kwargs)
    key = (macro.name, arguments, *kwargs)
    if key not in results:
        results[key] = macro(context.eval_ctx, *args, **kwargs)
    return results[key]


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concat)

    # `getattr`, `getitem` and `call` first take shortcuts for the usual cases, which are known to be safe.

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict or isinstance(obj, RecordDict):
            if attribute not in _DICT_ATTRIBUTES:
                items = obj if kind is dict else obj._items_by_name()
                return items[attribute] if attribute in items else self.undefined(obj=obj, name=attribute)
            if attribute in _DICT_READERS:
                return getattr(obj, attribute)
        elif kind is _Namespace or kind is LoopContext:
            if attribute[0] != "_" and (value := getattr(obj, attribute, missing)) is not missing:
                return value
        elif (kind is Traced or kind is str) and attribute in _STRING_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is str and isinstance(obj, dict) and argument not in _DICT_ATTRIBUTES:
            items = obj._items_by_name() if isinstance(obj, RecordDict) else obj
            return items[argument] if argument in items else self.undefined(obj=obj, name=argument)
        if type(obj) is list and type(argument) is int and 0 <= argument < len(obj):
            return obj[argument]
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and isinstance(left, str) and isinstance(right, str):
            _budget.get().allow(str.__len__(left) + str.__len__(right))
            return strings.add(left, right)
        if operator == "+" and type(left) is type(right) is int and abs(right) < 2**32:
            return left + right
        left, right = read_number(left), read_number(right)
        if operator == "%" and isinstance(left, str):
            right = with_numbers_read(right)
            _budget.get().allow_call("%", (left, right), {})
            return strings.follow("%", str.__mod__, left, right)
        _budget.get().allow_operator(operator, left, right)
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.tick()
        kwargs.pop(
            "_loop_vars", None
        )  # Jinja adds these for functions that take a context, and none here does.
        kwargs.pop("_block_vars", None)
        if type(function) is Macro:
            return _call_macro(context, function, args, kwargs)
        if function is _Namespace:
            return function(*args, **kwargs)
        method: Any = getattr(function, "__wrapped__", function)
        owner = getattr(method, "__self__", None)
        if isinstance(owner, dict) and method.__name__ in _DICT_READERS:
            return function(*args, **kwargs)
        if not isinstance(owner, str | int | bytes):
            return super().call(context, function, *args, **kwargs)
        if isinstance(owner, str) and method is function:
            return _method(owner, method.__name__, *args, **kwargs)
        args, kwargs = with_numbers_read((args, kwargs))
        budget.allow_call(method.__name__, (owner, *args), kwargs)
        # The sandbox has a wrapper of its own around `format`, which `getattr` gives.
        bind = functools.partial(self.getattr, attribute=method.__name__)
        return strings.follow(method.__name__, lambda s, *a, **k: bind(s)(*a, **k), owner, *args, **kwargs)


@functools.cache
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols]
    )
    filters: dict[str, Any] = environment.filters
    tests: dict[str, Any] = environment.tests
    for name in filters.keys() - {*_UNWRAPPED_FILTERS.split(), "random"}:
        filters[name] = _followed(name, filters[name])
    for name in _READING_TESTS:
        tests[name] = _followed(name, tests[name])
    is_sequence = tests["sequence"]
    tests["sequence"] = lambda value: isinstance(value, str | dict) or is_sequence(value)
    tests["iterable"] = lambda value, test=tests["iterable"]: isinstance(value, dict) or test(value)
    tests["sameas"] = lambda value, other: read_number(value) is read_number(other)
    for name in ("number", "integer", "float"):
        tests[name] = _of_type(tests[name])
    tests["in"] = lambda value, seq: value in _searched(seq)
    for name in ("upper", "lower", "capitalize"):
        filters[name] = lambda value, name=name: _method(_show(value), name)
    filters.update(
        trim=lambda value, chars=None: _method(_show(value), "strip", chars),
        string=_show,
        safe=lambda value: strings.safe(_show(value)),
        join=_join_filter,
        replace=_replace,
        tojson=_to_json,
        dictsort=_sorting_by_key(filters["dictsort"]),
        _write=_write,
        _tick=_tick,
        _concat=lambda *items: _concat(map(_show, items)),
        _length_is=_length_is,
        _searched=_searched,
    )
    environment.globals.update(raise_exception=_raise, namespace=_Namespace, dict=_Dict())
    return environment


def _bad_template(rest_of_message: str) -> RecipeError:
    return RecipeError(f"The chat template{rest_of_message}", code="bad_template")


class Template:
    """A compiled chat template.

    >>> Template("{{ greeting | trim }}!").render({"greeting": " Hi "}, datetime.date.today(), 0)
    'Hi!'
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.words = frozenset(re.findall(r"\w+", source))
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.names = names = {node.name for node in tree.find_all(nodes.Name)}
            filters = {node.name for node in tree.find_all(nodes.Filter)}
            self.numbers = frozenset(n.value for n in tree.find_all(nodes.Const) if type(n.value) is int)
            self._repeatable_macros = repeatable_macros(tree)
            escapes = tree.find(nodes.EvalContextModifier) is not None
            tree = _Hooks().visit(tree).set_lineno(1).set_environment(environment)
            self._compiled = environment.from_string(tree)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise _bad_template(f"{line}: {error}\nMend it, or pass another with {_SETTING}.") from None
        self.reads_clock = "strftime_now" in names
        if "random" in filters or "lipsum" in names:
            raise _bad_template(
                f" writes random text, so training could not match inference. Pass another with {_SETTING}."
            )
        if escapes:
            raise _bad_template(" has an autoescape block, which is for HTML. Remove it.")
        if HOLE.search(source):
            raise _bad_template(" holds a character that Unicode has not assigned. Remove it.")

    def render(
        self,
        variables: dict[str, Any],
        date: datetime.date,
        conversation_chars: int,
        macro_results: MacroResults | None = None,
    ) -> str:
        """The template's output. An error that depends on the conversation is a `RefusedError`.

        Renders whose variables differ only in `messages` and `add_generation_prompt` may share `macro_results`.
        """
        reset_macros = _macro_results.set(
            (self._repeatable_macros, {} if macro_results is None else macro_results)
        )
        reset = _budget.set(Budget(conversation_chars))
        try:
            context = self._compiled.new_context({"strftime_now": date.strftime, **variables})
            return _concat(self._compiled.root_render_func(context))
        except RecursionError:
            raise refusal("nested its calls or values too deeply") from None
        except (MemoryError, OverflowError):
            raise refusal("asked for too large a range or value") from None
        except SecurityError as error:
            forbidden = f" does what its sandbox forbids: {error} Pass another with {_SETTING}."
            raise _bad_template(forbidden) from None
        except (RefusedError, RecipeError, UntraceableError):
            raise
        except Exception as error:
            raise RefusedError(f"{type(error).__name__}: {error}") from None
        finally:
            _budget.reset(reset)
            _macro_results.reset(reset_macros)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    return Template(source)
