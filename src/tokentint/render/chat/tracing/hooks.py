"""Changes to a template's syntax tree, so that all that it does with text can be followed and limited."""

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

_COMPARISONS = {"eq": "eq", "ne": "ne", "gt": "gt", "gteq": "ge", "lt": "lt", "lteq": "le"}


class Generation(Extension):
    """Accepts transformers' `{% generation %}` tag, which writes its body and no more."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _hook(name: str, subject: nodes.Expr, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(subject, name, list(args), [], None, None, lineno=subject.lineno)


def _is_call_of_items(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr) and node.node.attr == "items"


class Hooks(NodeTransformer):
    """Sends what Jinja would do with bare Python, and so unseen, through the filters in `filters`."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_hook("_write", child) for child in node.nodes]
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_hook("_tick", nodes.Const(None, lineno=node.lineno))))
        if _is_call_of_items(node.iter):
            node.iter.node.node = _hook("_looped_over", node.iter.node.node)  # type: ignore[attr-defined]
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
