"""Rewrites the compiler's graph of forward and backward, so that backward rebuilds norms' outputs.

Left to itself the partitioner saves them, and told to recompute them it may do so all at once. So
backward gets its own copy of each, and of the pointwise ops that follow, which reads the norm's
statistics through an op that waits for the latest gradient.
"""

from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from abnkit.remat._private import is_in_backward, is_in_checkpoint

# A rebuilt chain of residuals has at most this many links, as in kernels/engine/playback.h.
_MOST_LINKS_HELD = 6

aten, ops = torch.ops.aten, torch.ops.abnkit


class Lineage(NamedTuple):
    """Lists the nodes that have to run to make a node again."""

    # the inputs of the norms that it is rebuilt from, which are saved anyway
    norms: frozenset[Node]
    # other tensors of its size that it reads, which may have to be saved in its place
    others: frozenset[Node]


def rebuild_in_backward(graph: Graph) -> None:
    inside = _remove_marks(graph)
    rebuilder = _Rebuilder(graph, inside, _rebuildable(graph, inside))
    gradients: set[Node] = set()
    for node in list(graph.nodes):
        is_given = node.op == "placeholder" and "tangents" in str(node.target)
        if is_in_backward(node) and node.op == "call_function":
            rebuilder.serve(node)
        if is_given or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
            # Waiting for a pointwise result would keep the compiler from fusing it away.
            if _is_tensor(node) and not _is_cheap(node):
                rebuilder.gradient = node


def _remove_marks(graph: Graph) -> dict[Node, Node]:
    """Returns each node on the way from a norm's input to its output, with that input."""
    inside: dict[Node, Node] = {}
    for mark in graph.find_nodes(op="call_function", target=ops.rebuildable.default):
        out, x = mark.args
        mark.replace_all_uses_with(out)
        graph.erase_node(mark)
        while x.target in (aten.detach.default, aten.alias.default):
            x = x.args[0]
        found = _between(x, out, {})
        inside.update(dict.fromkeys(found, x))
    return inside


def _between(x: Node, node: Node, known: dict[Node, set[Node]]) -> set[Node]:
    if node not in known:
        known[node] = set()
        # A norm's nodes are cheap ops or kernels' results, and they all come after its input.
        if x < node and (_is_cheap(node) or _is_kernel_output(node)):
            inputs = _inputs(node)
            behind = set[Node]().union(*(_between(x, other, known) for other in inputs))
            known[node] = {node, *behind} if behind or x in inputs else set()
    return known[node]


def _rebuildable(graph: Graph, inside: dict[Node, Node]) -> dict[Node, Lineage]:
    written = {node.args[0] for node in graph.nodes if node.target is aten.copy_.default}
    lineages: dict[Node, Lineage] = {}
    for node in graph.nodes:
        if (
            is_in_backward(node)
            or is_in_checkpoint(node)
            or not (node in inside or _is_cheap(node))
        ):
            continue
        norms, others = {inside[node]} if node in inside else set(), set[Node]()
        for source in (inputs := _inputs(node)):
            if source in lineages:
                norms |= lineages[source].norms
                others |= lineages[source].others
            elif source is not inside.get(node) and _has_shape_of(source, node):
                others.add(source)
        # A chain of residuals is rebuilt at once, and each link stays in memory until it is read.
        # So the chain must be short.
        is_worth_it = 0 < len(norms) <= _MOST_LINKS_HELD + 1 and len(others) <= 1
        if is_worth_it and written.isdisjoint(map(_base, inputs)):
            lineages[node] = Lineage(frozenset(norms), frozenset(others))
    return lineages


class _Rebuilder:
    gradient: Node | None = None

    def __init__(self, graph: Graph, inside: dict[Node, Node], lineages: dict[Node, Lineage]):
        self._graph, self._inside, self._lineages = graph, inside, lineages
        self._copies: dict[Node, Node] = {}

    def serve(self, reader: Node) -> None:
        for source in reader.all_input_nodes:
            if source in self._lineages and self.gradient is not None:
                with self._graph.inserting_before(reader):
                    reader.replace_input_with(source, self._again(source))

    def _again(self, node: Node) -> Node:
        if node not in self._lineages:
            return node
        if node not in self._copies:
            if _is_kernel_output(node):
                call: Any = node.args[0]
                (x, residual), activation = call.args[:2], call.args[12:14]
                with self._graph.inserting_after(call):
                    table = self._add(getitem, (call, 1), call.meta["val"][1])
                operands = self._again(x), residual and self._again(residual), self._late(table)
                copy = self._add(ops.rebuild.default, (*operands, *activation), node.meta["val"])
            else:
                copy = self._graph.node_copy(node, lambda source: self._operand(source, node))
                copy.meta = {"val": node.meta["val"]}
            self._copies[node] = copy
        return self._copies[node]

    def _operand(self, source: Node, reader: Node) -> Node:
        is_statistic = reader in self._inside and source is not self._inside[reader]
        if source in self._lineages or not is_statistic or not _is_tensor(source):
            return self._again(source)
        return source if _has_shape_of(source, reader) else self._late(source)

    def _late(self, small: Node) -> Node:
        with (value := small.meta["val"]).fake_mode:
            return self._add(ops.after.default, (small, self.gradient), value.clone())

    def _add(self, op: Any, args: tuple[Any, ...], value: Tensor) -> Node:
        node = self._graph.call_function(op, args)
        node.meta["val"] = value
        return node


def _is_kernel_output(node: Any) -> bool:
    is_first = node.target is getitem and node.args[1] == 0
    return is_first and node.args[0].target is ops.pure_forward.default


def _inputs(node: Any) -> list[Node]:
    """Returns what rebuilding a node reads, which is neither parameters nor running statistics."""
    found = node.args[0].args[:2] if _is_kernel_output(node) else node.all_input_nodes
    return [source for source in found if source is not None]


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_cheap(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if not _is_tensor(node) or torch.Tag.nondeterministic_seeded in tags:
        return False
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return torch.Tag.pointwise in tags or is_cast or _is_view(node)


def _base(node: Any) -> Node:
    while _is_view(node):
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def _has_shape_of(node: Node, other: Node) -> bool:
    """Compares two shapes as text, since comparing symbolic sizes would add guards."""
    return _is_tensor(node) and str(node.meta["val"].shape) == str(other.meta["val"].shape)
