"""Show the toolchain and the backends in use, and check that they and the engine are right."""

import argparse
import platform
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import abnkit
from abnkit.jit import cache, gpus, loader, toolchain
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec, best_instruction_set, cpu_spec, cuda_spec, engine_spec
from abnkit.jit.toolkit import find_toolkit
from abnkit.lab.common.results import processor
from abnkit.ops.backends import backend_for
from abnkit.ops.node import NODE_SPEC
from abnkit.ops.self_check import CheckCase, Results, first_difference, random_inputs
from abnkit.remat import engine

_SHAPE = (4, 19, 23, 23)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--rebuild", action="store_true", help="compile every library again")
    action.add_argument("--clear-cache", action="store_true", help="remove every cached build")


def run(options: argparse.Namespace) -> int:
    if options.clear_cache:
        print(f"Removed {loader.clear_cache()} build(s) from {cache.writable_root()}")
        return 0
    if options.rebuild:
        return _rebuild()
    engine.load()  # This comes first, so that the engine's build log is listed.
    for label, text in _setup():
        _show(label, text)
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    passed = [_check_device(device) for device in (torch.device("cpu"), *gpus)]
    return 0 if all(passed) else 1


def _rebuild() -> int:
    """Rebuilds every library, even if one of them fails."""
    failures = []
    for spec in _specs():
        try:
            print("Built", loader.rebuild(spec))
        except BuildError as error:
            failures.append(f"{spec.name}: {error}")
    if failures:
        raise BuildError("\n".join(failures))
    return 0


def _show(label: str, text: object) -> None:
    print(f"{label:<12}{text}")


def _or_why_not(find: Callable[[], object]) -> object:
    try:
        return find()
    except BuildError as error:
        return f"none: {error}"


def _program(find: Callable[[], list[str]], line: int = 0) -> object:
    def described() -> str:
        command = find()
        return f"{shlex.join(command)} ({toolchain.version_text(*command).splitlines()[line]})"

    return _or_why_not(described)


def _specs() -> Iterator[BuildSpec]:
    yield cpu_spec(best_instruction_set())
    yield NODE_SPEC
    yield engine_spec()
    if architectures := gpus.wanted_architectures():
        yield cuda_spec(architectures)


def _build_log(spec: BuildSpec) -> str:
    log = cache.entry_for(spec.key).log
    return f"{log}{'' if log.exists() else ' (not written)'}"


def _setup() -> Iterator[tuple[str, object]]:
    yield "abnkit", abnkit.__version__
    yield "python", platform.python_version()
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not included'}"
    yield "processor", f"{processor()}, {torch.get_num_threads()} threads"
    yield "compiler", _program(toolchain.compiler)
    yield "ninja", _program(lambda: [toolchain.ninja()])
    yield "nvcc", _program(lambda: [find_toolkit().nvcc], line=-1)
    cudnn = torch.backends.cudnn
    presence = f"present, version {cudnn.version()}" if cudnn.is_available() else "not present"
    yield "cuDNN", f"{presence}; {'enabled' if cudnn.enabled else 'disabled'} in torch's settings"
    for spec in _specs():
        yield "build log", _or_why_not(partial(_build_log, spec))


def _check_device(device: torch.device) -> bool:
    backend = backend_for(device)
    print()
    _show(str(device), f"{backend.name} backend: {backend.reason}")
    if backend.library is not None:
        _show("library", backend.library)
        _show("autograd", "the C++ node" if backend.node else "Python only: see the build logs")
    layer = partial(abnkit.functional.inplace_abn, activation="elu", inplace=True)
    cases = [CheckCase(name, _layer_step, tensors) for name, tensors in random_inputs(_SHAPE)]
    passed = _report("self-check", first_difference(cases, layer, _stock_layer, device))
    if not engine.load():
        _show("engine", f"none, so convert saves no memory and a budget fails: {engine.failure}")
        return passed
    # In float64, a GPU's convolution does not use TF32.
    exact = [c._replace(step=_model_step) for c in cases if c.inputs[0].dtype == torch.float64]
    difference = first_difference(exact, abnkit.convert, lambda model: model, device)
    return _report("engine", difference) and passed


def _report(label: str, difference: str | None) -> bool:
    _show(label, f"FAILED: {difference}" if difference else "passed: it matches float64 PyTorch")
    return difference is None


def _layer_step(layer: Callable[..., Tensor], x: Tensor, residual: Tensor, grad: Tensor) -> Results:
    wide = torch.promote_types(x.dtype, torch.float32)
    # The weight in the middle is 0, so that channel cannot be inverted.
    weight = (torch.arange(x.size(1), dtype=wide, device=x.device) - x.size(1) // 2) / 4
    given = {"x": x, "residual": residual, "weight": weight, "bias": torch.full_like(weight, 0.5)}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    out = layer(**leaves | {"x": leaves["x"].clone()})
    return _results(out, leaves, grad)


def _stock_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = F.batch_norm(x.double(), None, None, weight.double(), bias.double(), training=True)
    return F.elu(y + residual)


def _model_step(prepare: Callable[..., Any], x: Tensor, _: Tensor, grad: Tensor) -> Results:
    channels = x.size(1)
    conv = nn.Conv2d(channels, channels, 1)
    nn.init.eye_(conv.weight.view(channels, channels))
    nn.init.zeros_(conv.get_parameter("bias"))
    model = prepare(nn.Sequential(nn.BatchNorm2d(channels), nn.ELU(), conv).to(x.device, x.dtype))
    leaves = {"x": x.detach().requires_grad_(), **dict(model.named_parameters())}
    model(leaves["x"])  # the engine fuses a norm with its activation from the second step on
    return _results(model(leaves["x"]), leaves, grad)


def _results(out: Tensor, leaves: dict[str, Tensor], grad: Tensor) -> Results:
    yield "output", out
    gradients = torch.autograd.grad(out, [*leaves.values()], grad.to(out.dtype))
    yield from zip((f"the gradient of {name}" for name in leaves), gradients, strict=True)
