"""What the evaluator would work out for the commonest calls, decided in a few comparisons.

Each shortcut does just what `Evaluator.call` does for that layer, and leaves to it any call that
differs: one with a hook, a patched forward, a subclass or other arguments.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit import _module_stack as module_stack
from abnkit import _torch_private as private
from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.ops.recording import recording
from abnkit.remat.guards import unguarded
from abnkit.rewrite._private import is_observed
from abnkit.rewrite.fusion import harmless, known
from abnkit.rewrite.fusion.bindings import BoundForward
from abnkit.rewrite.fusion.evaluator import Evaluator, is_followable
from abnkit.rewrite.fusion.norms import IDENTITY, GuardedNorm
from abnkit.rewrite.fusion.routing import routed
from abnkit.rewrite.fusion.waiting import NOT_HARMLESS, Deferred

_SETTINGS = frozenset({bool, int, float, str})
_NORM_FORWARD = GuardedNorm.forward


class QuickEvaluator(Evaluator):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._is_tracked = module_stack.is_tracking()  # an instrument has to see each layer

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(target)
        if not issubclass(kind, nn.Module) or self.may_resume or self._is_tracked:
            return Evaluator.call(self, target, *args, **kwargs)
        if is_observed(target):
            return Evaluator.call(self, target, *args, **kwargs)
        forward, state = getattr(kind, "forward", NotImplemented), target.__dict__  # if scripted
        if "forward" in state:
            if (copy := self._converted_forward(state, forward)) is not None:
                return self.follow(copy, target, args, kwargs)
        elif len(args) == 1 and not kwargs:
            item = args[0]
            if forward is _NORM_FORWARD:
                if type(item) is Deferred and item.fresh and self._defers(target, item):
                    return self.waiting[-1]
            elif kind in known.READING_LAYERS and forward is known.READING_LAYERS[kind]:
                if type(item) is Deferred and item.site is not None and kind in known.PRODUCERS:
                    item.site.reader = target
                with unguarded():
                    x = self.value(item, "no activation follows", True)
                    if not self.waiting or self.is_data(x):
                        out = forward(target, x)
                        return Deferred(None, out) if kind in known.PRODUCERS else out
            elif type(item) is Deferred and _takes_activation(item, kind, forward, state):
                return item
        return Evaluator.call(self, target, *args, **kwargs)

    def reading(self, owner: Any, name: str) -> Any:
        if self.waiting and not harmless.is_plain_attribute(owner, name):
            self.settle(NOT_HARMLESS)
        return owner

    def _defers(self, norm: GuardedNorm, item: Deferred) -> bool:
        """For the output of a convolution that nothing else has seen."""
        x = item.tensor
        if self.waiting or type(x) is not Tensor or not private.is_ordinary_eager(recording.is_on):
            return False
        with private.no_torch_function():
            if x.dtype not in FLOAT_DTYPES or x.layout is not torch.strided:
                return False
            norm._check_input_dim(x)
        site, item.fresh = norm._site(x), False
        site.owns_input = site.is_fusable = True
        self.waiting.append(Deferred(site))
        return True

    def _converted_forward(self, state: dict[str, Any], forward: Any) -> Any:
        bound = state["forward"]
        if not (isinstance(bound, BoundForward) and bound.is_followed and bound.is_of(state)):
            return None
        if state.get("_abnkit") != self.settings or not is_followable(forward):
            return None
        return None if isinstance(copy := routed(forward), str) else copy


def _takes_activation(item: Deferred, kind: type, forward: Any, state: dict[str, Any]) -> bool:
    stock, name, attributes = known.ACTIVATION_LAYERS.get(kind) or (None, "", ())
    if forward is not stock or item.site is None or item.site.activation is not IDENTITY:
        return False
    settings = [*map(state.get, attributes)]
    describe = known.ACTIVATIONS.get(getattr(F, name))
    if describe is None or not _SETTINGS.issuperset(map(type, settings)):
        return False
    item.site.activation = describe(*settings) or IDENTITY
    return item.site.activation is not IDENTITY
