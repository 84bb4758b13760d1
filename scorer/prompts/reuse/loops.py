"""Reads the loops in a template's syntax tree, and makes them cheaper where no output can change."""

from collections.abc import Callable, Container

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

ENUMERATE = " enumerate"
_COUNTER = "0"  # No template can spell this name, but it is valid at the end of a name in Python.


def end_finished_scans(tree: nodes.Template) -> None:
    """Add a `break` to each loop over a range that does nothing more once a flag is set.

    Gemma 4's template scans all other messages for each message in this way, which takes quadratic time.
    """
    for loop in tree.find_all(nodes.For):
        if not is_range(loop.iter) or loop.test or loop.else_ or loop.recursive or len(loop.body) != 1:
            continue
        if not isinstance(branch := loop.body[0], nodes.If) or not isinstance(loop.target, nodes.Name):
            continue
        flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        if not isinstance(flag, nodes.Getattr) or not isinstance(flag.node, nodes.Name):
            continue
        if flag.node.name in ("loop", loop.target.name):
            continue
        # A pass that does nothing leaves the flag as it is, so every later pass would do nothing too.
        if not branch.body:
            branch.body = [nodes.Break()]
        elif not branch.elif_ and not branch.else_:
            branch.else_ = [nodes.Break()]


def count_passes(tree: nodes.Template) -> None:
    """Count with `enumerate` where that is all that a loop needs. Jinja's `loop` costs a call a use."""

    def position(name: str) -> nodes.Expr:
        counter = nodes.Name(_COUNTER, "load")
        if name == "first":
            return nodes.Not(counter)
        return counter if name == "index0" else nodes.Add(counter, nodes.Const(1))

    for loop in list(tree.find_all(nodes.For)):
        is_simple = not (loop.test or loop.recursive) and only_reads(loop, ("first", "index", "index0"))
        if is_simple and _names_loop(loop.body):
            replace_loop_variable(loop, position)
            loop.target = nodes.Tuple([nodes.Name(_COUNTER, "store"), loop.target], "store")
            loop.iter = call_filter(ENUMERATE, loop.iter)


def only_reads(loop: nodes.For, attributes: Container[str]) -> bool:
    """Whether the body uses its `loop` variable for nothing but these attributes."""

    def is_allowed(node: nodes.Node) -> bool:
        if isinstance(node, nodes.Getattr) and is_name(node.node, "loop"):
            return node.attr in attributes
        if isinstance(node, nodes.For):
            # In its body, `loop` is the inner loop's own.
            return is_allowed(node.iter) and not _names_loop([*node.else_, *filter(None, [node.test])])
        if isinstance(node, nodes.Name | nodes.NSRef):
            return node.name != "loop"
        return not isinstance(node, nodes.Block | nodes.Macro) and all(
            map(is_allowed, node.iter_child_nodes())
        )

    return all(map(is_allowed, loop.body)) and not _names_loop([loop.target])


def replace_loop_variable(loop: nodes.For, attribute: Callable[[str], nodes.Expr]) -> None:
    """Put another expression for each attribute of `loop`. Call it only where `only_reads` holds."""

    class Replacer(NodeTransformer):
        def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
            return attribute(node.attr) if is_name(node.node, "loop") else self.generic_visit(node)

        def visit_For(self, node: nodes.For) -> nodes.Node:
            node.iter = self.visit(node.iter)
            return node

    loop.body = [Replacer().visit(statement) for statement in loop.body]


def _names_loop(body: list[nodes.Node]) -> bool:
    names = (name for node in body for name in (node, *node.find_all(nodes.Name)))
    return any(isinstance(name, nodes.Name) and name.name == "loop" for name in names)


def is_range(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and is_name(node.node, "range")


def is_name(node: nodes.Node | None, *names: str) -> bool:
    return isinstance(node, nodes.Name) and node.ctx == "load" and node.name in names


def call_filter(name: str, value: nodes.Node, *args: nodes.Node) -> nodes.Filter:
    # A filter is the cheapest call that Jinja compiles, and one that takes the context is never folded.
    return nodes.Filter(value, name, list(args), [], None, None)
