"""What attributes, containers and calls do with abstract values.

A value that reaches anything not modelled here has escaped, and the subclass is told. So a gap in
the model loses precision only.
"""

import ast
import inspect
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from abnkit.rewrite.fusion import harmless, known
from abnkit.rewrite.fusion.sources import definition_of
from abnkit.rewrite.usage.values import (
    UNKNOWN,
    Arguments,
    Chain,
    Frame,
    Items,
    Known,
    Value,
    joined,
    key_of,
    only,
)

_LONGEST_LOOP = 1000
_CONSTANTS = (type(None), bool, int, float, str, range, slice)


class Objects:
    """`changing` collects the attributes and containers that the code changes."""

    def __init__(self, changing: set[object]) -> None:
        self.changing = changing
        self._results: dict[object, tuple[Value, Arguments]] = {}
        self.frame: Any = None
        self.stores = False  # whether the code assigns to any attribute

    def run(self, body: list[ast.stmt]) -> bool:
        raise NotImplementedError

    def variable(self, name: str) -> Value:
        raise NotImplementedError

    def escape_one(self, item: Any) -> None:
        raise NotImplementedError

    def matters(self, item: Any) -> bool:
        raise NotImplementedError

    def is_single_use(self, item: Any) -> bool:
        raise NotImplementedError

    def unwrapped(self, function: Any) -> Any:
        raise NotImplementedError

    def is_instance(self, value: Any, kinds: Any) -> bool:
        raise NotImplementedError

    def escape(self, *values: Value) -> Value:
        for item in self.leaves(joined(*values), blur=True):
            if isinstance(item, Known) and type(item.value) in (list, dict, set):
                self.changing.add(id(item.value))
            self.escape_one(item)
        return UNKNOWN

    def leaves(self, value: Value, blur: bool = False) -> list[Any]:
        leaves = []
        for item in filter(None, value):
            if isinstance(item, Items):
                leaves += self.leaves(joined(*item.values), blur)
                if blur:  # a list may be changed by whoever has it
                    item.values, item.is_exact = [joined(*item.values, UNKNOWN)], False
            else:
                leaves.append(item)
        return leaves

    def constants(self, *values: Value) -> list[Any] | None:
        items = [*map(only, values)]
        is_fixed = all(isinstance(item, Known) and self.is_fixed(item.value) for item in items)
        return [item.value for item in items] if is_fixed else None

    def is_fixed(self, value: Any) -> bool:
        if type(value) in _CONSTANTS:
            return True
        return id(value) not in self.changing and harmless.is_data(value, lambda _: False)

    def computed(self, function: Any, *values: Value) -> Value:
        if function is not None and (constants := self.constants(*values)) is not None:
            try:
                return (Known(function(*constants)),)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                pass
        return self.read(*values)

    def read(self, *values: Value) -> Value:
        """Used by an operation that changes no container."""
        for item in self.leaves(joined(*values)):
            self.escape_one(item)
        return UNKNOWN

    def attribute(self, item: Any, name: str) -> Value:
        if type(item) is Items and name in ("append", "extend"):
            return (Known(partial(self._grow, item, name)),)
        if not isinstance(item, Known):
            return self.escape((item,))
        owner = item.value
        if harmless.is_plain_attribute(owner, name) and hasattr(owner, name):
            found = getattr(owner, name)
            if type(owner) in (list, dict, set) and name not in ("keys", "values", "items", "get"):
                return self.escape((item,))
            is_global = isinstance(owner, ModuleType) and not self.is_code(found)
            return (Known(found), *UNKNOWN * (is_global or name in self.changing))
        getter = getattr(inspect.getattr_static(type(owner), name, None), "fget", None)
        if isinstance(getter, FunctionType):
            return self.call((Known(MethodType(getter, owner)),), Arguments([], {}))
        return UNKNOWN if harmless.is_absent(owner, name) else self.read((item,))

    @staticmethod
    def is_code(value: object) -> bool:
        """Any other global variable may have another value by the time of a call."""
        return callable(value) or isinstance(value, ModuleType)

    def will_store(self, name: str, old: Value) -> None:
        self.changing.add(name)

    def members(self, owner: Any) -> Value:
        """What an attribute of unknown name may be."""
        return self.escape((Known(owner),))

    def items(self, item: Any) -> Items:
        if isinstance(item, Items):
            return item
        value = item.value if isinstance(item, Known) else None
        is_listed = harmless.is_container(value) or isinstance(value, range)
        if not (is_listed and isinstance(value, Iterable)) or len(value) > _LONGEST_LOOP:  # type: ignore[arg-type]
            return Items([self.read((item,))], is_exact=False)
        values: list[Value] = [(Known(part),) for part in value]
        return Items([*values, UNKNOWN], False) if id(value) in self.changing else Items(values)

    def items_of(self, value: Value) -> Items:
        every = [*map(self.items, value)]
        if len(every) == 1:
            return every[0]
        return Items([part for items in every for part in items.values], is_exact=False)

    def indexed(self, item: Any, index: Value, is_slice: bool) -> Value:
        owner: Any = getattr(item, "value", None)
        key = self.constants(index)
        if hasattr(type(owner), "keys") and harmless.is_container(owner):
            if key and not is_slice and key[0] in owner and id(owner) not in self.changing:
                return (Known(owner[key[0]]),)
            return joined(*((Known(part),) for part in owner.values()), UNKNOWN)
        items = self.items(item)
        if is_slice:
            is_exact = bool(key) and items.is_exact
            part = Items(items.values[key[0]] if key and is_exact else items.values, is_exact)
            if (
                isinstance(owner, nn.Sequential)
                and type(owner).forward is not nn.Sequential.forward
            ):
                return self.escape((item,))  # the slice has that forward too
            return (Chain(part.values, part.is_exact),) if callable(owner) else (part,)
        if key and items.is_exact and type(key[0]) is int and abs(key[0] + 0.5) < len(items.values):
            return items.values[key[0]]
        return joined(*items.values) or UNKNOWN

    def call(self, callee: Value, arguments: Arguments) -> Value:
        results = []
        for item in callee:
            if isinstance(item, Known):
                results.append(self.call_known(item.value, arguments))
            elif isinstance(item, Chain) and item.is_exact and len(arguments.positional) == 1:
                value = arguments.positional[0]
                for layer in item.values:
                    value = self.call(layer, Arguments([value], {}))
                results.append(value)
            else:
                results.append(self.escape((item,), arguments.all()))
        return joined(*results)

    def call_known(self, callee: Any, arguments: Arguments) -> Value:
        positional, keywords, rest = arguments
        if isinstance(callee, partial) and callee.func == self._grow:
            return callee(arguments.all())  # type: ignore[no-any-return]
        if isinstance(callee, partial):
            given = {name: (Known(value),) for name, value in callee.keywords.items()}
            first: list[Value] = [(Known(value),) for value in callee.args]
            return self.call_known(
                callee.func, Arguments(first + positional, given | keywords, rest)
            )
        if isinstance(callee, MethodType) and isinstance(callee.__func__, FunctionType):
            positional = [(Known(callee.__self__),), *positional]
            return self._call_function(callee.__func__, Arguments(positional, keywords, rest))
        if isinstance(callee, FunctionType):
            return self._call_function(callee, arguments)
        if callee is nn.Sequential and all(map(_are_layers, positional)):
            return (Chain([*positional, rest], False) if rest else Chain(positional),)
        if callee is enumerate and keywords.keys() == {"start"}:
            positional, keywords = [*positional, keywords["start"]], {}
        if not (keywords or rest) and (result := self._call_builtin(callee, positional)):
            return result
        return self.escape((Known(callee),), arguments.all())

    def _grow(self, items: Items, method: str, value: Value) -> Value:
        """A list is shared by all paths, so its length is no longer known."""
        added = [value] if method == "append" else self.items_of(value).values
        self.read(tuple(filter(self.is_single_use, self.leaves(joined(*added)))))
        known = (tuple(item for item in part if not isinstance(item, Items)) for part in added)
        self.escape(*(tuple(item for item in part if isinstance(item, Items)) for part in added))
        items.values, items.is_exact = [joined(*items.values, *known, UNKNOWN)], False
        return (Known(None),)

    def _call_builtin(self, callee: Any, given: list[Value]) -> Value | None:
        if known.is_listing_method(callee) and id(callee.__self__) not in self.changing:
            return (Items([(Known(item),) for item in callee()]),)
        self.stores |= callee is setattr or callee is delattr
        if callee is setattr and len(given) == 3:
            for name in (item.value for item in given[1] if isinstance(item, Known)):
                self.will_store(name, joined(*(self.attribute(item, name) for item in given[0])))
        if callee is super:
            return self._super(given)
        if not given:
            return None
        if any(callee is kind for kind in (range, str, int, bool, min, max)):
            return self.computed(callee, *given)
        if any(callee is kind for kind in (getattr, hasattr, isinstance)) and len(given) > 1:
            return joined(*(self._inspect(callee, item, *given[1:]) for item in given[0]))
        if not any(callee is kind for kind in (*known.LISTERS, iter, next)):
            return None
        items = self.items_of(given[0])
        values, is_exact = items.values, items.is_exact
        if callee is len:
            return (Known(len(values)),) if is_exact else UNKNOWN
        if callee is next:
            items.is_exact = False  # what is left of it
            return joined(*values, *given[1:]) or UNKNOWN
        if callee is zip or callee is enumerate:
            columns = [items, *map(self.items_of, given[1:] if callee is zip else ())]
            if callee is enumerate:
                start = self.constants(*given[1:])
                counts = range(sum(start), sum(start) + len(values)) if start is not None else ()
                columns.insert(0, Items([(Known(n),) for n in counts], start is not None))
            if all(column.is_exact for column in columns):
                rows = zip(*(column.values for column in columns), strict=False)
                return (Items([(Items([*row]),) for row in rows]),)
            return (Items([(Items([joined(*c.values, UNKNOWN) for c in columns]),)], False),)
        # An iterator may be used up in several steps.
        return (Items(values[:: -1 if callee is reversed else 1], is_exact and callee is not iter),)

    def _super(self, given: list[Value]) -> Value | None:
        function = self.frame.function
        names = function.__code__.co_varnames[:1]
        given = given or [self.variable(name) for name in ("__class__", *names)]
        parts = [*map(only, given)]
        if len(parts) == 2 and all(isinstance(part, Known) for part in parts):
            kind, owner = (part.value for part in parts)
            if isinstance(kind, type) and isinstance(owner, kind):
                return (Known(super(kind, owner)),)
        self.escape(*given)
        return None

    def _inspect(self, callee: Any, item: Any, second: Value, *default: Value) -> Value:
        if not isinstance(item, Known):
            is_attribute = callee is getattr
            return joined(self.escape((item,)), *default) if is_attribute else UNKNOWN
        if callee is isinstance:
            kinds = self.leaves(second) if None not in second else []
            if kinds and all(isinstance(getattr(k, "value", None), type) for k in kinds):
                answer = self.is_instance(item.value, tuple(kind.value for kind in kinds))
                return (Known(answer),) if len(second) == 1 else UNKNOWN
            return self.read((item,))
        names = [getattr(name, "value", None) for name in second]
        if not all(isinstance(name, str) for name in names):
            found = self.members(item.value)
        else:
            found = joined(*(self.attribute(item, str(name)) for name in names))
        return joined(found, *default) if callee is getattr else UNKNOWN

    def _call_function(self, function: FunctionType, arguments: Arguments) -> Value:
        leaves = self.leaves(arguments.all())
        if not any(map(self.matters, leaves)):
            return self.escape(arguments.all())
        function = self.unwrapped(function)
        is_library = known.is_library(function.__globals__.get("__name__", ""))
        if is_library or (definition := definition_of(function)) is None:
            return self.escape(arguments.all())
        values = (*arguments.positional, *arguments.keywords.values(), arguments.rest)
        key = function, *arguments.keywords, *(frozenset(map(key_of, value)) for value in values)
        if key in self._results:
            return self._results[key][0]
        caller, self.frame = self.frame, Frame(function, {})
        try:
            self._bind(function, definition.args, arguments)
            falls_off = self.run(definition.body)
            result = joined(self.frame.returned, (Known(None),) * falls_off)
        finally:
            self.frame = caller
        if all(isinstance(item, Known | None) for item in (*arguments.all(), *result)):
            self._results[key] = result, arguments  # which keeps the ids in the key alive
        return result

    def _bind(self, function: FunctionType, wanted: ast.arguments, given: Arguments) -> None:
        names = [argument.arg for argument in wanted.posonlyargs + wanted.args]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        variables, keywords = dict(zip(names, given.positional, strict=False)), dict(given.keywords)
        for name in (*names[len(variables) :], *(argument.arg for argument in wanted.kwonlyargs)):
            default = (Known(defaults[name]),) if name in defaults else ()
            variables[name] = keywords.pop(name, ()) or joined(default, given.rest) or UNKNOWN
        extra = given.positional[len(names) :]
        if wanted.vararg:
            variables[wanted.vararg.arg] = (
                Items(extra + [given.rest] * bool(given.rest), not given.rest),
            )
        if wanted.kwarg:
            variables[wanted.kwarg.arg] = self.escape(*keywords.values(), given.rest)
        self.frame.variables = variables


def _are_layers(value: Value) -> bool:
    return all(isinstance(getattr(item, "value", None), nn.Module) for item in value)
