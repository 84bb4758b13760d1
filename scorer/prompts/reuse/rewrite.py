"""Changes a template's syntax tree so that its top-level loops can skip the passes that are known."""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from scorer.prompts.reuse import passes

OUTER = " outer"
"""The compiler turns this filter into the variable that its operand names. A `Name` would declare it too."""


def end_finished_scans(tree: nodes.Template) -> None:
    """Add a `break` to each loop over a range that does nothing more once a flag is set.

    Gemma 4's template scans all other messages for each message in this way, which takes quadratic time.
    """
    for loop in tree.find_all(nodes.For):
        if not _is_range(loop.iter) or loop.test or loop.else_ or loop.recursive or len(loop.body) != 1:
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


def resume_loops(tree: nodes.Template) -> bool:
    """Rewrite each top-level loop whose inputs are all known. Returns whether there was one."""
    if _has_hidden_inputs(tree):
        return False
    statements = list(_top_level(tree.body))
    macros = {each.name: each for each in statements if isinstance(each, nodes.Macro)}
    loops = [each for each in statements if isinstance(each, nodes.For) and _can_resume(each)]
    lists = {loop.iter.name for loop in loops if isinstance(loop.iter, nodes.Name)}
    for number, loop in enumerate(loops):
        loop.body = [_OwnPosition().visit(statement) for statement in loop.body]
        names = _names_in(loop.body, macros) - {loop.iter.name if isinstance(loop.iter, nodes.Name) else ""}
        loop.body = [_ListReads(lists).visit(statement) for statement in loop.body]
        outer = [_filter(OUTER, nodes.Const(name)) for name in sorted(names)]
        known_macros = nodes.Const(tuple(name if name in macros else None for name in sorted(names)))
        loop.iter = _filter(passes.RESUME, loop.iter, nodes.Const(number), known_macros, *outer)
    for macro in macros.values():
        _ListReads(lists).generic_visit(macro)
    return bool(loops)


def _has_hidden_inputs(tree: nodes.Template) -> bool:
    """Whether the output could depend on more than values, or a value could change behind our back."""
    top_level = [each.name for each in _top_level(tree.body) if isinstance(each, nodes.Macro)]
    macros = [each.name for each in tree.find_all(nodes.Macro)]
    return (
        # A macro is known by its name, and is taken to see only the top-level variables.
        any(macros.count(name) > 1 for name in top_level)
        or "range" in macros
        or any(name.name == "range" and name.ctx != "load" for name in tree.find_all(nodes.Name))
        or any(each.name == "random" for each in tree.find_all(nodes.Filter))
        or any(each.value in ("random", "sameas") for each in tree.find_all(nodes.Const))
        or any(each.name == "sameas" and not _is_singleton(each.args) for each in tree.find_all(nodes.Test))
        # Jinja lets this form of `set` write into any dict.
        or any(any(block.target.find_all(nodes.NSRef)) for block in tree.find_all(nodes.AssignBlock))
        or any(isinstance(block.target, nodes.NSRef) for block in tree.find_all(nodes.AssignBlock))
        or any(tree.find_all((nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)))
    )


def _is_singleton(args: list[nodes.Expr]) -> bool:
    return len(args) == 1 and isinstance(args[0], nodes.Const) and type(args[0].value) in (bool, type(None))


def _top_level(body: list[Any]) -> Iterator[nodes.Node]:
    """The statements that run in the template's own scope, and write straight to its output."""
    for statement in body:
        if isinstance(statement, nodes.If):
            yield from _top_level([*statement.body, *statement.elif_, *statement.else_])
        else:
            yield statement


def _can_resume(loop: nodes.For) -> bool:
    source = loop.iter
    is_tail = (
        isinstance(source, nodes.Getitem) and isinstance(source.arg, nodes.Slice) and not source.arg.step
    )
    if not (is_tail or isinstance(source, nodes.Name)) or loop.test or loop.else_ or loop.recursive:
        return False
    return not any(loop.find_all(nodes.Macro)) and all(map(_only_reads_position, loop.body))


def _only_reads_position(node: nodes.Node) -> bool:
    """Whether each use of the enclosing loop's `loop` variable is one that `passes` can answer."""
    if _is_position(node):
        return True
    if isinstance(node, nodes.For):
        # `loop` is the inner loop's own in its body.
        rest = [*node.else_, *([node.test] if node.test else [])]
        return _only_reads_position(node.iter) and "loop" not in _names_in(rest, {})
    if isinstance(node, nodes.Name):
        return node.name != "loop"
    return all(map(_only_reads_position, node.iter_child_nodes()))


def _is_position(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Getattr) and _is_name(node.node, "loop") and node.attr in passes.POSITIONS


def _names_in(body: list[nodes.Node], macros: dict[str, nodes.Macro]) -> set[str]:
    """Every variable that the statements name, with those of the macros that they can reach."""
    names: set[str] = set()
    waiting = list(body)
    while waiting:
        node = waiting.pop()
        waiting += node.iter_child_nodes()
        if isinstance(node, nodes.Name | nodes.NSRef) and node.name not in names:
            names.add(node.name)
            waiting += [macros[node.name]] if node.name in macros else []
    return names


class _OwnPosition(NodeTransformer):
    """Jinja's `loop` counts the passes that ran, so `passes` answers in its place."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return (
            _filter(passes.POSITION, nodes.Const(node.attr))
            if _is_position(node)
            else self.generic_visit(node)
        )

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = self.visit(node.iter)
        return node


class _ListReads(NodeTransformer):
    """Reports each use of a variable that a top-level loop runs over."""

    def __init__(self, lists: set[str]) -> None:
        self._lists = lists

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        return _filter(passes.WHOLE, node) if _is_name(node, *self._lists) else node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if _is_name(node.node, *self._lists) and not isinstance(node.arg, nodes.Slice):
            return _filter(passes.ITEM, node.node, self.visit(node.arg))
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """A loop over `range(start, messages | length)` sees the length only if it runs to the end."""
        call: Any = node.iter
        if _is_range(call) and len(call.args) == 2 and not (call.kwargs or call.dyn_args or call.dyn_kwargs):
            start, stop = call.args
            is_length = isinstance(stop, nodes.Filter) and stop.name in ("length", "count")
            if (
                is_length
                and list(stop.iter_child_nodes()) == [stop.node]
                and _is_name(stop.node, *self._lists)
            ):
                node.iter = start
                self.generic_visit(node)
                node.iter = _filter(passes.SCAN, stop.node, node.iter)
                return node
        return self.generic_visit(node)


def _is_range(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and _is_name(node.node, "range")


def _is_name(node: nodes.Node | None, *names: str) -> bool:
    return isinstance(node, nodes.Name) and node.ctx == "load" and node.name in names


def _filter(name: str, value: nodes.Expr, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(args), [], None, None)
