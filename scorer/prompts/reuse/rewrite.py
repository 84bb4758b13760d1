"""Changes a template's syntax tree so that its top-level loops can skip the passes that are known."""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from scorer.prompts.reuse import passes
from scorer.prompts.reuse.loops import call_filter, is_name, is_range, only_reads, replace_loop_variable

OUTER = " outer"
"""The compiler turns this filter into the variable that its operand names. A `Name` would declare it too."""


def resume_loops(tree: nodes.Template) -> bool:
    """Rewrite each top-level loop whose inputs are all known. Returns whether there was one."""
    if _has_hidden_inputs(tree):
        return False
    statements = list(_top_level(tree.body))
    macros = {each.name: each for each in statements if isinstance(each, nodes.Macro)}
    loops = [each for each in statements if isinstance(each, nodes.For) and _can_resume(each)]
    lists = {loop.iter.name for loop in loops if isinstance(loop.iter, nodes.Name)}
    for number, loop in enumerate(loops):
        # Jinja's `loop` counts the passes that ran, so `passes` answers in its place.
        replace_loop_variable(loop, lambda name: call_filter(passes.POSITION, nodes.Const(name)))
        names = _names_in(loop.body, macros) - {loop.iter.name if isinstance(loop.iter, nodes.Name) else ""}
        loop.body = [_ListReads(lists).visit(statement) for statement in loop.body]
        outer = [call_filter(OUTER, nodes.Const(name)) for name in sorted(names)]
        known_macros = nodes.Const(tuple(name if name in macros else None for name in sorted(names)))
        loop.iter = call_filter(passes.RESUME, loop.iter, nodes.Const(number), known_macros, *outer)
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
    return not any(loop.find_all(nodes.Macro)) and only_reads(loop, passes.POSITIONS)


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


class _ListReads(NodeTransformer):
    """Reports each use of a variable that a top-level loop runs over."""

    def __init__(self, lists: set[str]) -> None:
        self._lists = lists

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        return call_filter(passes.WHOLE, node) if is_name(node, *self._lists) else node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if is_name(node.node, *self._lists) and not isinstance(node.arg, nodes.Slice):
            return call_filter(passes.ITEM, node.node, self.visit(node.arg))
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """A loop over `range(start, messages | length)` sees the length only if it runs to the end."""
        call: Any = node.iter
        if is_range(call) and len(call.args) == 2 and not (call.kwargs or call.dyn_args or call.dyn_kwargs):
            start, stop = call.args
            is_length = isinstance(stop, nodes.Filter) and stop.name in ("length", "count")
            if (
                is_length
                and list(stop.iter_child_nodes()) == [stop.node]
                and is_name(stop.node, *self._lists)
            ):
                node.iter = start
                self.generic_visit(node)
                node.iter = call_filter(passes.SCAN, stop.node, node.iter)
                return node
        return self.generic_visit(node)
