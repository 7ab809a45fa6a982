"""Follows a schedule in backward. In any other order of steps, it makes what is missing."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from abnkit._torch_private import backward_id
from abnkit.remat import _private as private
from abnkit.remat.graph import Phase, Schedule
from abnkit.remat.recipes import modified_error
from abnkit.remat.values import Place, TapeValue, make, remake
from abnkit.remat.version_check import VersionCheck


class replaying:
    """A context for recorded ops, which are those that autocast had already chosen."""

    __slots__ = ("_autocast", "_grad", "_modes")

    def __enter__(self) -> None:
        self._grad, self._autocast = torch.is_grad_enabled(), private.no_autocast()
        self._modes = private.no_function_modes()
        self._modes.__enter__()
        self._autocast.__enter__()
        private.set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        private.set_grad_enabled(self._grad)
        self._autocast.__exit__(*error)
        self._modes.__exit__(*error)


def _gone() -> None:
    return None


class Playback:
    """It refers to values weakly: they live as long as the saved tensors that need them."""

    def __init__(self) -> None:
        self.values: dict[int, weakref.ref[TapeValue]] = {}
        self.references: dict[int, list[weakref.ref[Reference]]] = defaultdict(list)  # by step
        self.is_replaying = False
        self._phases: tuple[Phase, ...] = ()
        self._held_at_first: frozenset[int] = frozenset()
        self._replayed: frozenset[int] = frozenset()
        self._backward, self._next = -1, 0
        self._lock = threading.RLock()

    def follow(self, schedule: Schedule) -> None:
        self._phases, self._replayed = schedule.phases, schedule.replayed
        self._held_at_first = schedule.kept & schedule.replayed

    def fetch(self, reference: "Reference", value: TapeValue) -> Tensor:
        with self._lock, replaying():
            self.is_replaying = True
            try:
                if self._phases and (backward := backward_id()) != -1:
                    self._advance(backward, reference.step)
                if (tensor := reference.ready) is not None:
                    reference.ready = None
                    return tensor
                if value.is_held():
                    return value.at(reference.place)
                make([value])
                tensor = value.at(reference.place)
                value.drop()
                return tensor
            finally:
                self.is_replaying = False

    def _advance(self, backward: int, step: int) -> None:
        phases, values = self._phases, self.values
        if backward != self._backward:
            if self._next:
                self._rewind()
            self._backward = backward
        while self._next < len(phases) and phases[self._next].step >= step:
            phase = phases[self._next]
            self._next += 1
            for index, spent in phase.replays:
                value = values.get(index, _gone)()
                if value is not None and value.replay is not None and value.tensor is None:
                    remake(value, spent)
                if spent:
                    self._drop(spent)
            if phase.drops:
                if phase.step == step:
                    self._hand_out(phase)
                self._drop(phase.drops)

    def _hand_out(self, phase: Phase) -> None:
        """So that autograd is the only owner of what this step is the last to need."""
        for found in self.references[phase.step]:
            reference = found()
            if reference is not None and (value := reference.value) is not None:  # noqa: SIM102
                if value.index in phase.drops and value.is_held():
                    reference.ready = value.at(reference.place)

    def _drop(self, indices: "tuple[int, ...] | frozenset[int]") -> None:
        for index in indices:
            if (value := self.values.get(index, _gone)()) is not None:
                value.tensor = value.handed = None

    def _rewind(self) -> None:
        """For another backward pass through a graph that was retained."""
        self._next = 0
        self._drop(self._replayed - self._held_at_first)
        make(filter(None, (self.values.get(index, _gone)() for index in self._held_at_first)))


class Reference:
    """What autograd saves in place of a recorded tensor."""

    __slots__ = (
        *("__weakref__", "check", "is_pinned", "place", "playback"),
        *("ready", "step", "tensor", "value"),
    )

    def __init__(
        self,
        playback: Playback,
        step: int,
        value: TapeValue,
        place: Place,
        check: VersionCheck | None,
        is_pinned: bool,
    ) -> None:
        self.playback, self.step, self.place, self.check = playback, step, place, check
        self.value: TapeValue | None = value
        self.is_pinned = is_pinned  # to what forward saw, where stock ops would not have saved it
        self.tensor: Tensor | None = None  # in place of `value`, once others may write to it
        self.ready: Tensor | None = None
        playback.references[step].append(weakref.ref(self))

    def get(self) -> Tensor:
        if self.check is not None and self.check.modified():
            raise modified_error(f"a {self.place[0]} tensor of shape {tuple(self.place[2])}")
        if (value := self.value) is None:
            assert self.tensor is not None
            return self.tensor
        if (tensor := self.ready) is not None:
            self.ready = None
            return tensor
        if value.replay is None and value.tensor is not None and self.place == value.place:
            return value.tensor
        return self.playback.fetch(self, value)
