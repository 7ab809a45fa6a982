"""The scope under a budget, where a tape decides what is replayed, and in an excluded module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from abnkit._torch_private import Hooks
from abnkit.remat import storages
from abnkit.remat._private import no_dispatch_modes
from abnkit.remat.guards import GuardedRecompute
from abnkit.remat.op_rules import Owned, Remake, Rule
from abnkit.remat.recipes import Checked, Handed, Output, Own, SavedTensor, Span
from abnkit.remat.scope import Scope
from abnkit.remat.tape import Tape, active


def _rebuilt(op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor) -> list[Remake]:
    return [Remake(out, op, args, activation=args[3])]


_LAYER = Rule("forward", _rebuilt, needs_grad_mode=False)


class TapeScope(Scope):
    """It makes no recipes of its own, and reads none."""

    def __init__(
        self, bits: int | None, outer: Hooks | None, span: Span | None, is_excluded: bool = False
    ) -> None:
        super().__init__(None if is_excluded else bits, outer, span)
        self.is_excluded, tape = is_excluded, active.tape
        # Hooks that the model has installed since, such as a checkpoint's, take over.
        self._tape = tape if tape is not None and tape.outer == outer else None

    def inner(self, bits: int | None, outer: Hooks | None) -> Scope:
        return TapeScope(bits, outer, self.span, self.is_excluded)

    def __call__(self, tensor: Tensor) -> SavedTensor:
        if self._announced and (announced := self._announced.pop(id(tensor), None)) is not None:
            return announced(tensor)
        tape = None if type(tensor) is nn.Parameter else self._tape
        if tape is not None and (reference := tape.save(tensor, False)):
            return reference
        return Checked(tensor) if self.outer is None else Handed(tensor, self.outer)

    def announce(
        self,
        out: Tensor,
        rebuild: Callable[..., Tensor],
        sources: Sequence[Tensor | None],
        saved: Sequence[Tensor | None],
    ) -> Output:
        output = Output(self.outer, self.span)
        output.describe(out, None)
        storages.add_output(out, output)
        for tensor in saved:
            if tensor is not None and any(tensor is source for source in sources):
                self._announced[id(tensor)] = partial(self._own, output)
        return output

    def takes_node(self) -> bool:
        """Whether the tape is recording here, and can be told of a call of the C++ node."""
        tape = self._tape
        return tape is not None and not self.is_excluded and not self.bits and self.is_plain

    def run_node(
        self,
        node: Callable[..., Any],
        arguments: tuple[Any, ...],
        rebuild: Callable[..., Tensor],
        is_private: bool,
    ) -> tuple[Tensor | None, Output]:
        """The tape takes it for one call of `rebuild`, and never sees the ops inside."""
        tape, output, (x, residual) = self._tape, Output(None, self.span), arguments[:2]
        assert tape is not None
        with no_dispatch_modes():
            call = tape.before(_LAYER, (x, residual), {})
            tape.before_updates(arguments[4:8])
            self._announced[id(residual)] = self._source
            self._announced[id(x)] = partial(self._source, is_private=is_private)
            try:
                out, table, _, witness, *_ = node(*arguments, True)
            finally:
                self._announced.clear()
            if out is not None:
                call.args = x, residual, Owned(table), *arguments[11:13]
                tape.after(call, rebuild, {}, out)
                output.describe(out, None, witness)
                storages.add_output(out, output)
                tape.share_check(out, output.check)
        return out, output

    def _own(self, output: Output, tensor: Tensor) -> SavedTensor:
        return Own(self._source(tensor), output)

    def _source(self, tensor: Tensor, is_private: bool = False) -> SavedTensor:
        if self._tape is not None and (reference := self._tape.save(tensor, True, is_private)):
            return reference
        return super()._source(tensor)

    def _rebuilt(self, tensor: Tensor, longest: int, reads: int) -> None:
        return None


@contextmanager
def recorded(tape: Tape) -> Iterator[None]:
    with tape.recording(), GuardedRecompute(None, TapeScope):
        yield


@contextmanager
def unreplayed() -> Iterator[None]:
    """The ops inside are never run again, and its layers neither pack nor rebuild."""
    if (tape := active.tape) is not None:
        tape.exclusions += 1
    try:
        with GuardedRecompute(None, partial(TapeScope, is_excluded=True)):
            yield
    finally:
        if tape is not None:
            tape.exclusions -= 1
