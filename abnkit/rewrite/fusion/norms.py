"""The BatchNorm of a converted model, and one call of it that has not run yet."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit import _module_stack as module_stack
from abnkit import _torch_private as private
from abnkit._pickles import pickled_stably
from abnkit.functional.call import LayerCall, Options, checked_options
from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.functional.groups import run_batch_norm_with_prelu
from abnkit.functional.kept_channels import Capacities
from abnkit.nn.state import STATISTICS, NormState
from abnkit.ops import Running
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.ops.formulas import wide_dtype
from abnkit.ops.layout import is_dense
from abnkit.remat.compiled import rebuildable
from abnkit.remat.guards import unguarded
from abnkit.rewrite._private import BatchNorm, buffers_of, suggested_format
from abnkit.rewrite.fusion.known import ActivationCall
from abnkit.rewrite.fusion.saving_check import note_call
from abnkit.sync.groups import Group, GroupChoice
from abnkit.sync.pairing import Identity

IDENTITY = ActivationCall("identity")
CALLED_FROM_OUTSIDE = "it has a hook, or code that is not followed calls it"
HOOKED = "a hook or a wrapper on {} would see it"
_CUT_OFF = (CALLED_FROM_OUTSIDE, HOOKED.partition("{")[0])
_STATE = "_inverts _identity _skipped _uncounted _record _group_choice _capacities"


@pickled_stably
class Fusion(NamedTuple):
    """What became of a call."""

    activation: str
    adds: bool
    inverts: bool
    stopped_by: str  # what kept it from taking in more


@pickled_stably
class Record:
    """A norm's latest outcome. Replicas share it."""

    outcome: Fusion | None = None
    has_warned = False


class GuardedNorm(NormState, BatchNorm):  # type: ignore[misc]
    """A BatchNorm that runs abnkit's kernels and guards its statistics as `ABN` does.

    It has no activation. It comes last among a converted norm's bases, where `super()` finds it.
    """

    _inverts = False
    _identity: Identity | None = None  # only a norm that synchronises has one
    _record: Record
    _group_choice: GroupChoice

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._capacities = Capacities()
        super(NormState, self).__init__(*args, **kwargs)
        self._configure(inverts=False, sync=isinstance(self, nn.SyncBatchNorm))

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        return self._site(input).run(CALLED_FROM_OUTSIDE)

    def set_group(self, group: Group) -> None:
        """The ranks to join, if it synchronises. See `abnkit.ABNSync`."""
        self._group_choice = GroupChoice(group)
        if "process_group" in vars(self):
            self.process_group = group

    def _configure(self, inverts: bool, sync: bool) -> None:
        self._inverts, self._record, self._capacities = inverts, Record(), Capacities()
        self._identity = (self._identity or Identity()) if sync else None
        vars(self).setdefault("_group_choice", GroupChoice())
        for key in () if self._owns_forward else STATISTICS:
            if (old := buffers_of(self).get(key)) is not None:
                buffers_of(self)[key] = old.to(wide_dtype(old.dtype))
        self._place_counters()

    def _release(self) -> None:
        """Leaves the state of a stock BatchNorm."""
        for key in _STATE.split():
            vars(self).pop(key, None)

    def _synchronises(self) -> bool:
        return self._identity is not None and self.training

    def _site(self, x: Tensor) -> "Site":
        running, training = self._running()
        return Site(self, x, self.weight, self.bias, running, training, self.momentum, self.eps)

    def _group(self) -> GroupChoice:
        group = getattr(self, "process_group", self._group_choice.group)
        if group is not self._group_choice.group:
            self._group_choice = GroupChoice(group)
        return self._group_choice


class GuardedSyncNorm(GuardedNorm, nn.SyncBatchNorm):  # type: ignore[misc]
    pass


