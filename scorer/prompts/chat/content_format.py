"""Whether a chat template wants each message's content as a list of parts, as each engine judges it."""

from collections.abc import Iterator

from jinja2 import nodes


def loops_over_content(tree: nodes.Template) -> bool:
    loops = list(tree.find_all(nodes.For))
    lists = _aliases_of_messages(tree)
    targets = [loop.target for loop in loops if _dotted_name(_unwrap(loop.iter)) in lists]
    # vLLM gives up, and passes strings, when such a loop unpacks its items.
    if not all(isinstance(target, nodes.Name) for target in targets):
        return False
    messages = {_dotted_name(target) for target in targets}

    def is_content(node: nodes.Node) -> bool:
        owner = _content_owner(node)
        return owner is not None and _dotted_name(owner) in messages

    # For each loop inside a macro, the parameters that some call hands a message's content to.
    parameters: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        handed = {name for name, value in _arguments(tree, macro) if is_content(value)}
        parameters |= {id(loop): handed for loop in macro.find_all(nodes.For)}
    for loop in loops:
        names = parameters.get(id(loop), {"content"})
        if is_content(loop.iter) or (isinstance(loop.iter, nodes.Name) and loop.iter.name in names):
            return isinstance(loop.target, nodes.Name)
    return False


def sglang_loops_over_content(tree: nodes.Template) -> bool:
    """SGLang knows a message only by these three names."""
    owners = (_content_owner(loop.iter) for loop in tree.find_all(nodes.For))
    return any(_dotted_name(owner) in ("message", "msg", "m") for owner in owners)


def _content_owner(node: nodes.Node) -> nodes.Node | None:
    match _unwrap(node):
        case nodes.Getattr(node=owner, attr="content"):
            return owner
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return owner
    return None


def _aliases_of_messages(tree: nodes.Template) -> set[str]:
    copies: list[tuple[str | None, str | None]] = []
    for assignment in tree.find_all(nodes.Assign):
        target = _dotted_name(assignment.target)
        copies.append((target, _dotted_name(_unwrap(assignment.node))))
        match assignment.node:
            case nodes.Call(node=nodes.Name(name="namespace"), kwargs=fields):
                copies += [(f"{target}.{field.key}", _dotted_name(_unwrap(field.value))) for field in fields]
    aliases = {"messages"}
    while more := {target for target, source in copies if target and source in aliases} - aliases:
        aliases |= more
    return aliases


def _arguments(tree: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, nodes.Node]]:
    names = [parameter.name for parameter in macro.args]
    for call in tree.find_all(nodes.Call):
        if _dotted_name(call.node) == macro.name:
            yield from zip(names, call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs if keyword.key in names)


def _unwrap(node: nodes.Node | None) -> nodes.Node | None:
    """Returns the expression under any filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _dotted_name(node: nodes.Node | None) -> str | None:
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    if isinstance(node, nodes.Getattr) and (owner := _dotted_name(node.node)):
        return f"{owner}.{node.attr}"
    return None
