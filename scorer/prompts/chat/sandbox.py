"""Jinja, set up as `transformers` sets it up, and made stoppable.

Each loop pass and macro call takes a step of the request's budget, and the text built on the way is counted.
"""

from collections.abc import Callable, Sized
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from scorer.prompts.budget import Budget
from scorer.prompts.chat import size_limits
from scorer.prompts.reuse import loops, passes, rewrite
from scorer.prompts.reuse.loops import call_filter

# No template or request can spell these names.
_BUDGET = " budget"
_STEP, _BUILT, _BUFFERED = " step", " built", " buffered"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem"))
_READING_METHODS = frozenset(("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "get", "items"))
_DATA_TYPES = frozenset((bool, int, str, list, dict, type(None)))
_JINJA_KWARGS = frozenset(("_loop_vars", "_block_vars"))
_UNCOUNTED_SIZE = 256  # values this short are bounded by the count of steps


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Compiler(CodeGenerator):
    """Compiles `message.role` and `message["role"]` to a plain lookup, and `loop.first` likewise.

    The sandbox would allow these too, but its check costs a Python call, and templates do little else.
    """

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and node.node.name == "loop" and node.attr in _LOOP_ATTRIBUTES:
            name = frame.symbols.ref("loop")
            self.write(f"({name}.{node.attr} if type({name}) is LoopContext else ")
            is_open = True
        else:
            is_open = node.attr not in _DICT_ATTRIBUTES and self._open_lookup(node.node, node.attr, frame)
        super().visit_Getattr(node, frame)
        self.write(")" if is_open else "")

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        is_key = isinstance(key, str) and self._open_lookup(node.node, key, frame)
        if type(key) is int and key >= 0 and isinstance(node.node, nodes.Name):
            name, is_key = frame.symbols.ref(node.node.name), True
            self.write(f"({name}[{key}] if type({name}) is list and len({name}) > {key} else ")
        super().visit_Getitem(node, frame)
        self.write(")" if is_key else "")

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name == rewrite.OUTER and isinstance(node.node, nodes.Const):
            self.write(frame.symbols.find_ref(node.node.value) or f"resolve({node.node.value!r})")
        elif node.name == _STEP:
            self.write(f"(context.parent[{_BUDGET!r}].step() is None)")
        elif node.name == loops.ENUMERATE and node.node:
            self.write("enumerate(")
            self.visit(node.node, frame)
            self.write(")")
        else:
            super().visit_Filter(node, frame)

    def _open_lookup(self, owner: nodes.Node, key: str, frame: Frame) -> bool:
        if not isinstance(owner, nodes.Name):
            return False
        name = frame.symbols.ref(owner.name)
        self.write(f"({name}[{key!r}] if type({name}) is dict and {key!r} in {name} else ")
        return True


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    intercepted_binops = frozenset(("*", "**", "%"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates do these lookups all the time, and the sandbox's checks cannot fail for them.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is dict or kind is str or kind is list:
            if not hasattr(kind, attribute) and not attribute.startswith("_"):
                return self.undefined(obj=obj, name=attribute)
            if attribute in _READING_METHODS:
                return getattr(obj, attribute)
        elif kind is Namespace and attribute[0] != "_":
            value = passes.attributes_of(obj).get(attribute, self)
            if type(value) in _DATA_TYPES:
                return value
        return super().getattr(obj, attribute)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        kind = type(__obj)
        if kind is BuiltinMethodType and type(__obj.__self__) in (str, dict):
            if __obj.__name__ in _READING_METHODS and kwargs.keys() <= _JINJA_KWARGS:
                return __obj(*args)
            args = size_limits.check(__obj.__name__, __obj.__self__, args)
        elif kind is Macro or __obj is Namespace or __obj is safe_range:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if kind is not Macro:
                return __obj(*args, **kwargs)
            takes_more = __obj.caller or __obj.catch_kwargs or __obj.catch_varargs
            if kwargs or takes_more or len(args) != len(__obj.arguments) or __context.eval_ctx.autoescape:
                return __obj(__context.eval_ctx, *args, **kwargs)
            return __obj._func(*args)
        return super().call(__context, __obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        size_limits.check_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)


class _Metering(NodeTransformer):
    """Adds the calls that spend the budget to a template's syntax tree."""

    _buffered = False

    def visit_For(self, node: nodes.For) -> nodes.Node:
        outer, self._buffered = self._buffered, self._buffered or node.recursive
        self.generic_visit(node)
        self._buffered = outer
        node.body.insert(0, nodes.ExprStmt(call_filter(_STEP, nodes.Const(None))))
        if node.test is not None:
            node.test = nodes.And(call_filter(_STEP, nodes.Const(True)), node.test)
        return node

    def visit_Macro(self, node: nodes.Macro | nodes.CallBlock) -> nodes.Node:
        self._visit_block(node)
        node.body.insert(0, nodes.ExprStmt(call_filter(_STEP, nodes.Const(None))))
        return node

    def _visit_block(self, node: Any) -> nodes.Node:
        """Jinja gathers a block's output in a list that `render` cannot see, so it is counted here."""
        outer, self._buffered = self._buffered, True
        node.body = [self.visit(statement) for statement in node.body]
        self._buffered = outer
        return node  # type: ignore[no-any-return]

    visit_CallBlock = visit_Macro
    visit_AssignBlock = visit_FilterBlock = visit_Block = _visit_block

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        inner: list[Any] = [self._visit_operands(child) for child in node.nodes]
        node.nodes = [call_filter(_BUFFERED, child) for child in inner] if self._buffered else inner
        return node

    def _visit_builder(self, node: nodes.Expr) -> nodes.Node:
        return call_filter(_BUILT, self._visit_operands(node))

    visit_Add = visit_Concat = visit_Mul = visit_Call = _visit_builder

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        return self.generic_visit(node) if node.name.startswith(" ") else self._visit_builder(node)

    def _visit_operands(self, node: nodes.Expr) -> Any:
        """A sum is counted once, however many terms it has."""
        if isinstance(node, nodes.Add):
            left = node.left
            if isinstance(left, nodes.Add) and (tail := _text(left.right)) and (more := _text(node.right)):
                # Each sum copies all that stands before it, so texts in a row are added as one.
                return self._visit_operands(nodes.Add(left.left, nodes.Const(tail + more)))
            node.left, node.right = self._visit_operands(left), self._visit_operands(node.right)
            return node
        return self.generic_visit(node)


def _text(node: nodes.Expr) -> str:
    return node.value if isinstance(node, nodes.Const) and type(node.value) is str else ""


@pass_context
def _inlined(context: Context, value: Any) -> NoReturn:
    raise AssertionError("the compiler writes this filter out")


@pass_context
def _built(context: Context, value: Any) -> Any:
    if isinstance(value, (str, list, tuple)) and len(value) > _UNCOUNTED_SIZE:
        context.parent[_BUDGET].build(size_limits.size_of(value))
    return value


@pass_context
def _buffered(context: Context, value: Any) -> Any:
    # The text counts four times, since a buffer is all held at once and then copied.
    text: Sized = value if isinstance(value, str) else str(value)
    context.parent[_BUDGET].count(4 * len(text))
    if len(text) > _UNCOUNTED_SIZE:
        context.parent[_BUDGET].step()
    return text


@pass_context
def _tojson(context: Context, value: Any, *args: Any, **kwargs: Any) -> str:
    return size_limits.to_json(context.parent[_BUDGET], value, *args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _environment() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters |= {_BUILT: _built, _BUFFERED: _buffered, "tojson": _tojson}
    sandbox.filters |= {name: size_limits.checked_filter(name) for name in size_limits.FILTERS}
    sandbox.filters |= passes.FILTERS | dict.fromkeys((_STEP, loops.ENUMERATE, rewrite.OUTER), _inlined)
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    del sandbox.globals["lipsum"]
    return sandbox


_SANDBOX = _environment()
_GLOBALS = dict(_SANDBOX.globals)
PURE_FUNCTIONS = {id(value): name for name, value in _GLOBALS.items() if value is not _strftime_now}
"""By their `id`, the names of the global functions whose result depends only on their arguments."""


def parse(source: str) -> nodes.Template:
    return _SANDBOX.parse(source)


def compile_template(source: str) -> Template:
    tree = parse(source)
    loops.end_finished_scans(tree)
    return _compile(tree)


def compile_resumable(source: str) -> Template | None:
    """A form of the template for `render_resuming`. It is None if none of its loops can be resumed."""
    tree = parse(source)
    loops.end_finished_scans(tree)
    return _compile(tree) if rewrite.resume_loops(tree) else None


def _compile(tree: nodes.Template) -> Template:
    loops.count_passes(tree)
    return _SANDBOX.from_string(_Metering().visit(tree).set_lineno(1).set_environment(_SANDBOX))


def render(template: Template, variables: dict[str, Any], budget: Budget) -> str:
    return _run(template, {**_GLOBALS, **variables, _BUDGET: budget}, [])


def render_resuming(template: Template, variables: dict[str, Any], budget: Budget, run: passes.Passes) -> str:
    """Raises `passes.CannotResume` if only the plain form can render these variables."""
    if "range" in variables:
        raise passes.CannotResume
    text = _run(template, {**_GLOBALS, **variables, _BUDGET: budget, passes.PASSES: run}, run.chunks)
    size_limits.size_of(text)
    return text


def _run(template: Template, variables: dict[str, Any], chunks: list[str]) -> str:
    # `Template.render` would copy the variables twice more, and gives no way to stop at a size.
    size = 0
    for chunk in template.root_render_func(Context(_SANDBOX, variables, None, template.blocks)):
        size += len(chunk)
        if size > size_limits.MAX_CHARS:
            size_limits.refuse()
        chunks.append(chunk)
    return "".join(chunks)
