"""Keeps master weights, which are float32 copies that the optimizer updates for a 16-bit model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from abnkit._torch_private import version
from abnkit.precision.casting import HALVES


@dataclass
class _Pair:
    parameter: Tensor
    master: Tensor
    version: int  # The parameter had this version when it last agreed with its master.


class MasterWeights:
    """The copies start from the rounded weights, so that ranks agree after DDP's broadcast."""

    def __init__(self, optimizer: torch.optim.Optimizer, enabled: bool) -> None:
        self._optimizer, self._enabled = optimizer, enabled
        # The optimizer holds the list, since nothing else leads from its masters back to the model.
        self._pairs: list[_Pair] = vars(optimizer).setdefault("_abnkit_masters", [])
        self._adopt_parameters()

    @torch.no_grad()
    def take_gradients(self) -> None:
        self._adopt_parameters()  # `add_param_group` may have added some.
        self._follow_edits()
        for pair in self._pairs:
            grad, pair.parameter.grad = pair.parameter.grad, None
            pair.master.grad = None if grad is None else grad.float()

    @torch.no_grad()
    def give_weights(self) -> None:
        for pair in self._pairs:
            pair.parameter.copy_(pair.master)
            pair.version = version(pair.parameter)

    def owners(self, parameters: list[Tensor]) -> list[Tensor]:
        """Returns the model's parameter for each of the optimizer's."""
        owners = {pair.master: pair.parameter for pair in self._pairs}
        return [owners.get(parameter, parameter) for parameter in parameters]

    def clear_gradients(self) -> None:
        for pair in self._pairs:
            pair.parameter.grad = None

    def values(self) -> list[Tensor]:
        self._follow_edits()
        return [pair.master.detach() for pair in self._pairs]

    @torch.no_grad()
    def load(self, values: list[Tensor]) -> None:
        if [value.shape for value in values] != [pair.master.shape for pair in self._pairs]:
            raise ValueError("this state's master weights belong to another model or policy")
        for pair, value in zip(self._pairs, values, strict=True):
            pair.master.copy_(value)
        self.give_weights()

    @torch.no_grad()
    def _follow_edits(self) -> None:
        """Copies into the masters any weights that were loaded, clamped or broadcast meanwhile."""
        for pair in self._pairs:
            if version(pair.parameter) != pair.version:
                same = pair.master.to(pair.parameter.dtype) == pair.parameter
                pair.master.copy_(torch.where(same, pair.master, pair.parameter))
                pair.version = version(pair.parameter)

    def _adopt_parameters(self) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups if self._enabled else ():
            for index, parameter in enumerate(group["params"]):
                if parameter.dtype not in HALVES:
                    continue
                master = group["params"][index] = nn.Parameter(parameter.detach().float())
                self._pairs.append(_Pair(parameter, master, version(parameter)))
                if parameter in state:
                    state[master] = {k: _widened(v) for k, v in state.pop(parameter).items()}


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value
