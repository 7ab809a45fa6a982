"""Runs one step on a copy of the model, in float32 or 16 bits, always with the same draws."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.precision._private import DispatchMode, callers_autocast, schema_of, tree_map
from abnkit.precision.casting import REGION, cast_floats, cast_model
from abnkit.precision.compare.crossings import Crossings
from abnkit.precision.compare.errors import is_ordinary
from abnkit.precision.random_state import RandomState
from abnkit.precision.regions import keep_float32
from abnkit.precision.trees import items_of, map_tensors, tensors_of

_HALVES = (torch.float16, torch.bfloat16)


@dataclass
class StepResults:
    outputs: list[Tensor]
    loss: Tensor
    statistics: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # unscaled


class Runner:
    def __init__(
        self,
        model: nn.Module,
        batch: tuple[Any, Any],
        loss: Callable[[Any], Tensor] | None,
        autocast: bool,
    ) -> None:
        tensors = [*model.parameters(), *tensors_of(batch)]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        # Some tools keep a computed weight as an attribute, which deepcopy refuses.
        attributes = (x for m in model.modules() for x in vars(m).values() if isinstance(x, Tensor))
        self._model = copy.deepcopy(model, {id(x): x.detach().clone() for x in attributes})
        cast_model(self._model, torch.float32, float32_norms=False)
        self._kept = [name for name, m in self._model.named_modules() if REGION in vars(m)]
        for module in map(self._model.get_submodule, self._kept):  # until each run's own cast
            vars(module)[REGION].release(module)
        self._batch, self._loss, self._autocast = batch, loss or _default_loss, autocast
        self._random_state, self._draws = RandomState.now(self.device), True

    def run(
        self,
        dtype: torch.dtype,
        *,
        kept: Sequence[str] = (),
        loss_scale: float = 1.0,
        crossings: Crossings | None = None,
        goes_on: Callable[[StepResults], bool] = lambda _: True,
    ) -> StepResults:
        """Backward runs if `goes_on` says so after forward."""
        model, casts = self._copy(), dtype in _HALVES
        inner = dtype if casts and not self._autocast else torch.float32
        if inner in _HALVES:
            {torch.float16: model.half, torch.bfloat16: model.bfloat16}[inner]()
        keep_float32(model, [*self._kept, *kept])
        args, kwargs = map_tensors(self._batch, lambda x: _own_copy(x, inner))
        self._random_state.restore(self.device)
        with ExitStack() as stack:
            stack.enter_context(_without_tf32(not casts))
            if crossings is not None:
                crossings.loss_scale = loss_scale
                stack.enter_context(crossings.watching(model))
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "This converted model is saving little memory")
            if self._draws and casts:
                stack.enter_context(_WideDraws())
            half = dtype if casts else None
            with torch.autocast(self.device.type, half, enabled=casts and self._autocast):
                output = model(*args, **kwargs)
                outputs = [x.detach().clone() for x in tensors_of(output) if x.is_floating_point()]
                loss = self._loss(cast_floats(output, torch.float32))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise ValueError(f"loss must return a tensor of one number, got {got}")
            statistics = {
                n: x for n, x in model.named_buffers() if x.is_floating_point() and x.numel()
            }
            results = StepResults(outputs, loss.detach(), statistics)
            if not casts:
                now = RandomState.now(self.device)
                self._draws = not all(map(torch.equal, *map(tensors_of, (now, self._random_state))))
            if loss.requires_grad and goes_on(results):
                (loss.float() * loss_scale).backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                results.gradients[name] = parameter.grad.to_dense().float().div_(loss_scale)
        return results

    def _copy(self) -> nn.Module:
        """It shares the values of the weights, which a step does not change."""
        memo: dict[int, Any] = {
            id(p): nn.Parameter(p.detach(), p.requires_grad)
            for p in self._model.parameters()
            if type(p) is nn.Parameter
        }
        return copy.deepcopy(self._model, memo)


def _own_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The model may write over it."""
    cast = tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype)
    return cast.requires_grad_(tensor.requires_grad).clone()


def _default_loss(output: Any) -> Tensor:
    """The model's own, or a random projection: the gradient of a plain mean dies in a norm."""
    own = items_of(output).get("loss")
    if isinstance(own, Tensor) and own.numel() == 1:
        return own
    generator, terms = torch.Generator().manual_seed(0), []
    for tensor in filter(Tensor.is_floating_point, tensors_of(output)):
        weights = torch.randn(tensor.shape, generator=generator).to(tensor.device)
        ordinary = torch.where(is_ordinary(tensor) | tensor.isnan(), tensor, 0)
        terms.append((ordinary * weights).sum() / math.sqrt(max(tensor.numel(), 1)))
    if not terms:
        raise ValueError("the model returned no float tensor: pass loss= to find one in its output")
    return sum(terms[1:], terms[0])


@contextmanager
def _without_tf32(wanted: bool) -> Iterator[None]:
    """A GPU's float32 products may have no more digits than float16."""
    cudnn: Any = torch.backends.cudnn
    settings = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul] if wanted else []
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


class _WideDraws(DispatchMode):
    """Draws in float32 and rounds, since the same seed gives other numbers in 16 bits."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(op), kwargs or {}
        if schema is None:
            return op(*args, **kwargs)
        dtypes = [kwargs.get("dtype"), *(x.dtype for x in tensors_of(args))]
        half = next((dtype for dtype in dtypes if dtype is not None), None)
        is_simple = not any(word in schema.name for word in ("attention", "rnn", "rrelu"))
        if not (torch.Tag.nondeterministic_seeded in op.tags and half in _HALVES and is_simple):
            with callers_autocast(op):
                return op(*args, **kwargs)
        if "out" in kwargs:
            return op(*args, **kwargs)
        options = kwargs | ({"dtype": torch.float32} if "dtype" in kwargs else {})
        result = op(*cast_floats(args, torch.float32), **options)
        if schema.is_mutable:
            return args[0].copy_(result)
        return tree_map(lambda x: x.to(half) if x.is_floating_point() else x, result)
