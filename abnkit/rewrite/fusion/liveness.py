"""Which of a function's variables may still be read after each of its statements."""

import ast
from collections import Counter
from collections.abc import Sequence

Names = frozenset[str]


def reads(node: ast.AST) -> Counter[str]:
    """The most times that one evaluation of `node` reads each variable."""
    if isinstance(node, ast.Name):
        return Counter([node.id] if isinstance(node.ctx, ast.Load) else [])
    if isinstance(node, ast.IfExp):
        return reads(node.test) + (reads(node.body) | reads(node.orelse))
    total = sum(map(reads, ast.iter_child_nodes(node)), Counter[str]())
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        total[node.target.id] += 1
    return total


def assigned_name(statement: ast.stmt) -> str | None:
    """The variable that a statement such as `x = ...` or `x += ...` binds."""
    targets: Sequence[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign) and statement.value is not None:
        targets = [statement.target]
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None


def is_followed(statement: ast.stmt) -> bool:
    """Whether control leaves it only as its syntax shows. The evaluator checks a `with` itself."""
    return not isinstance(statement, ast.Try | ast.TryStar | ast.Match)


class Liveness:
    """`after[statement]` holds the variables whose present value may be read later."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self._block(body, Names(), Names())

    def _block(self, body: Sequence[ast.stmt], live: Names, at_jump: Names) -> Names:
        for statement in reversed(body):
            live = self._statement(statement, live, at_jump)
        return live

    def _statement(self, node: ast.stmt, live: Names, at_jump: Names) -> Names:
        """The variables that are live before `node`. `at_jump` is for break and continue."""
        if isinstance(node, ast.If):
            branches = (self._block(body, live, at_jump) for body in (node.body, node.orelse))
            return Names(reads(node.test)).union(*branches)
        if isinstance(node, ast.For | ast.While):
            header = [node.test] if isinstance(node, ast.While) else [node.iter, node.target]
            head = self._block(node.orelse, live, at_jump).union(*map(reads, header))
            while not (grown := self._block(node.body, head, head | live)) <= head:
                head |= grown
            return head
        if isinstance(node, ast.With):
            return self._block(node.body, live, at_jump).union(*map(reads, node.items))
        if isinstance(node, ast.Return | ast.Raise):
            live = Names()
        elif any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node)):
            live |= at_jump
        self.after[node] = live = live - {assigned_name(node)}
        return live.union(reads(node))
