"""Records one forward pass: which op made each value, from what, and which of them are saved."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from abnkit import _module_stack as module_stack
from abnkit._torch_private import Hooks, version
from abnkit.ops.recording import recording
from abnkit.remat import _private as private
from abnkit.remat import costs, storages
from abnkit.remat.graph import APPROXIMATION, Estimate, Graph, Origin, Schedule
from abnkit.remat.guards import tensors_among
from abnkit.remat.op_rules import Owned, Remake, Rule, rule_for, stock_saves_output, unmarked_writes
from abnkit.remat.outside import Outside
from abnkit.remat.playback import Playback, Reference, replaying
from abnkit.remat.slots import VOLATILE, StorageSlot, StorageSlots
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


class Guide(NamedTuple):
    """An earlier pass. While this one runs the same ops, it keeps the same values."""

    graph: Graph
    kept: frozenset[int]
    unseen: frozenset[int]
    growth: float  # how many times larger a value may be before keeping them no longer fits


class _Operation:
    """One call, while it is being recorded."""

    __slots__ = ("args", "gradients", "inputs", "made", "reads", "rule", "storages", "written")

    def __init__(self, rule: Rule, args: Sequence[Any], inputs: list[Tensor]) -> None:
        self.rule, self.args, self.inputs = rule, args, inputs
        self.storages = {id(tensor): private.plain_storage(tensor) for tensor in inputs}
        self.reads: tuple[int, ...] = ()
        self.gradients: tuple[int, ...] = ()
        self.written: list[Tensor] = []
        self.made: list[Tensor] = []  # what it has given new values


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
        self._model, self._device, self._guides = model, device, guides
        self._playback, self._outside = Playback(), Outside(model)
        self._slots = StorageSlots(self._playback)
        self._entries: list[Origin] = []
        self._estimates: list[Estimate] = []
        self._escaped: dict[int, UntypedStorage] = {}
        self._first_node = private.next_node_number()
        self._stream = private.current_stream(device) if device.type == "cuda" else None
        self._guide, self._keeps, self._audits = next(iter(guides), None), True, False
        self._names: dict[int, str] | None = None
        self._stack = ExitStack()

    @property
    def unseen(self) -> frozenset[int]:
        return frozenset(self._slots.unseen)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._stack, self:
            if self._guide is None:
                self._lose_guide()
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
                return self._without_values(rule, args, op(*args, **kwargs))
            call = self._before(rule, args, kwargs)
            result = op(*args, **kwargs)
            self._after(call, op, kwargs, result)
            return result

    def save(self, tensor: Tensor, is_pinned: bool) -> Reference | None:
        """None for a tensor that has to be held as it is."""
        with private.no_function_modes():
            storage = private.plain_storage(tensor)
            if storage is None or (slot := self._slots.get(id(storage))) is None:
                return None
            if tensor.is_conj() or tensor.is_neg() or self._is_on_another_stream():
                return None
            with private.no_dispatch_modes():
                if slot.index != VOLATILE:
                    self._slots.check(slot, tensor, storage)
                if slot.index == VOLATILE:
                    return None
                value = None if self.exclusions else slot.stand_in
                value, check = value or self._slots.value_of(slot, storage), VersionCheck(tensor)
            reference = Reference(self._playback, self._step(), value, place_of(tensor), check)
        reference.is_pinned = is_pinned
        slot.references += (weakref.ref(reference),)
        return reference

    def before_exposure(self, storage: UntypedStorage) -> None:
        with private.no_function_modes(), private.no_dispatch_modes():
            self._outside.before_write(storage)
            if (slot := self._slots.get(id(storage))) is not None:
                self._slots.expose(slot, storage)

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
            *(self._entries, self._estimates, tuple(sorted(saved))),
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
            kept = [value for index in schedule.kept if (value := playback.alive(index))]
            for value in filter(None, map(playback.alive, playback.values.keys() - schedule.kept)):
                if value.replay is not None:
                    value.drop()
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
        del self._model, self._outside, self._guides, self._guide

    def _step(self) -> int:
        return int(private.next_node_number() - self._first_node)

    def _is_on_another_stream(self) -> bool:
        return self._stream is not None and private.current_stream(self._device) != self._stream

    def _without_values(self, rule: Rule, args: Sequence[Any], result: Any) -> Any:
        if isinstance(result, Tensor) and (storage := private.plain_storage(result)) is not None:
            if rule.is_blank and result.device == self._device:
                self._slots.add(storage).is_blank = True
            elif (slot := self._slots.get(id(storage))) is not None:
                slot.version += 1
        return result

    def _before(self, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> _Operation:
        call, slots = _Operation(rule, args, _tensors_in((*args, *kwargs.values()))), self._slots
        for tensor in call.inputs:
            storage = call.storages[id(tensor)]
            if storage is None or (slot := slots.get(id(storage))) is None:
                continue
            if slot.index != VOLATILE and (slot.checksum or version(tensor) > slot.version):
                with private.no_dispatch_modes():
                    slots.check(slot, tensor, storage)
            if slot.index != VOLATILE and slot.index not in call.reads:
                call.reads += (slot.index,)
                call.gradients += (slot.index,) * tensor.requires_grad
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in rule.writes]
        call.written = _tensors_in((*targets, *unmarked_writes(rule, args)))
        exposes = rule.exposes or self._is_on_another_stream()
        for tensor in call.inputs if rule.exposes else call.written:
            if (storage := call.storages[id(tensor)]) is not None:
                self._outside.before_write(storage)
                if (slot := slots.get(id(storage))) is None:
                    continue
                if exposes:
                    slots.expose(slot, storage)
                elif slot.index != VOLATILE:
                    slots.before_write(slot, storage)
        return call

    def _after(self, call: _Operation, op: Any, kwargs: dict[str, Any], result: Any) -> None:
        made = self._storages_made(call, result)
        if not made:
            return
        call.made = [tensor for tensor, _, _ in made]
        rule, remakes = call.rule, []
        may_replay = not self.exclusions and (torch.is_grad_enabled() or not rule.needs_grad_mode)
        is_cached = rule.name == "_to_copy" and _is_trained(call.inputs[0])
        if rule.remake is not None and may_replay and not is_cached:
            remakes = rule.remake(op, call.args, kwargs, result)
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

    def _storages_made(
        self, call: _Operation, result: Any
    ) -> list[tuple[Tensor, UntypedStorage, StorageSlot]]:
        """Those that it has given a value which can be followed."""
        slots, rule = self._slots, call.rule
        made: list[tuple[Tensor, UntypedStorage, StorageSlot]] = []
        is_lost = rule.exposes or self._is_on_another_stream()
        for tensor in call.written:
            storage = call.storages[id(tensor)]
            if storage is None or (slot := slots.get(id(storage))) is None:
                continue
            if storage.nbytes() != (self._entries[slot.index].size if slot.index >= 0 else -1):
                if slot.index != VOLATILE:  # an `out` that it has resized
                    slots.expose(slot, storage)
                if not (slot.is_blank and rule.fills and _is_whole(tensor, storage)):
                    continue
            if all(slot is not other for _, _, other in made):
                made.append((tensor, storage, slot))
        for tensor in [result] if isinstance(result, Tensor) else _tensors_in([result]):
            storage = private.plain_storage(tensor)
            if storage is None or id(storage) in slots or tensor.device != self._device:
                continue
            if tensor.is_inference() or any(storage is s for s in call.storages.values()):
                continue
            slot = slots.add(storage)
            # An unknown op may return memory that it goes on using.
            if not is_lost and (rule.remake or private.count_tensors_on(storage) == 1):
                made.append((tensor, storage, slot))
        return made

    def _add_value(
        self,
        call: _Operation,
        tensor: Tensor,
        storage: UntypedStorage,
        slot: StorageSlot,
        remake: Remake | None,
    ) -> None:
        index, size, before = len(self._entries), storage.nbytes(), self._outside.copied
        replay = None if remake is None else self._replay_of(call, remake, storage, slot)
        sources = None if replay is None else tuple(sorted(v.index for v in replay.sources))
        over = slot.index if replay is not None and replay.in_place else -1
        name, reads, gradients = call.rule.name, call.reads, call.gradients
        if remake is not None and remake.approximates:
            if replay is None or slot.index == VOLATILE:
                return
            name, reads, gradients = APPROXIMATION, (slot.index,), ()
        copied = self._outside.copied - before
        entry = Origin(name, self._step(), size, sources, over, reads, gradients, copied)
        self._add_entry(entry, call, remake, tensor)

        value = None
        if replay is not None:
            value = TapeValue(index, place_of(tensor), replay)
            self._playback.values[index] = weakref.ref(value)
        if name == APPROXIMATION:
            slot.stand_in = value
            return
        is_write = slot.index != VOLATILE or slot.is_blank
        # Autograd counts a write after this, and a layer that overwrites counts it once more.
        slot.version = max(slot.version, version(tensor) + is_write * (1 + call.rule.fills))
        slot.index, slot.place, slot.is_blank = index, place_of(tensor), False
        slot.replayable, slot.fixed, slot.is_cached = value, None, False
        if (guide := self._guide) is None:
            if self._audits and size:
                with private.no_dispatch_modes():
                    slot.checksum, slot.was_audited = checksum(storage).tolist(), False
        elif index in guide.unseen:
            self._slots.expose(slot, storage, is_late=True)
        elif value is not None and self._keeps and index in guide.kept:
            with private.no_dispatch_modes():
                value.tensor = tensor_at(storage, value.place)

    def _replay_of(
        self, call: _Operation, remake: Remake, storage: UntypedStorage, slot: StorageSlot
    ) -> Replay | None:
        if not (remake.in_place or _is_whole(remake.tensor, storage)):
            return None
        sources: list[TapeValue] = []

        def stand_for(item: Any) -> Any:
            if isinstance(item, Tensor):
                return self._operand(call, item, sources, storage.nbytes(), remake.approximates)
            if type(item) is Owned:
                self._outside.copied += item.tensor.nbytes
                return Copy(item.tensor)
            return item

        def argument(item: Any) -> Any:
            is_list = type(item) in (list, tuple) and _tensors_in([item])
            return TensorList(map(stand_for, item)) if is_list else stand_for(item)

        try:
            args = [*map(argument, remake.args)]
            kwargs = {key: argument(item) for key, item in remake.kwargs.items()}
        except _Unreplayable:
            return None
        return Replay(remake.op, args, kwargs, remake.position, remake.in_place, sources)

    def _operand(
        self,
        call: _Operation,
        tensor: Tensor,
        sources: list[TapeValue],
        saving: int,
        is_rough: bool,
    ) -> Any:
        storage = call.storages.get(id(tensor))
        storage = private.plain_storage(tensor) if storage is None else storage
        if storage is None or tensor.is_conj() or tensor.is_neg():
            raise _Unreplayable
        slot = self._slots.get(id(storage))
        is_gone = any(storage is call.storages[id(other)] for other in call.written)
        if is_gone and (slot is None or slot.replayable is None):
            raise _Unreplayable
        if slot is None or slot.index == VOLATILE:
            if (taken := self._outside.take(tensor, storage, slot is not None, saving)) is None:
                raise _Unreplayable
            return taken
        value = (slot.stand_in if is_rough else None) or self._slots.value_of(slot, storage)
        if value not in sources:
            sources.append(value)
        return ValueView(value, place_of(tensor))

    def _add_entry(
        self, entry: Origin, call: _Operation, remake: Remake | None, tensor: Tensor
    ) -> None:
        index, module = len(self._entries), None
        self._entries.append(entry)
        if self._guide is not None and not _runs(self._guide, index, entry):
            self._guide = next((g for g in self._guides if self._has_followed(g)), None)
            if self._guide is None:
                self._lose_guide()
        if (guide := self._guide) is not None:
            known, estimate = guide.graph.entries[index], guide.graph.estimates[index]
            if known == entry:
                self._entries[index] = known
                self._estimates.append(estimate)
                return
            self._keeps &= entry.size <= guide.growth * known.size or entry.size < 2**15
            module = estimate.module
        self._estimates.append(self._estimate(entry, call, remake, tensor, module))

    def _has_followed(self, guide: Guide) -> bool:
        return all(_runs(guide, index, entry) for index, entry in enumerate(self._entries))

    def _lose_guide(self) -> None:
        self._names = {id(module): name for name, module in self._model.named_modules()}
        self._stack.enter_context(module_stack.tracking_modules())
        is_capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        self._audits = self._device.type != "meta" and not is_capturing

    def _estimate(
        self,
        entry: Origin,
        call: _Operation,
        remake: Remake | None,
        tensor: Tensor,
        module: str | None,
    ) -> Estimate:
        inputs = [t for t in call.inputs if call.storages[id(t)] is not None]
        inputs = [t for t in inputs if not (call.rule.fills and any(t is w for w in call.written))]
        outputs = sorted(call.made, key=lambda made: -made.nbytes)
        found = costs.estimate(call.rule.name, call.args, inputs, outputs)
        others = 0
        if remake is not None and remake.position is not None:
            others = sum(made.nbytes for made in outputs if made is not tensor)
        weights = sum(
            t.nbytes for t in inputs if t.requires_grad and not self._is_followed(call, t)
        )
        if module is None:
            names, running = self._names or {}, module_stack.running_modules()
            module = next((names[id(m)] for m in running if id(m) in names), "")
        found = found._replace(
            workspace=found.workspace + others,
            backward_workspace=found.backward_workspace + weights,
            module=module,
        )
        if remake is None or remake.activation is None:
            return found
        saves_output, x = stock_saves_output(remake.activation), remake.args[0]
        saves = entry.reads[:1] if self._is_followed(call, x) else ()
        return found._replace(
            stock_saves=saves + (len(self._entries) - 1,) * bool(saves_output),
            stock_extra=entry.size * (saves_output is False),
        )

    def _is_followed(self, call: _Operation, tensor: Tensor) -> bool:
        slot = self._slots.get(id(call.storages.get(id(tensor))))
        return slot is not None and slot.index != VOLATILE


def _runs(guide: Guide, index: int, entry: Origin) -> bool:
    entries = guide.graph.entries
    return index < len(entries) and entries[index].op == entry.op


def _tensors_in(items: Sequence[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) in (list, tuple) and item and type(item[0]) is not int:
            found += _tensors_in(item)
    return found


def _is_whole(tensor: Tensor, storage: UntypedStorage) -> bool:
    return tensor.nbytes == storage.nbytes() and not tensor.storage_offset()


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _before_exposure(storage: UntypedStorage) -> None:
    if active.tape is not None:
        active.tape.before_exposure(storage)


storages.exposure_watchers.append(_before_exposure)