class Site:
    """`activation(norm(x) + residual)`, to be run once."""

    activation = IDENTITY
    residual: Tensor | None = None
    owns_input = False
    is_fusable = False  # known to have an ordinary input
    slope: Tensor | None = None  # a PReLU's
    cast: torch.dtype | None = None  # what the model converts the norm's output to
    reader: Any = None  # the convolution or linear layer that alone will see the output

    def __init__(
        self,
        norm: GuardedNorm,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        training: bool,
        momentum: float | None,
        eps: float,
    ) -> None:
        self.norm, self.x, self.weight, self.bias = norm, x, weight, bias
        self.running, self.training, self.momentum, self.eps = running, training, momentum, eps

    @property
    def syncs(self) -> bool:
        return self.training and self.norm._synchronises()

    def outcome(self, stopped_by: str, stays_unmodified: bool) -> Fusion:
        """Inverting saves the output, so it needs to know that nothing will write to it."""
        name, param, inplace = self.activation
        # An in-place activation saved its output in the original too.
        inverts = self.norm._inverts and (inplace or stays_unmodified) and self.slope is None
        inverts = inverts and ACTIVATIONS[CODES[name]].inverse is not None and param != 0
        return Fusion(name, self.residual is not None, inverts, stopped_by)

    def is_plain(self) -> bool:
        """Whether it normalises the norm's channels, or some of them, and not a reshaped batch."""
        x, (mean, var) = self.x, self.running[:2]
        if not isinstance(x, Tensor) or x.dim() < 2 or (mean is None) != (var is None):
            return False
        if mean is None:
            return self.training and x.size(1) == self.norm.num_features
        return x.size(1) <= self.norm.num_features

    def is_like_input(self) -> bool:
        """Whether stock's result has the dtype and the layout of `x`."""
        with unguarded():
            return self.x.is_contiguous() or (self.x.dim() in (4, 5) and is_dense(self.x))

    def takes_cast(self, dtype: object) -> bool:
        return False

    def takes_slope(self, slope: Any) -> bool:
        with unguarded():
            x = self.x
            if self.syncs or not is_ordinary(slope) or slope.dim() != 1 or x.dim() < 2:
                return False
            fits = len(slope) in (1, x.size(1)) and slope.device == x.device
            return fits and self._prelu_dtypes(slope)

    def _prelu_dtypes(self, slope: Tensor) -> bool:
        """Autocast runs a PReLU in 16 bits. Without it, stock wants one dtype."""
        return self.x.dtype == (autocast_dtype(self.x) or slope.dtype)

    def run(self, stopped_by: str, stays_unmodified: bool = False) -> Tensor:
        outcome, norm = self.outcome(stopped_by, stays_unmodified), self.norm
        if torch.compiler.is_compiling():
            return rebuildable(self._run(outcome.inverts, compiling=True), self.x)  # type: ignore[no-any-return]
        norm._record.outcome = outcome
        is_cut_off = outcome.activation == "identity" and stopped_by.startswith(_CUT_OFF)
        note_call(norm._record, is_cut_off)
        if not (private.count_function_modes() or module_stack.is_tracking()):
            return self._run(outcome.inverts)
        with unguarded(), module_stack.running(norm):
            return self._run(outcome.inverts)

    def _run(self, inverts: bool, compiling: bool = False) -> Tensor:
        norm, x, running = self.norm, self.x, self.running
        syncs = norm._identity is not None and self.syncs
        if not (syncs or compiling or self.is_fusable or is_ordinary(x)) and self._suits_stock():
            return self._stock()
        if not compiling and self.eps <= 0:
            _let_stock_refuse(self.eps, self.training)
        if running.mean is None and running.batches is not None and norm.training:
            running.batches.add_(1)  # stock counts even when its statistics were set to None
        tensors = _in_stocks_layout(x, compiling), self.residual, self.weight, self.bias
        call = LayerCall(*tensors, running, self._options(), inverts, self.owns_input)
        if self.slope is not None:
            return self._run_with_slope(call, self.slope)
        return norm._run(call, (norm._group(), norm._identity) if syncs else None)

    def _options(self) -> Options:
        name, param, inplace = self.activation
        kernels, saves_output = "leaky_relu" if name == "prelu" else name, name == "relu" or inplace
        return checked_options(
            self.norm, self.training, self.momentum, self.eps, kernels, param, None, saves_output
        )

    def _run_with_slope(self, call: LayerCall, slope: Tensor) -> Tensor:
        used = self.norm._for_kernel(call.running, self.training, self.momentum)
        out = run_batch_norm_with_prelu(call._replace(running=used), slope)
        for old, new in zip(call.running[:2], used[:2], strict=True):
            if self.training and old is not None and new is not None and new is not old:
                old.copy_(new)  # the kernel updated a wider copy
        return out

    def _suits_stock(self) -> bool:
        dtypes = {t.dtype for t in (self.weight, self.running.mean) if t is not None}
        return len(dtypes) < 2

    def _stock(self) -> Tensor:
        """For tracers and tensor subclasses, which know this op and may not know ours."""
        mean, var, batches, _ = self.running
        momentum = self.momentum
        if self.training and batches is not None:
            batches.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
        return F.batch_norm(
            self.x, mean, var, self.weight, self.bias, self.training, momentum or 0.0, self.eps
        )


def functional_site(
    norm: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site:
    """For a call of `F.batch_norm` in the norm's own forward."""
    running = Running(running_mean, running_var)
    return Site(norm, input, weight, bias, running, training, momentum, eps)


def _let_stock_refuse(eps: float, training: bool) -> None:
    """Which values it takes depends on its version."""
    ones = torch.ones(2, 1, device="cpu")
    F.batch_norm(
        ones, torch.zeros_like(ones[0]), torch.ones_like(ones[0]), None, None, training, 0.1, eps
    )


def _in_stocks_layout(x: Tensor, compiling: bool) -> Tensor:
    """Our output has the layout of our input, and a later view may rely on that of stock's."""
    if x.dim() not in (4, 5):
        return x.contiguous()
    if compiling:
        return x
    if not is_dense(x):
        x = x.contiguous(memory_format=suggested_format(x))
    if 1 not in x.shape or not x.is_cpu:
        return x
    return with_usual_strides(x, x.is_contiguous())


def with_usual_strides(x: Tensor, planar: bool) -> Tensor:
    """A dimension of one may have any stride, from which the next op would guess another layout."""
    if planar:
        usual = x.view(-1).view(x.shape)
    else:
        last = x.movedim(1, -1)
        usual = last.view(-1).view(last.shape).movedim(-1, 1)
    return x if usual.stride() == x.stride() else usual


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would make of `x` for a convolution, if it applies."""
    if x.dtype == torch.float64:
        return None
    if not x.is_meta:
        kind = x.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    empty = x.new_empty((0, 0), dtype=torch.float32)  # a memory profile has an autocast of its own
    return None if (dtype := F.linear(empty, empty).dtype) == torch.float32 else dtype


def is_ordinary(x: object) -> bool:
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        return False
    return x.dtype in FLOAT_DTYPES and x.layout == torch.strided and not plain_ops_needed()
