"""Finds each norm that is a convolution's only reader and reads nothing else, for `fold`.

`torch.fx` traces one method at a time, with the modules that it calls as leaves. A method that
cannot be traced keeps every module that it could use out of any pair.
"""

import copy
import inspect
import weakref
from collections import defaultdict
from typing import Any

from torch import fx, nn

from abnkit.nn import ABN
from abnkit.rewrite._private import is_observed
from abnkit.rewrite.converted_norms import is_batch_norm
from abnkit.rewrite.reach import CONVOLUTIONS, Method, assigned_attributes, methods_of, opcodes

_MOST_PATHS = 64
# A trace does not show these uses of a module, or the branches that they decide.
_UNTRACED = {
    *("eps", "momentum", "num_features", "affine", "track_running_stats", "running_mean"),
    *("running_var", "bias", "register_forward_hook", "register_forward_pre_hook"),
}
_TYPE_TESTS = {"isinstance", "type", "hasattr", "is_tensor"}


def find_pairs(model: nn.Module) -> list[tuple[nn.Module, nn.Module, bool]]:
    """Returns each convolution, its norm, and whether any call passes that norm a residual."""
    # Tracing runs the model's code, so it runs on a copy, which shares only the parameters.
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    scratch = copy.deepcopy(model, memo)
    originals = dict(zip(scratch.modules(), model.modules(), strict=True))
    uses = _Uses()
    for module in originals:
        methods = methods_of(module)
        assigned = set[str]().union(*map(assigned_attributes, methods))
        changing = {n for n in assigned if not isinstance(getattr(module, n, module), nn.Module)}
        for method in methods:
            uses.add(module, method, changing)
    return [
        (originals[conv], originals[norm], norm in uses.with_residual)
        for conv, (norm, *others) in uses.readers.items()
        if not others
        and type(conv) in CONVOLUTIONS
        and _is_norm(norm)
        and uses.sources[norm] == {conv}
        and not any(part in uses.unknown or is_observed(part) for part in (conv, norm))
        and {conv, norm} <= originals.keys()
    ]


def _is_norm(module: Any) -> bool:
    return module is not None and (is_batch_norm(module) or isinstance(module, ABN))


class _Uses:
    """Collects each module's readers and sources. None stands for one that is not a module."""

    def __init__(self) -> None:
        self.readers: dict[nn.Module, set[Any]] = defaultdict(set)
        self.sources: dict[nn.Module, set[Any]] = defaultdict(set)
        self.with_residual: set[nn.Module] = set()
        self.unknown: set[nn.Module] = set()

    def add(self, module: nn.Module, method: Method, changing: set[str]) -> None:
        touched = method.called | method.reached
        layers = {part for part in touched if type(part) in CONVOLUTIONS or _is_norm(part)}
        if not layers:
            return
        if method.names & _UNTRACED:
            self.unknown |= layers & method.reached
        switches = {name for name in method.names & changing if type(getattr(module, name)) is bool}
        has_hidden_paths = method.names & ((changing - switches) | _TYPE_TESTS)
        is_traceable = not has_hidden_paths and "CHECK_EXC_MATCH" not in opcodes(method)
        if not (is_traceable and method.is_forward and self._trace(module, method)):
            self.unknown |= layers
            return
        for name in switches:  # another method may flip these
            setattr(module, name, not (value := getattr(module, name)))
            self._trace(module, method)
            setattr(module, name, value)

    def _trace(self, module: nn.Module, method: Method) -> bool:
        """Follows every branch on a tensor or a flag. Returns whether that could be done."""
        parameters = list(inspect.signature(method.function).parameters.values())[1:]
        required = [p.name for p in parameters if _is_named(p) and p.default is p.empty]
        flags = [p.name for p in parameters if isinstance(p.default, bool)]
        optional = [p.name for p in parameters if p.default is None]
        # An optional argument may be of any type, so a trace with one is allowed to fail.
        for name in optional:
            self._trace_paths(module, method, [*required, *flags, name])
        return self._trace_paths(module, method, required + flags)

    def _trace_paths(self, module: nn.Module, method: Method, names: list[str]) -> bool:
        waiting: list[list[bool]] = [[]]
        outcomes: list[str] = []
        while waiting and len(outcomes) < _MOST_PATHS:
            tracer = _Tracer(given := waiting.pop())
            try:
                tracer.trace(_Call(module, method, names, tracer))
                outcomes.append("returned")
            # A model raises these to refuse an input.
            except (AssertionError, ValueError) as error:
                outcomes.append("failed" if isinstance(error, fx.proxy.TraceError) else "refused")
            except Exception:
                outcomes.append("failed")
            self._read(tracer, is_whole=outcomes[-1] == "returned")
            taken = tracer.branches
            waiting += ([*taken[:branch], True] for branch in range(len(given), len(taken)))
        return not waiting and "failed" not in outcomes and "returned" in outcomes

    def _read(self, tracer: "_Tracer", is_whole: bool) -> None:
        def module_of(node: Any) -> Any:
            is_call = isinstance(node, fx.Node) and node.op == "call_module"
            return tracer.root.get_submodule(str(node.target)) if is_call else None

        for node in tracer.graph.nodes:
            if node.op == "get_attr":  # a weight that is read directly
                self.unknown.add(tracer.root.get_submodule(str(node.target).rpartition(".")[0]))
            if (module := module_of(node)) is None:
                continue
            for user in node.users:
                is_only_first = [*user.args, *user.kwargs.values()].count(node) == 1
                is_input = is_only_first and user.args[:1] == (node,)
                self.readers[module].add(module_of(user) if is_input else None)
            if is_whole and (not node.users or tracer.outputs[node]() is not None):
                self.readers[module].add(None)  # the method has stored it
            self.sources[module].add(module_of(node.args[0]) if node.args else None)
            if len(node.args) + len(node.kwargs) > 1:
                self.with_residual.add(module)


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


class _Tracer(fx.Tracer):
    """Takes the given `branches` where the code tests a tensor, and false ones after those."""

    def __init__(self, branches: list[bool]) -> None:
        super().__init__()
        self.branches, self._taken = list(branches), 0
        self.outputs: dict[fx.Node, weakref.ref[fx.Proxy]] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def to_bool(self, obj: fx.Proxy) -> bool:
        self._taken += 1
        self.branches += [False] * (self._taken - len(self.branches))
        if self._taken > _MOST_PATHS:
            raise fx.proxy.TraceError("a loop depends on a tensor")
        return self.branches[self._taken - 1]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        proxy = super().proxy(node)
        self.outputs[node] = weakref.ref(proxy)
        return proxy


class _Call(nn.Module):
    """Gives `torch.fx` a forward that calls one method, with placeholders for some arguments."""

    def __init__(self, module: nn.Module, method: Method, names: list[str], tracer: _Tracer):
        super().__init__()
        self.module, self.call = module, (method.function, names, tracer)

    def forward(self) -> Any:
        function, names, tracer = self.call
        inputs = {name: tracer.create_proxy("placeholder", name, (), {}) for name in names}
        return function(self.module, **inputs)
