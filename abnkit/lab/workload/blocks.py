"""Finds the blocks that a careful user would checkpoint, and puts checkpoints around them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from abnkit.lab.common.errors import InputError
from abnkit.nn.proxy import PROXY

Blocks = dict[str, nn.Module]

_LISTS = (nn.ModuleList, nn.ModuleDict)
# A block has at most this share of the model's layers, since backward holds all of a block at once.
_LARGEST_SHARE = 1 / 3
_SHORTEST_CHAIN, _SEGMENT = 4, 2  # in layers


def named_blocks(model: nn.Module, patterns: Sequence[str]) -> Blocks:
    """Returns the outermost modules whose name or class matches. A list stands for its members."""
    modules, chosen = dict(model.named_modules()), set[str]()
    del modules[""]
    for pattern in patterns:
        found = [
            name
            for name, module in modules.items()
            if fnmatchcase(name, pattern) or type(module).__name__ == pattern
        ]
        if not found:
            classes = (type(module).__name__ for module in modules.values())
            near = get_close_matches(pattern, [*modules, *classes], n=1)
            hint = f". Did you mean {near[0]!r}?" if near else ""
            raise InputError(f"blocks: no module's name or class matches {pattern!r}{hint}")
        chosen.update(found)

    def outermost(module: nn.Module, prefix: str, listed: bool) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            wanted = listed or prefix + name in chosen
            if wanted and not isinstance(child, _LISTS):
                yield prefix + name, child
            else:
                yield from outermost(child, f"{prefix}{name}.", wanted)

    return dict(outermost(model, "", False))


def usual_blocks(model: nn.Module) -> Blocks:
    """Returns the outermost modules of several layers, except those that only stack others.

    A layer here is one with a matrix or a kernel. A long chain of bare layers counts as a block,
    to be cut into segments.
    """

    @cache
    def layers(module: nn.Module) -> int:
        return _is_layer(module) + sum(map(layers, _children(module)))

    @cache
    def holds_a_stack(module: nn.Module) -> bool:
        members = [child for child in _children(module) if layers(child) > 1]
        is_stack = isinstance(module, (nn.Sequential, *_LISTS)) and len(members) > 1
        return is_stack or any(_segment_starts(m) or holds_a_stack(m) for m in members)

    def is_too_large(module: nn.Module) -> bool:
        in_blocks = sum(layers(child) for child in _children(module) if _children(child))
        large = layers(module) > max(_SHORTEST_CHAIN, _LARGEST_SHARE * layers(model))
        return large and in_blocks > layers(module) / 2

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if not _children(child) or not layers(child):
                continue
            if _segment_starts(child):
                yield prefix + name, child
            elif isinstance(child, _LISTS) or holds_a_stack(child) or is_too_large(child):
                yield from search(child, f"{prefix}{name}.")
            elif not _overwrites_input(child):
                yield prefix + name, child

    return {"": model} if _segment_starts(model) else dict(search(model, ""))


def add_checkpoints(model: nn.Module, patterns: Sequence[str] = ()) -> None:
    blocks, chains = _to_checkpoint(model, patterns)
    # A wrapper module would change the keys. Unlike a closure, a partial can be deep-copied.
    for block in blocks.values():
        block.forward = partial(_run_checkpointed, block.forward)
    for chain in chains.values():
        chain.forward = partial(_run_segments, chain, _segment_starts(chain))
    config: Any = getattr(model, "config", None)
    if getattr(config, "use_cache", False):
        config.use_cache = False  # a transformer's second run would append to its cache again


def describe_checkpoints(model: nn.Module, patterns: Sequence[str] = ()) -> str:
    blocks, chains = _to_checkpoint(model, patterns)
    cut = (f"{len(_segment_starts(c))} segments of {n or 'the model'}" for n, c in chains.items())
    return ", ".join(filter(None, [describe_blocks(blocks), *cut]))


def _to_checkpoint(model: nn.Module, patterns: Sequence[str]) -> tuple[Blocks, Blocks]:
    """Returns the blocks to wrap whole, and the chains of layers to cut into segments."""
    if patterns:
        return named_blocks(model, patterns), {}
    found = usual_blocks(model) or {"": model}  # a flat model is its own block
    if "" in found and _overwrites_input(model) and not _segment_starts(model):
        raise InputError(
            "the model has no blocks to checkpoint, and cannot run twice because it overwrites its "
            "input. List some of its modules as blocks"
        )
    chains = {name: block for name, block in found.items() if _segment_starts(block)}
    return {name: block for name, block in found.items() if name not in chains}, chains


def describe_blocks(blocks: Blocks) -> str:
    """Returns text such as "16 Bottleneck (layer1.0 to layer4.2)"."""
    if "" in blocks:
        return "the whole model"
    parts = []
    for kind, count in Counter(type(block).__name__ for block in blocks.values()).items():
        names = [name for name, block in blocks.items() if type(block).__name__ == kind]
        span = ", ".join(names) if count < 3 else f"{names[0]} to {names[-1]}"
        parts.append(f"{count} {kind} ({span})")
    return ", ".join(parts)


def _children(module: nn.Module) -> list[nn.Module]:
    unused = ("parametrizations", PROXY)
    return [child for name, child in module.named_children() if name not in unused]


def _is_layer(module: nn.Module) -> bool:
    weights = module.parameters(recurse=is_parametrized(module))
    return any(nn.parameter.is_lazy(weight) or weight.dim() > 1 for weight in weights)


def _overwrites_input(module: nn.Module) -> bool:
    """Returns whether the module starts in place, so that a checkpoint could not run it again."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return getattr(module, "inplace", False) is True


def _segment_starts(module: nn.Module) -> list[int]:
    """Returns where to cut a long `nn.Sequential` of bare layers, as VGG has, into segments."""
    if type(module).forward is not nn.Sequential.forward or any(map(_children, module.children())):
        return []
    assert isinstance(module, nn.Sequential)
    weighted = [index for index, layer in enumerate(module) if _is_layer(layer)]
    return weighted[::_SEGMENT] if len(weighted) >= _SHORTEST_CHAIN else []


def _run_checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Lists are copied because a DenseNet appends to the one it passed before backward runs.
    args = tuple(list(arg) if type(arg) is list else arg for arg in args)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _run_segments(chain: Any, starts: list[int], input: Any) -> Any:
    layers = list(chain)
    input = _run_in_turn(layers[: starts[0]], input)
    for start, end in pairwise([*starts, len(layers)]):
        input = checkpoint(_run_in_turn, layers[start:end], input, use_reentrant=False)
    return input


def _run_in_turn(layers: list[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
