"""Makes a copy of a function in which whatever could run other code goes through an `Evaluator`.

    out = self.bn(out)      becomes     out = e.call(e.reading(self, "bn").bn, out)
    out += skip                         out = e.add(out, skip, True)
    return out * scale                  return e.operand(e.value(out)) * e.operand(scale)

The evaluator may return a `Deferred` in place of a tensor. The copy keeps one only in a local
variable, and hands it on only at that variable's last read. Every other use takes its value, so
no other code ever sees one.

Syntax that is not named here is not routed: it runs as it is, once no norm is waiting.
"""

import ast
import inspect
import threading
from collections import Counter
from types import CodeType, FunctionType
from typing import Any, cast

from abnkit.rewrite.fusion.known import CASTS
from abnkit.rewrite.fusion.liveness import Liveness, Names, assigned_name, is_followed, reads
from abnkit.rewrite.fusion.sources import UnreadableError, mangled, recompiled

EVALUATOR = "__abnkit__"  # the copy's extra keyword argument

_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FRAME_READERS = {"locals", "vars", "globals", "dir", "eval", "exec", "breakpoint"}
_FRAME_GETTERS = {"_getframe", "currentframe"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ADDS = {"add", "add_"}
_TENSOR_METHODS = {"relu", "relu_", *_ADDS, *CASTS}

# By id, since hashing code is slow. Holding the original keeps its id from being used again.
_copies: dict[int, tuple[CodeType, CodeType | str]] = {}
_compiling = threading.Lock()  # parsing and the filters of warnings are not safe on threads


def routed(function: FunctionType) -> FunctionType | str:
    """The copy, or the reason why there can be none."""
    original = function.__code__
    if id(original) not in _copies:
        with _compiling:
            if id(original) not in _copies:
                _copies[id(original)] = original, _routed_code(function)
    code = _copies[id(original)][1]
    if isinstance(code, str):
        return code
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _routed_code(function: FunctionType) -> CodeType | str:
    if function.__code__.co_flags & _SUSPENDS:
        return "it is a generator or a coroutine"
    try:
        return recompiled(function, lambda tree: _Router(tree, function.__code__).rewrite())
    except UnreadableError as error:
        return str(error)
    except (SyntaxError, ValueError, RecursionError) as error:
        return f"its copy does not compile ({error})"


def _evaluators(name: str, like: Any) -> ast.expr:
    return ast.copy_location(ast.Attribute(ast.Name(EVALUATOR, ast.Load()), name, ast.Load()), like)


def _ask(method: str, like: Any, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(_evaluators(method, like), [*arguments], []), like)


def _bind(name: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)


def _load(name: str, like: Any) -> ast.Name:
    return ast.copy_location(ast.Name(name, ast.Load()), like)


def _pinned(definition: ast.FunctionDef) -> set[str]:
    """The variables that other scopes can see, which therefore hold only real values."""
    names = {"self"}
    for node in (part for statement in definition.body for part in ast.walk(statement)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, _SCOPES + _DEFINITIONS):
            names.update(reads(node))
    return names


class _Router:
    def __init__(self, definition: ast.FunctionDef, code: CodeType) -> None:
        self.definition, self.code = definition, code
        self.parameters = [a.arg for a in definition.args.posonlyargs + definition.args.args]
        bound = (assigned_name(n) for n in ast.walk(definition) if isinstance(n, ast.stmt))
        self.holders = {*self.parameters, *bound} - {None, *_pinned(definition)}
        self.liveness = Liveness(definition.body)
        self.live = Names()  # after the statement being rewritten
        self.reads = Counter[str]()  # in that statement; none where nothing may be handed on

    def rewrite(self) -> None:
        definition, first = self.definition, self.definition.body[0]
        attributes = {node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute)}
        if readers := (_FRAME_READERS & reads(definition).keys()) | (_FRAME_GETTERS & attributes):
            raise UnreadableError(f"it uses {min(readers)}()")
        pinned = [name for name in self.parameters if name not in self.holders]
        prologue = [_bind(n, _ask("value", first, _load(n, first))) for n in pinned]
        if any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(definition)):
            prologue.append(ast.Expr(_ask("assigns_outside", first)))
        definition.body = prologue + self.block(definition.body)
        definition.args.kwonlyargs.append(ast.arg(EVALUATOR))
        definition.args.kw_defaults.append(None)

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in body for new in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        self.live, self.reads = Names(), Counter()
        if isinstance(node, ast.Pass | ast.Break | ast.Continue | ast.Global | ast.Nonlocal):
            return [node]
        if isinstance(node, ast.If | ast.For | ast.While | ast.With):
            return [self.compound(node)]
        if is_followed(node):
            self.live, self.reads = self.liveness.after[node], reads(node)
        if (name := assigned_name(node)) is not None:
            return self.binding(name, node)
        if isinstance(node, ast.Return | ast.Expr):
            node.value = node.value and self.deferred(node.value)
        elif isinstance(node, ast.Assert):
            node.test, node.msg = self.test(node.test), node.msg and self.real(node.msg)
        elif isinstance(node, ast.Assign):
            node.value = self.assigned(self.real(node.value), node.targets)
            node.targets = [*map(self.target, node.targets)]
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value is not None:
            node.value = _ask("foreign", node.value, self.real(node.value))
            node.target = self.target(node.target, "updated")
        elif isinstance(node, ast.Raise):
            node.exc = node.exc and _ask("foreign", node, self.real(node.exc))
            node.cause = node.cause and self.real(node.cause)
        else:
            body = _TakeValues(self.holders).visit(ast.Module([node], [])).body
            return [ast.copy_location(ast.If(_ask("runs_unrouted", node), body, []), node)]
        return [node]

    def compound(self, node: ast.If | ast.For | ast.While | ast.With) -> ast.stmt:
        if isinstance(node, ast.With):
            for item in node.items:
                manager = item.context_expr
                item.context_expr = _ask("manager", manager, self.real(manager))
                item.optional_vars = item.optional_vars and self.target(item.optional_vars)
            # What the block began has to run under its grad mode and autocast.
            inside = ast.withitem(_ask("block", node, ast.Constant(len(node.items))))
            node.body = [ast.With([inside], self.block(node.body))]
            return node
        if isinstance(node, ast.For):
            depth = ast.Constant(_depth(node.target))
            node.iter = _ask("loop", node.iter, self.real(node.iter), depth)
            node.target = self.target(node.target)
        else:
            node.test = self.test(node.test)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        return node

    def binding(self, name: str, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.AugAssign):
            old = _load(name, node.target)
            if not isinstance(node.op, ast.Add):
                node.value = _ask("foreign", node.value, self.real(node.value))
                return [_bind(name, _ask("foreign", node, self.real(old))), node]
            value = _ask("add", node, *self.addends([old, node.value]), ast.Constant(True))
            return [_bind(name, value if name in self.holders else _ask("value", node, value))]
        node.value = self.deferred(node.value) if name in self.holders else self.real(node.value)
        return [node]

    def assigned(self, value: ast.expr, targets: list[ast.expr]) -> ast.expr:
        depth = max(map(_depth, targets))
        return _ask("unpacked", value, value, ast.Constant(depth)) if depth else value

    def target(self, node: Any, check: str = "foreign") -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = [*map(self.target, node.elts)]
        elif isinstance(node, ast.Starred):
            node.value = self.target(node.value)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            node.value = _ask(check, node.value, self.real(node.value))
            if isinstance(node, ast.Subscript):
                node.slice = self.index(node.slice)
        return node

    def deferred(self, node: ast.expr) -> ast.expr:
        """An expression whose result may be a `Deferred`."""
        if isinstance(node, ast.Name) and self.reads[node.id] == 1 and node.id not in self.live:
            return node
        if isinstance(node, ast.IfExp):
            node.test = self.test(node.test)
            node.body, node.orelse = self.deferred(node.body), self.deferred(node.orelse)
            return node
        if _is_sum(node):
            addends = self.addends([cast(Any, node).left, cast(Any, node).right])
            return _ask("add", node, *addends, ast.Constant(False))
        if isinstance(node, ast.Call) and not _is_bare_super(node):
            return self.call(node)
        return cast(ast.expr, self.real(node))

    def real(self, node: Any) -> Any:
        """An expression with the value that it had before."""
        if isinstance(node, ast.Name):
            return _ask("value", node, node) if node.id in self.holders else node
        if isinstance(node, ast.Constant) or _is_bare_super(node):
            return node
        if _is_sum(node) or isinstance(node, ast.Call):
            return _ask("value", node, self.deferred(node))
        if isinstance(node, ast.Attribute):
            name = ast.Constant(mangled(node.attr, self.code))
            node.value = self.checked("reading", node.value, name)
        elif isinstance(node, ast.Subscript):
            node.value, node.slice = self.checked("container", node.value), self.index(node.slice)
        elif isinstance(node, ast.Starred):
            node.value = self.checked("container", node.value)
        elif isinstance(node, ast.BinOp):
            node.left, node.right = self.operand(node.left), self.operand(node.right)
        elif isinstance(node, ast.UnaryOp):
            negates = isinstance(node.op, ast.Not)
            node.operand = self.test(node.operand) if negates else self.operand(node.operand)
        elif isinstance(node, ast.Compare):
            route = self.real if _is_identity_test(node) else self.operand
            node.left, node.comparators = route(node.left), [*map(route, node.comparators)]
        elif isinstance(node, ast.BoolOp):
            node.values = [*map(self.test, node.values[:-1]), self.real(node.values[-1])]
        elif isinstance(node, ast.IfExp):
            node.test = self.test(node.test)
            node.body, node.orelse = self.real(node.body), self.real(node.orelse)
        elif isinstance(node, ast.Tuple | ast.List):
            node.elts = [*map(self.real, node.elts)]
        elif isinstance(node, ast.Dict):
            node.values = [
                self.checked("container", value) if key is None else self.real(value)
                for key, value in zip(node.keys, node.values, strict=True)
            ]
            node.keys = [key and self.operand(key) for key in node.keys]
        elif isinstance(node, ast.NamedExpr):
            node.value = self.real(node.value)
        else:
            unrouted = _TakeValues(self.holders).visit(node)
            choice = ast.IfExp(_ask("runs_unrouted", node), unrouted, _ask("unknown", node))
            return ast.copy_location(choice, node)
        return node

    def checked(self, check: str, node: ast.expr, *arguments: ast.expr) -> ast.expr:
        """The value of `node`, once the evaluator has seen what is about to be done with it."""
        if isinstance(node, ast.Constant):
            return node
        asking = _ask(check, node, self.real(node), *arguments)
        if not isinstance(node, ast.Name):
            return asking
        # Mostly no norm is waiting, and then this saves a call.
        plain = self.real(_load(node.id, node))
        return ast.copy_location(ast.IfExp(_evaluators("careful", node), asking, plain), node)

    def operand(self, node: ast.expr) -> ast.expr:
        return self.checked("operand", node)

    def test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):  # each value is tested once, as in the original
            node.values = [*map(self.test, node.values)]
            return node
        return self.real(node) if _is_identity_test(node) else self.checked("container", node)

    def index(self, node: Any) -> Any:
        if isinstance(node, ast.Slice):
            for field, part in ast.iter_fields(node):
                setattr(node, field, part and self.operand(part))
        elif isinstance(node, ast.Tuple):
            node.elts = [*map(self.index, node.elts)]
        elif isinstance(node, ast.Starred):
            node.value = self.operand(node.value)
        else:
            node = self.operand(node)
        return node

    def call(self, node: ast.Call) -> ast.expr:
        target, arguments = node.func, node.args
        name = target.attr if isinstance(target, ast.Attribute) else None
        hand_on = self.addends if name in _ADDS else lambda nodes: [*map(self.deferred, nodes)]
        if isinstance(target, ast.Attribute) and name in _TENSOR_METHODS:
            new = _ask("method", node, ast.Constant(name), *hand_on([target.value, *arguments]))
        else:
            new = _ask("call", node, self.real(target), *hand_on(arguments))
        new.keywords = [
            ast.keyword(k.arg, self.real(k.value) if k.arg else self.checked("container", k.value))
            for k in node.keywords
        ]
        return new

    def addends(self, nodes: list[ast.expr]) -> list[ast.expr]:
        """A fused layer saves its residual, so one that this function may yet modify is out."""
        local = [
            node.id for node in nodes if isinstance(node, ast.Name) and node.id in self.holders
        ]
        return [*map(self.deferred if self.live.isdisjoint(local) else self.real, nodes)]


class _TakeValues(ast.NodeTransformer):
    """Leaves code as it is, on real values."""

    def __init__(self, holders: set[str | None]) -> None:
        self.holders = holders

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SCOPES + _DEFINITIONS):
            return node
        if isinstance(node, ast.Name) and node.id in self.holders:
            return _ask("value", node, node) if isinstance(node.ctx, ast.Load) else node
        self.generic_visit(node)
        if isinstance(node, ast.AugAssign) and (name := assigned_name(node)) in self.holders:
            return [_bind(str(name), _ask("value", node, _load(str(name), node))), node]
        return node


def _depth(target: ast.expr) -> int:
    """How many levels of a value an assignment to `target` unpacks."""
    if isinstance(target, ast.Starred):
        return _depth(target.value)
    is_unpacking = isinstance(target, ast.Tuple | ast.List)
    return 1 + max(map(_depth, cast(Any, target).elts), default=0) if is_unpacking else 0


def _is_sum(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _is_identity_test(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) and all(type(o) in (ast.Is, ast.IsNot) for o in node.ops)


def _is_bare_super(node: ast.expr) -> bool:
    """`super()` reads the frame that calls it."""
    is_super = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"
    return is_super and not cast(ast.Call, node).args
