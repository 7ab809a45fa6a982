"""Saves a recorded call with the model's state, and traces it on a new model elsewhere.

A bundle holds tensors and plain values only, so it loads with `weights_only=True`.
"""

import dataclasses
import os
from collections import UserDict, namedtuple
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from abnkit._module_stack import tracking_modules
from abnkit.precision._private import tensor_tables
from abnkit.precision.autocast_lists import AutocastLists, following_lists, lists_for
from abnkit.precision.casting import BOUNDARY, REGION, set_boundary
from abnkit.precision.monitor.calls import ModelCall, ModuleStates
from abnkit.precision.monitor.replay import Replay, trace_call
from abnkit.precision.regions import keep_float32
from abnkit.precision.stand_ins import RandomState, StandIns
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trees import items_of, map_tensors

FORMAT, VERSION = "abnkit.replay", 1

_SCALARS = (bool, int, float, str)
_KIND = "abnkit kind"  # A dict with this key stands for an object with fields.


class BundleError(ValueError):
    """A bundle cannot be written or read, or belongs to another model."""


def save_bundle(
    path: Path, model: nn.Module, call: ModelCall, finding: Finding, loss_scale: float
) -> None:
    modules, autocast = dict(model.named_modules()), _autocast_of(call)
    with Replay(call).prepared():  # The buffers and attributes are saved as they were at the call.
        tensors = _tensors_of(model)
        attributes = {name: _scalars_of(module) for name, module in modules.items()}
    random = call.random_state
    kind, keys, *rest = random.numpy
    bundle = {
        "format": FORMAT,
        "format_version": VERSION,
        "finding": str(finding),
        "step": finding.step,
        "rank": finding.rank,
        "module": next(name for name, module in modules.items() if module is call.module),
        "tensors": {name: tensor.detach() for name, tensor in tensors.items()},
        "trained": [name for name, tensor in tensors.items() if tensor.requires_grad],
        "attributes": attributes,
        "casts": {n: vars(m)[BOUNDARY].dtypes for n, m in modules.items() if BOUNDARY in vars(m)},
        "float32_modules": [name for name, module in modules.items() if REGION in vars(module)],
        "batch": _plain(call.batch),
        "gradients": call.gradients,
        "loss_scale": loss_scale,
        "autocast": autocast,
        "trains": call.trains,
        "autocast_lists": lists_for(model),
        "random_state": (*random[:3], (kind, keys.tolist(), *rest)),
    }
    # A subclass, such as MONAI's MetaTensor, would not load with `weights_only=True`.
    on_the_host = StandIns(lambda tensor: tensor.as_subclass(Tensor).cpu())
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        torch.save(on_the_host.of_tree(bundle), partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_bundle(path: Path) -> dict[str, Any]:
    try:
        bundle = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # torch.load raises many kinds of error for a foreign file.
        raise BundleError(f"{path} is damaged, or is not a bundle") from error
    if not isinstance(bundle, dict) or bundle.get("format") != FORMAT:
        raise BundleError(f"{path} is not a bundle from monitor_precision")
    if bundle.get("format_version") != VERSION:
        raise BundleError(
            f"{path} is a bundle of version {bundle.get('format_version')}, and this abnkit reads "
            f"version {VERSION}: upgrade abnkit"
        )
    return bundle


def trace_bundle(
    bundle: dict[str, Any],
    model: nn.Module,
    device: torch.device,
    autocast_lists: AutocastLists | None = None,
) -> PrecisionReport:
    """Loads the bundle into `model`, and traces its call with the run's autocast lists."""
    modules = _load_state(bundle, model, device)
    batch, gradients = map_tensors((bundle["batch"], bundle["gradients"]), lambda x: x.to(device))
    module, states = modules[bundle["module"]], ModuleStates([*modules.values()])
    random = RandomState(*bundle["random_state"])
    trains = bundle.get("trains", True)  # Bundles of training calls may lack the key.
    settings = (device, bundle["autocast"], trains, gradients)
    call = ModelCall(module, _rebuilt(batch), states, random, *settings)
    with following_lists(autocast_lists or bundle["autocast_lists"]):
        report, error, _ = trace_call(model, call, max(bundle["loss_scale"], 1))
    if error is not None and report.first is None:
        raise BundleError(f"the model failed on the bundle's batch: {error}")
    return report


def _autocast_of(call: ModelCall) -> torch.dtype | None:
    """Returns the call's autocast dtype, even if Accelerate turns it on inside `forward`."""
    kind, seen = call.device.type, [call.autocast]

    def note(*_: Any) -> None:
        seen.append(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)

    if call.autocast is None and "forward" in vars(call.module):
        with (replay := Replay(call)).prepared(), tracking_modules(note):
            replay.forward()
    return next(filter(None, seen), None)


def _load_state(
    bundle: dict[str, Any], model: nn.Module, device: torch.device
) -> dict[str, nn.Module]:
    modules, own, saved = dict(model.named_modules()), _tensors_of(model), bundle["tensors"]
    weights = dict(model.named_parameters(remove_duplicate=False))
    problems = [f"the bundle has no {name!r}" for name in own if name not in saved]
    problems += [f"this model has no {name!r}" for name in saved if name not in own]
    problems += [f"this model has no {bundle['module']!r}"] * (bundle["module"] not in modules)
    for name, weight in weights.items():
        if name in saved and not nn.parameter.is_lazy(weight) and weight.shape != saved[name].shape:
            problems.append(f"{name!r} has {saved[name].shape} there, and {weight.shape} here")
    if problems:
        raise BundleError(f"the bundle is of another model: {problems[0]}")
    for name, values in saved.items():
        owner, _, key = name.rpartition(".")
        if name in weights:
            if nn.parameter.is_lazy(weights[name]):
                weights[name].materialize(values.shape)  # type: ignore[attr-defined]
            weights[name].requires_grad_(False).data = values.to(device)
            weights[name].requires_grad_(name in bundle["trained"])
        else:
            tensor_tables(model.get_submodule(owner))[1][key] = values.to(device)
    for name, module in modules.items():
        known, recorded = _scalars_of(module), bundle["attributes"].get(name, {})
        vars(module).update({key: recorded[key] for key in known.keys() & recorded.keys()})
        if dtypes := bundle["casts"].get(name):
            set_boundary(module, *dtypes)
    keep_float32(model, bundle["float32_modules"])
    return modules


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns all parameters and buffers. The state dict would omit some, and run hooks."""
    named = (model.named_parameters, model.named_buffers)
    return {name: x for tensors in named for name, x in tensors(remove_duplicate=False)}


def _scalars_of(module: nn.Module) -> dict[str, Any]:
    """Returns plain attributes, such as `training` or a temperature that the run anneals."""
    return {k: v for k, v in vars(module).items() if type(v) in _SCALARS and not k.startswith("_")}


def _plain(value: Any) -> Any:
    """Turns a batch into values that load with `weights_only=True`."""
    if isinstance(value, Tensor | torch.dtype | torch.device | torch.Size | None):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        kind = "packed sequence" if isinstance(value, PackedSequence) else "named tuple"
        return {_KIND: kind, **_plain(value._asdict())}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, dict | UserDict) or dataclasses.is_dataclass(value):
        items = {_plain(key): _plain(item) for key, item in items_of(value).items()}
        return items if isinstance(value, dict | UserDict) else {_KIND: "dataclass", **items}
    for scalar in _SCALARS:
        if isinstance(value, scalar):  # This also turns NumPy's float64 into a float.
            return scalar(value)
    raise BundleError(f"the model was given a {type(value).__name__}, which a bundle cannot hold")


def _rebuilt(value: Any) -> Any:
    """Rebuilds a batch as objects with the same fields, since a bundle names no class."""
    if type(value) in (tuple, list):
        return type(value)(map(_rebuilt, value))
    if not isinstance(value, dict):
        return value
    items = {key: _rebuilt(item) for key, item in value.items()}
    kind = items.pop(_KIND, None)
    if kind == "packed sequence":
        return PackedSequence(**items | {"batch_sizes": items["batch_sizes"].cpu()})
    if kind == "named tuple":
        return namedtuple("Batch", items)(**items)
    return SimpleNamespace(**items) if kind == "dataclass" else items
