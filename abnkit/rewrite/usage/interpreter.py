"""Follows abstract values through statements and expressions, whichever way each branch goes."""

import ast
import builtins
import operator
from typing import Any

from abnkit.rewrite.fusion import harmless, known
from abnkit.rewrite.fusion.liveness import reads
from abnkit.rewrite.fusion.sources import mangled
from abnkit.rewrite.usage.objects import Objects
from abnkit.rewrite.usage.values import (
    UNKNOWN,
    Arguments,
    Frame,
    Items,
    Known,
    Value,
    Variables,
    joined,
    key_of,
    merged,
    only,
)

_MOST_STEPS = 500_000
_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
}


class Interpreter(Objects):
    _steps = 0

    def run(self, body: list[ast.stmt]) -> bool:
        """Whether any path reaches its end."""
        for node in body:
            if self.frame.variables is None:
                break
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise RecursionError
            self._statement(node)
            if self.frame.trail is not None and self.frame.variables is not None:
                self.frame.trail.append(dict(self.frame.variables))
        return self.frame.variables is not None

    def _from(self, state: Variables | None, body: list[ast.stmt]) -> Variables | None:
        self.frame.variables = None if state is None else dict(state)
        self.run(body)
        return self.frame.variables  # type: ignore[no-any-return]

    def _statement(self, node: ast.stmt) -> None:
        frame = self.frame
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            value = self.value(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, value)
        elif isinstance(node, ast.AugAssign):
            old, value = self.value(node.target), self.value(node.value)
            is_number = type(getattr(only(old), "value", None)) in (int, float, str)
            function = _OPERATORS.get(type(node.op)) if is_number else None
            self._assign(
                node.target,
                self.computed(function, old, value) if function else self.escape(old, value),
            )
        elif isinstance(node, ast.Expr):
            self.value(node.value)
        elif isinstance(node, ast.Return):
            value = (Known(None),) if node.value is None else self.value(node.value)
            frame.returned, frame.variables = joined(frame.returned, value), None
        elif isinstance(node, ast.Raise):
            frame.variables = None
        elif isinstance(node, ast.Break | ast.Continue):
            frame.jumps[type(node)].append(frame.variables)
            frame.variables = None
        elif isinstance(node, ast.If):
            truth, state = self._truth(node.test), frame.variables
            bodies = [
                b for b, way in ((node.body, True), (node.orelse, False)) if truth in (way, None)
            ]
            frame.variables = merged(*[self._from(state, body) for body in bodies])
        elif isinstance(node, ast.For | ast.While):
            self._loop(node)
        elif isinstance(node, ast.With | ast.Try | ast.TryStar):
            self._guarded(node)
        elif isinstance(node, ast.FunctionDef):
            self._assign(ast.Name(node.name), self._nested(node, node.body))
        elif isinstance(node, ast.Assert):
            self._truth(node.test)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            frame.captured.update(node.names)
        elif not isinstance(node, ast.Pass | ast.AnnAssign):
            self._unmodelled(node)

    def _unmodelled(self, node: ast.AST) -> Value:
        self.escape(*map(self.variable, reads(node)))
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                self.frame.variables[part.id] = joined(self.variable(part.id), UNKNOWN)
            elif isinstance(part, ast.Return):
                self.frame.returned = joined(self.frame.returned, UNKNOWN)
        return UNKNOWN

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.frame.variables[target.id] = value
            if target.id in self.frame.captured:
                self.escape(value)
        elif isinstance(target, ast.Tuple | ast.List):
            options, parts = [*map(self.items, value)], target.elts
            starred = any(isinstance(part, ast.Starred) for part in parts)
            for number, part in enumerate(parts):
                each = joined(
                    *(items.at(number, None if starred else len(parts)) for items in options)
                )
                if isinstance(part, ast.Starred):
                    part, each = part.value, (Items([each], is_exact=False),)
                self._assign(part, each)
        elif isinstance(target, ast.Attribute):
            name, self.stores = mangled(target.attr, self.frame.function.__code__), True
            old = joined(*(self.attribute(item, name) for item in self.value(target.value)))
            self.will_store(name, old)
            self.escape(value)
            self.read(old)
        elif isinstance(target, ast.Subscript):
            self.escape(value, self.value(target.value), self.value(target.slice))

    def _loop(self, node: ast.For | ast.While) -> None:
        frame = self.frame
        items = self.items_of(self.value(node.iter)) if isinstance(node, ast.For) else None
        outer, frame.jumps = frame.jumps, {ast.Break: []}

        def once(value: Value) -> None:
            frame.jumps[ast.Continue] = []
            if isinstance(node, ast.For):
                self._assign(node.target, value)
            else:
                self._truth(node.test)
            self.run(node.body)
            frame.variables = merged(frame.variables, *frame.jumps[ast.Continue])

        for value in [*items.values] if items and items.is_exact else ():
            if frame.variables is not None:
                once(value)
        outlines: list[object] = []
        # Until a round adds nothing. The second finds whatever the first has used already.
        while frame.variables is not None and not (items and items.is_exact):
            before = dict(frame.variables)
            once((items and joined(*items.values)) or UNKNOWN)
            frame.variables = {
                n: self._widened(v) for n, v in (merged(before, frame.variables) or {}).items()
            }
            outlines.append({n: self._outline(v) for n, v in frame.variables.items()})
            if len(outlines) > 1 and outlines[-1] == outlines[-2]:
                break
        breaks, frame.jumps = frame.jumps[ast.Break], outer
        frame.variables = merged(self._from(frame.variables, node.orelse), *breaks)

    def _widened(self, value: Value) -> Value:
        """A counter would take new values for ever."""
        numbers = [i for i in value if isinstance(i, Known) and type(i.value) in (int, float)]
        return (
            joined(tuple(i for i in value if i not in numbers), UNKNOWN)
            if len(numbers) > 1
            else value
        )

    def _outline(self, value: Value) -> object:
        leaves = [item for item in self.leaves(value) if self.matters(item)]
        return None in value, {
            key_of(item) if isinstance(item, Known) else (type(item), item.module)
            for item in leaves
        }

    def _guarded(self, node: ast.With | ast.Try | ast.TryStar) -> None:
        frame, may_resume = self.frame, not isinstance(node, ast.With)
        for item in getattr(node, "items", ()):
            made_by = getattr(item.context_expr, "func", None)
            kind = made_by and getattr(only(self.value(made_by)), "value", None)
            may_resume |= not any(kind is manager for manager in known.MANAGERS)
            manager = self.escape(self.value(item.context_expr))
            if item.optional_vars:
                self._assign(item.optional_vars, manager)
        if not may_resume:
            self.run(node.body)
            return
        outer, frame.trail = frame.trail, [dict(frame.variables)]
        self.run(node.body + getattr(node, "orelse", []))
        ends, anywhere = [frame.variables], merged(*frame.trail)
        bodies = [handler.body for handler in getattr(node, "handlers", ())] or [[]]
        ends += [self._from(anywhere, body) for body in bodies]
        final = getattr(node, "finalbody", [])
        self._from(merged(*frame.trail), final)
        frame.trail = outer if outer is None else outer + frame.trail
        frame.variables = self._from(merged(*ends), final)

    def _nested(self, node: ast.FunctionDef | ast.Lambda, body: list[ast.stmt]) -> Value:
        """Whoever calls it is not followed, so its arguments and its result escape."""
        outer = self.frame
        outer.captured.update(reads(node))
        self.escape(*map(self.value, filter(None, node.args.defaults + node.args.kw_defaults)))
        names = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        for name in reads(node):
            self.read(tuple(filter(self.is_single_use, self.leaves(self.variable(name)))))
        # By the time of a call, a variable may have been bound again.
        seen = {name: self._loosened(value) for name, value in outer.variables.items()}
        self.frame = Frame(outer.function, seen | dict.fromkeys(names, UNKNOWN))
        self.run(body)
        returned, self.frame = self.frame.returned, outer
        for part in ast.walk(node):
            for name in part.names if isinstance(part, ast.Nonlocal) else ():
                outer.variables[name] = joined(self.variable(name), UNKNOWN)
        return self.escape(returned)

    def _loosened(self, value: Value) -> Value:
        is_module = any(callable(getattr(item, "value", None)) for item in value)
        return value if is_module else joined(value, UNKNOWN)

    def variable(self, name: str) -> Value:
        function = self.frame.function
        if name in self.frame.variables:
            return self.frame.variables[name] or UNKNOWN
        if name in ("locals", "vars", "eval", "exec"):
            return self.escape(*self.frame.variables.values())
        if name in function.__code__.co_freevars:
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            found = None if cell == type(cell)() else cell.cell_contents
        else:
            found = function.__globals__.get(name, getattr(builtins, name, None))
        is_local = name in function.__code__.co_varnames + function.__code__.co_cellvars
        return (Known(found),) if self.is_code(found) and not is_local else UNKNOWN

    def _truth(self, node: ast.expr) -> bool | None:
        if isinstance(node, ast.BoolOp):
            decisive, truths = isinstance(node.op, ast.Or), []
            for part in node.values:
                truths.append(self._truth(part))
                if truths[-1] is decisive:
                    return decisive
            return None if None in truths else not decisive
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            truth = self._truth(node.operand)
            return None if truth is None else not truth
        value = self.value(node)
        item = only(value)
        if isinstance(item, Known) and id(item.value) not in self.changing:
            is_plain = self.is_fixed(item.value) or harmless.is_container(item.value)
            if is_plain:
                return bool(item.value)
        self.read(tuple(item for item in value if not isinstance(item, Known | Items)))
        return None

    def value(self, node: Any) -> Value:
        if isinstance(node, ast.Constant):
            return (Known(node.value),)
        if isinstance(node, ast.Name):
            return self.variable(node.id)
        if isinstance(node, ast.Attribute):
            name = mangled(node.attr, self.frame.function.__code__)
            return joined(*(self.attribute(item, name) for item in self.value(node.value)))
        if isinstance(node, ast.Call):
            return self.call(self.value(node.func), self._arguments(node.args, node.keywords))
        if isinstance(node, ast.Subscript):
            owner, index = self.value(node.value), self.value(node.slice)
            self.read(index)
            return joined(
                *(self.indexed(i, index, isinstance(node.slice, ast.Slice)) for i in owner)
            )
        if isinstance(node, ast.Slice):
            bounds = (node.lower, node.upper, node.step)
            return self.computed(slice, *(self.value(b or ast.Constant(None)) for b in bounds))
        if isinstance(node, ast.Tuple | ast.List):
            values, _, rest = self._arguments(node.elts, [])
            return (Items([*values, rest], False) if rest else Items(values),)
        if isinstance(node, ast.IfExp):
            truth = self._truth(node.test)
            ways = ((node.body, True), (node.orelse, False))
            return joined(*[self.value(part) for part, way in ways if truth in (way, None)])
        if isinstance(node, ast.NamedExpr):
            value = self.value(node.value)
            self._assign(node.target, joined(self.frame.variables.get(node.target.id, ()), value))
            return value
        if isinstance(node, ast.Lambda):
            return self._nested(node, [ast.Return(node.body)])
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            return self._comprehension(node)
        if isinstance(node, ast.Yield | ast.YieldFrom) and node.value is not None:
            value = self.value(node.value)
            values = [value] if isinstance(node, ast.Yield) else self.items_of(value).values
            self.frame.returned = joined(self.frame.returned, (Items(values, is_exact=False),))
            return UNKNOWN
        parts = [self.value(p) for p in ast.iter_child_nodes(node) if isinstance(p, ast.expr)]
        return self._operation(node, parts)

    def _operation(self, node: ast.expr, parts: list[Value]) -> Value:
        if isinstance(node, ast.BoolOp):
            return joined(*parts)
        if isinstance(node, ast.JoinedStr):
            return self.computed(lambda *texts: "".join(texts), *parts)
        if isinstance(node, ast.FormattedValue):
            return self.computed(format if node.conversion < 0 else None, *parts)
        kinds = [type(op) for op in getattr(node, "ops", [getattr(node, "op", None)])]
        if kinds in ([ast.Is], [ast.IsNot]):
            left, right = map(only, parts)
            if (
                isinstance(left, Known)
                and isinstance(right, Known)
                and (left.value is None or right.value is None)
            ):
                return (Known((left.value is right.value) == (kinds == [ast.Is])),)
            return (
                UNKNOWN
                if any(getattr(p, "value", 0) is None for p in (left, right))
                else self.read(*parts)
            )
        if len(kinds) == 1 and kinds[0] in _OPERATORS:
            return self.computed(_OPERATORS[kinds[0]], *parts)
        return self.escape(*parts)

    def _arguments(self, nodes: list[ast.expr], keywords: list[ast.keyword]) -> Arguments:
        positional: list[Value] = []
        rest: Value = ()
        for node in nodes:
            if isinstance(node, ast.Starred):
                items = self.items_of(self.value(node.value))
            else:
                items = Items([self.value(node)])
            if rest or not items.is_exact:
                rest = joined(rest, *items.values, UNKNOWN)
            else:
                positional += items.values
        named = {keyword.arg: self.value(keyword.value) for keyword in keywords if keyword.arg}
        unnamed = [self.read(self.value(keyword.value)) for keyword in keywords if not keyword.arg]
        return Arguments(positional, named, joined(rest, *unnamed))

    def _comprehension(self, node: Any) -> Value:
        """As the loops that it stands for, adding to a list."""
        if isinstance(node, ast.GeneratorExp):  # it may run after its variables have changed
            self.frame.captured.update(reads(node))
        element = ast.Tuple([node.key, node.value]) if isinstance(node, ast.DictComp) else node.elt
        before = dict(self.frame.variables)
        result = Items([], is_exact=False)
        for _ in range(2):  # a second round finds whatever the first has used already
            for loop in node.generators:
                self._assign(
                    loop.target, joined(*self.items_of(self.value(loop.iter)).values, UNKNOWN)
                )
                for test in loop.ifs:
                    self._truth(test)
            result.values.append(self.value(element))
        self.frame.variables = merged(before, self.frame.variables)
        return self.escape((result,)) if isinstance(node, ast.DictComp) else (result,)
