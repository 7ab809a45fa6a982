"""Records one forward pass: which op made each value, from what, and which of them are saved."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from abnkit import _module_stack as module_stack
from abnkit._torch_private import Hooks, version
from abnkit.ops.recording import recording
from abnkit.remat import _private as private
from abnkit.remat import storages
from abnkit.remat.graph import APPROXIMATION, Graph, Schedule
from abnkit.remat.guards import tensors_among
from abnkit.remat.op_rules import (
    UPDATING_STATISTICS,
    Owned,
    Remake,
    Rule,
    rule_for,
    unmarked_writes,
)
from abnkit.remat.operation import Operation, tensors_in_lists
from abnkit.remat.outside import Outside
from abnkit.remat.playback import Playback, Reference, replaying
from abnkit.remat.slots import VOLATILE, StorageSlot, StorageSlots
from abnkit.remat.trail import Guide, Trail
from abnkit.remat.values import (
    Copy,
    Replay,
    TapeValue,
    TensorList,
    ValueView,
    checksum,
    make,
    place_of,
    tensor_at,
)
from abnkit.remat.version_check import VersionCheck

_Made = tuple[Tensor, UntypedStorage, StorageSlot]
_SCALARS = frozenset({bool, int, float, type(None)})


class _Unreplayable(Exception):
    pass


class _Active(threading.local):
    tape: "Tape | None" = None


active = _Active()


class Tape(private.TorchDispatchMode):
    """With no guide it keeps only what cannot be replayed, and checks for writes by extensions."""

    supports_higher_order_operators = True

    def __init__(
        self, model: nn.Module, device: torch.device, outer: Hooks | None, guides: list[Guide]
    ) -> None:
        super().__init__()
        self.outer, self.exclusions = outer, 0
        self._device, self._audits = device, False
        self._playback, self._outside = Playback(), Outside(model)
        self._slots = StorageSlots(self._playback)
        self._escaped: dict[int, UntypedStorage] = {}
        self._first_node = private.next_node_number()
        self._stream = private.current_stream(device) if device.type == "cuda" else None
        self._stack = ExitStack()
        self._trail = Trail(model, guides, self._start_watching)
        self._origins = self._trail.origins

    @property
    def unseen(self) -> frozenset[int]:
        return frozenset(self._slots.unseen)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._stack, self:
            active.tape, recording.is_on = self, True
            try:
                yield
            except BaseException:
                self._close()
                raise
            finally:
                active.tape, recording.is_on = None, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (rule := rule_for(op)) is None or self._playback.is_replaying:
            return op(*args, **kwargs)
        with private.no_function_modes():
            if rule.is_blank or rule.relabels:
                return self._without_values(rule, op(*args, **kwargs))
            call = self.before(rule, args, kwargs)
            result = private.direct(op)(*args, **kwargs)
            self.after(call, op, kwargs, result)
            return result

    def save(self, tensor: Tensor, is_pinned: bool, is_private: bool = False) -> Reference | None:
        """None for a tensor that has to be held as it is. No other code has seen a private one."""
        with private.no_function_modes(), private.no_dispatch_modes():
            storage = private.plain_storage(tensor)
            if storage is None or (slot := self._slots.get(id(storage))) is None:
                return None
            if slot.index != VOLATILE and (slot.checksum or version(tensor) > slot.version):
                self._slots.check(slot, tensor, storage)
            if slot.index == VOLATILE or tensor.is_conj() or tensor.is_neg():
                return None
            if self._stream is not None and self._is_on_another_stream():
                return None
            value = None if self.exclusions else slot.stand_in
            value = value or slot.replayable or self._slots.value_of(slot, storage)
            check = None if is_private else slot.version_check(tensor)
            step = private.next_node_number() - self._first_node
            reference = Reference(self._playback, step, value, place_of(tensor), check, is_pinned)
        slot.references += (weakref.ref(reference),)
        return reference

    def share_check(self, tensor: Tensor, check: VersionCheck) -> None:
        """For those who will save it, since a new one takes three ops."""
        if (slot := self._slots.get(id(tensor.untyped_storage()))) is not None:
            slot.checked = weakref.ref(tensor), check

    def graph(self, result: Any) -> Graph:
        """Once forward has returned `result`. Other code may write to whatever it still holds."""
        untracked, outputs = 0, set()
        with replaying():
            returned = {
                id(private.plain_storage(t)) for t in tensors_among(result) if t.requires_grad
            }
            for key, slot in list(self._slots.items()):
                if (storage := slot()) is None or slot.is_cached:
                    continue
                self._slots.audit(slot, storage)
                if slot.index == VOLATILE:
                    untracked += storage.nbytes()
                    continue
                value = slot.value()
                if private.count_tensors_on(storage) > (value is not None and value.is_held()):
                    self._escaped[slot.index] = storage
                    outputs.update([slot.index] * (key in returned))
                    for reference in slot.saved():
                        reference.value = None
                        reference.tensor = tensor_at(storage, reference.place)
        saved = {
            (step, alive.value.index)
            for step, references in self._playback.references.items()
            for found in references
            if (alive := found()) is not None and alive.value is not None
        }
        return Graph(
            *(self._origins, self._trail.estimates, tuple(sorted(saved))),
            *(frozenset(self._slots.overwritten), frozenset(self._escaped), frozenset(outputs)),
            untracked,
        )

    def seal(self, schedule: Schedule | None) -> None:
        """Holds what the schedule keeps, and nothing else. With none, backward improvises."""
        playback = self._playback
        self._slots.clear()
        if schedule is None:
            return self._close()
        with replaying():
            kept = []
            for found in playback.values.values():
                if (value := found()) is not None and value.index in schedule.kept:
                    kept.append(value)
                elif value is not None and value.replay is not None:
                    value.tensor = None
            for value in kept:
                if (storage := self._escaped.get(value.index)) is not None:
                    value.copy(storage)
            make(kept)
            for value in kept:
                if value.index not in schedule.replayed:
                    value.replay = None
                if self.outer is not None:
                    value.hand_to(self.outer)
        playback.follow(schedule)
        return self._close()

    def _close(self) -> None:
        self._slots.clear()
        self._escaped.clear()
        with replaying():
            self._outside.seal()
        # Autograd holds the pack hook, and so this, for as long as the graph.
        del self._outside, self._trail

    def _start_watching(self) -> None:
        self._stack.enter_context(module_stack.tracking_modules())
        is_capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        self._audits = self._device.type != "meta" and not is_capturing

    def _is_on_another_stream(self) -> bool:
        return private.current_stream(self._device) != self._stream

    def _without_values(self, rule: Rule, result: Any) -> Any:
        if isinstance(result, Tensor) and (storage := private.plain_storage(result)) is not None:
            if rule.is_blank and result.device == self._device:
                self._slots.add(storage).is_blank = True
            elif (slot := self._slots.get(id(storage))) is not None:
                slot.version += 1
        return result

    def before(self, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation:
        """Notes what a call is about to read and write."""
        inputs = tensors_in_lists((*args, *kwargs.values()) if kwargs else args)
        call, slots = Operation(rule, args, inputs), self._slots
        for tensor in inputs:
            storage = call.storages[id(tensor)] = private.plain_storage(tensor)
            if (slot := slots.get(id(storage))) is None or storage is None:
                continue
            if slot.index != VOLATILE and (slot.checksum or version(tensor) > slot.version):
                with private.no_dispatch_modes():
                    slots.check(slot, tensor, storage)
            if slot.index != VOLATILE:
                call.followed.add(id(tensor))
                if slot.index not in call.reads:
                    call.reads += (slot.index,)
                    call.gradients += (slot.index,) * tensor.requires_grad
        if rule.writes or rule.exposes or rule.name.startswith(UPDATING_STATISTICS):
            given = [args[at] if at < len(args) else kwargs.get(name) for at, name in rule.writes]
            call.written = tensors_in_lists((*given, *unmarked_writes(rule, args)))
            exposes = rule.exposes or (self._stream is not None and self._is_on_another_stream())
            for tensor in inputs if rule.exposes else call.written:
                self.before_write(call.storages[id(tensor)], exposes)
        return call

    def before_write(self, storage: UntypedStorage | None, exposes: bool) -> None:
        if storage is not None:
            self._outside.before_write(storage)
            if (slot := self._slots.get(id(storage))) is not None:
                if exposes:
                    self._slots.expose(slot, storage)
                elif slot.index != VOLATILE:
                    self._slots.before_write(slot, storage)

    def before_updates(self, statistics: Sequence[Tensor | None]) -> None:
        for tensor in statistics:
            if tensor is not None:
                key = id(storage := tensor.untyped_storage())
                if key in self._outside.taken or key in self._slots:
                    self.before_write(storage, exposes=True)

    def after(self, call: Operation, op: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not (made := self._storages_made(call, result)):
            return
        rule, remakes = call.rule, []
        call.made = [tensor for tensor, _, _ in made] if len(made) > 1 else made[0][:1]
        may_replay = not self.exclusions and (torch.is_grad_enabled() or not rule.needs_grad_mode)
        is_cached = rule.name == "_to_copy" and _is_trained(call.inputs[0])
        if rule.remake is not None and may_replay and not is_cached:
            remakes = rule.remake(op, call.args, kwargs, result)
        if len(made) == len(remakes) == 1 and made[0][0] is remakes[0].tensor:
            self._add_value(call, *made[0], remakes[0])
            return
        later = {id(remake.tensor) for remake in remakes}
        # First what cannot be replayed, since the replays of the rest may read it.
        for tensor, storage, slot in made:
            if id(tensor) not in later:
                self._add_value(call, tensor, storage, slot, None)
                slot.is_cached = is_cached
        for remake in remakes:
            for tensor, storage, slot in made:
                if tensor is remake.tensor:
                    self._add_value(call, tensor, storage, slot, remake)

    def _storages_made(self, call: Operation, result: Any) -> list[_Made]:
        """Those that it has given a value which can be followed."""
        slots, rule = self._slots, call.rule
        made: list[_Made] = []
        is_lost = rule.exposes or (self._stream is not None and self._is_on_another_stream())
        for tensor in call.written:
            storage = call.storages[id(tensor)]
            if storage is None or (slot := slots.get(id(storage))) is None:
                continue
            if storage.nbytes() != (self._origins[slot.index].size if slot.index >= 0 else -1):
                if slot.index != VOLATILE:  # an `out` that it has resized
                    slots.expose(slot, storage)
                if not (slot.is_blank and rule.fills and _is_whole(tensor, storage)):
                    continue
            if all(slot is not other for _, _, other in made):
                made.append((tensor, storage, slot))
        for tensor in [result] if isinstance(result, Tensor) else tensors_in_lists([result]):
            storage = private.plain_storage(tensor)
            if storage is None or id(storage) in slots or tensor.device != self._device:
                continue
            if tensor.is_inference() or id(storage) in map(id, call.storages.values()):
                continue
            slot = slots.add(storage)
            # An unknown op may return memory that it goes on using.
            if not is_lost and (rule.remake or private.count_tensors_on(storage) == 1):
                made.append((tensor, storage, slot))
        return made

    def _add_value(
        self,
        call: Operation,
        tensor: Tensor,
        storage: UntypedStorage,
        slot: StorageSlot,
        remake: Remake | None,
    ) -> None:
        index, size, before = len(self._origins), storage.nbytes(), self._outside.copied
        name, reads, gradients = call.rule.name, call.reads, call.gradients
        place, value, sources, over = place_of(tensor), None, None, -1
        if remake is not None and (remake.in_place or (tensor.nbytes == size and not place[1])):
            found: dict[int, TapeValue] = {}
            try:
                args = self._arguments(call, remake, remake.args, found, size)
                kwargs = remake.kwargs
                if kwargs:
                    given = self._arguments(call, remake, [*kwargs.values()], found, size)
                    kwargs = dict(zip(kwargs, given, strict=True))
            except _Unreplayable:
                pass
            else:
                op, position, in_place = private.direct(remake.op), remake.position, remake.in_place
                replay = Replay(op, args, kwargs, position, in_place, [*found.values()])
                value, sources = TapeValue(index, place, replay), tuple(sorted(found))
                over = slot.index if remake.in_place else -1
        if remake is not None and remake.approximates:
            if value is None or slot.index == VOLATILE:
                return
            name, reads, gradients = APPROXIMATION, (slot.index,), ()
        step, copied = private.next_node_number() - self._first_node, self._outside.copied - before
        trail = self._trail
        trail.add((name, step, size, sources, over, reads, gradients, copied), call, remake)
        if value is not None:
            self._playback.values[index] = weakref.ref(value)
        if name == APPROXIMATION:
            slot.stand_in = value
            return
        is_write = slot.index != VOLATILE or slot.is_blank
        # Autograd counts a write after this, and a layer that overwrites counts it once more.
        slot.version = max(slot.version, version(tensor) + is_write * (1 + call.rule.fills))
        slot.index, slot.place, slot.is_blank = index, place, False
        slot.replayable, slot.fixed, slot.is_cached = value, None, False
        if (guide := trail.guide) is None:
            if self._audits and size:
                with private.no_dispatch_modes():
                    slot.checksum, slot.was_audited = checksum(storage).tolist(), False
        elif index in guide.unseen:
            self._slots.expose(slot, storage, is_late=True)
        elif value is not None and trail.keeps and index in guide.kept:
            with private.no_dispatch_modes():
                value.tensor = tensor_at(storage, place)

    def _arguments(
        self,
        call: Operation,
        remake: Remake,
        items: Sequence[Any],
        sources: dict[int, TapeValue],
        saving: int,
    ) -> list[Any]:
        """With something that gives each tensor again. Adds the values among them to `sources`."""
        arguments = list(items)
        for position, item in enumerate(items):
            if (kind := type(item)) in _SCALARS:
                continue
            if kind is Owned:
                self._outside.copied += item.tensor.nbytes
                arguments[position] = Copy(item.tensor)
            elif isinstance(item, Tensor):
                arguments[position] = self._operand(call, remake, item, sources, saving)
            elif kind in (list, tuple) and item and type(item[0]) is not int:
                arguments[position] = TensorList(
                    self._arguments(call, remake, item, sources, saving)
                )
        return arguments

    def _operand(
        self,
        call: Operation,
        remake: Remake,
        tensor: Tensor,
        sources: dict[int, TapeValue],
        saving: int,
    ) -> Any:
        storage = call.storages.get(id(tensor))
        storage = private.plain_storage(tensor) if storage is None else storage
        if storage is None or tensor.is_conj() or tensor.is_neg():
            raise _Unreplayable
        slot = self._slots.get(id(storage))
        for other in call.written:
            if storage is call.storages[id(other)] and (slot is None or slot.replayable is None):
                raise _Unreplayable  # it has been written over
        if slot is None or slot.index == VOLATILE:
            if (taken := self._outside.take(tensor, storage, slot is not None, saving)) is None:
                raise _Unreplayable
            return taken
        value = slot.stand_in if remake.approximates else None
        value = value or slot.replayable or self._slots.value_of(slot, storage)
        sources[value.index] = value
        return ValueView(value, place_of(tensor))


def _is_whole(tensor: Tensor, storage: UntypedStorage) -> bool:
    return tensor.nbytes == storage.nbytes() and not tensor.storage_offset()


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _before_exposure(storage: UntypedStorage) -> None:
    if active.tape is not None:
        with private.no_function_modes(), private.no_dispatch_modes():
            active.tape.before_write(storage, exposes=True)


storages.exposure_watchers.append(_before_exposure)
