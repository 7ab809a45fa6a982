"""Finds a model's weights in a checkpoint as training scripts write them, and runs no code."""

import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.lab.common.errors import InputError

State = dict[str, Any]

# Scripts store these beside the weights. Each becomes a placeholder, so that nothing is imported.
_TABLES = re.compile(r".*\.(AttributeDict|EasyDict|CfgNode|ConfigDict|defaultdict)")
_SETTINGS = re.compile(
    r"numpy\.(dtype|ndarray|dtypes\.\w+|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|(argparse|pathlib|datetime|omegaconf|typing|torch\.torch_version)\.[\w.]+"
    r"|types\.SimpleNamespace|builtins\.(dict|list|tuple|int|long|float|str|bool|range|slice)"
)
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_USUAL = {"state_dict", "model", "model_state_dict", "model_state", "net", "network", "module"}
_ADVICE = "Save them with torch.save(model.state_dict(), path)"


class _Skipped:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _SkippedTable:
    """Unpickles as a plain dict, which is the only kind that torch's safe loader can fill."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def file_of(weights: Path) -> Path:
    """Returns the file of a path such as `best.pt#ema`, which means the part `ema` of `best.pt`."""
    name = weights.name.rpartition("#")[0]
    return weights.with_name(name) if name and not weights.exists() else weights


def load_weights(model: nn.Module, weights: Path) -> None:
    path, expected = file_of(weights), model.state_dict(keep_vars=True)
    stored = _read(path)
    if not isinstance(stored, Mapping):
        raise InputError(f"{path} holds a {type(stored).__name__}, not a state dict")
    if not (states := dict(_states(stored))):
        raise InputError(
            f"{path} holds no tensors. Its keys are {', '.join(map(str, stored))[:200]}"
        )
    state = _chosen(states, expected, path, weights.name[len(path.name) + 1 :])
    # Safetensors files hold tied weights once.
    tied = {id(tensor): state[key] for key, tensor in expected.items() if key in state}
    state |= {k: tied[id(t)] for k, t in expected.items() if k not in state and id(t) in tied}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        causes = [line.strip()[:200] for line in str(error).splitlines()[1:4]]
        raise InputError(f"{path} does not fit the model: {' '.join(causes)}") from error


def _states(stored: Mapping[Any, Any], place: str = "") -> Iterator[tuple[str, State]]:
    """Yields each nested dict that holds tensors, with the keys that lead to it."""
    if any(isinstance(value, Tensor) for value in stored.values()):
        yield place, {str(key): value for key, value in stored.items()}
    for key, value in stored.items():
        if isinstance(value, Mapping) and place.count(".") < 3:
            yield from _states(value, f"{place}{key}.")


def _chosen(states: dict[str, State], expected: State, path: Path, part: str) -> State:
    """Returns the entries under the prefix that matches the most of the model's keys."""
    own = {_WRAPPERS.sub("", key): key for key in expected}
    states = {at: {_WRAPPERS.sub("", k): v for k, v in s.items()} for at, s in states.items()}
    matches: Counter[tuple[str, str]] = Counter()
    for place, state in states.items():
        for key in state:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if key[start:] in own:
                    matches[place, key[:start]] += 1
    names = {found: "".join(found).rstrip(".") for found in matches}
    fitting = [found for found in matches if not part or f".{part}." in f".{names[found]}."]
    if part and not fitting:
        raise InputError(f"{path} has no weights of this model under {part!r}")
    if not fitting:
        # Loading this fails with an error that names the keys.
        return max(states.values(), key=len)
    most = max(matches[found] for found in fitting)
    best = [found for found in fitting if matches[found] == most]
    usual = [found for found in best if {*names[found].split(".")} <= {"", *_USUAL}]
    if len(best) > 1 and not usual:
        raise InputError(
            f"{path} holds several sets of this model's weights: "
            f"{', '.join(names[found] for found in best[:8])}. Choose one, as in "
            f"{path.name}#{names[best[0]]}"
        )
    place, prefix = (usual or best)[0]
    under = {k.removeprefix(prefix): v for k, v in states[place].items() if k.startswith(prefix)}
    return {own.get(key, key): value for key, value in under.items()}


def _read(path: Path) -> object:
    if not path.is_file():
        raise InputError(f"there is no file of weights at {path}")
    try:
        if path.suffix.lower() != ".safetensors":
            return _unpickled(path)
        from safetensors.torch import load_file

        return load_file(path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read weights from {path}: {_cause(path, error)}") from error


def _unpickled(path: Path) -> object:
    names: list[str] = []
    # This fails on files from before torch 1.6, whose classes the loop below finds one at a time.
    with suppress(ValueError):
        names += torch.serialization.get_unsafe_globals_in_checkpoint(path)
    while True:
        if others := [n for n in names if not (_TABLES.fullmatch(n) or _SETTINGS.fullmatch(n))]:
            raise InputError(
                f"{path} holds {', '.join(sorted(others)[:4])}, and loading such objects could "
                f"run any code. The weights alone are needed. {_ADVICE}"
            )
        placeholders: Any = [
            (_SkippedTable if _TABLES.fullmatch(n) else _Skipped, n) for n in names
        ]
        try:
            with torch.serialization.safe_globals(placeholders):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+) (was not an allowed|whose module)", str(error))
            name = found and (found[1] if "." in found[1] else f"builtins.{found[1]}")
            if not name or name in names:
                raise
            names.append(name)


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, ImportError):
        return "it needs another package: pip install safetensors"
    if isinstance(error, PermissionError):
        return str(error.strerror)
    with path.open("rb") as file:
        start = file.read(40)
    if start.startswith(b"version https://git-lfs"):
        return "it is a pointer of Git LFS. Fetch the file with git lfs pull"
    if not start.startswith((b"PK", b"\x80")) and path.suffix.lower() != ".safetensors":
        return f"it is no checkpoint, and {f'starts with {start!r}' if start else 'is empty'}"
    # Torch's own text begins by suggesting an unsafe load.
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    sentence = re.split(r"\. |\n", text)[0][:160]
    return f"it is cut short, damaged or of another kind ({sentence}). {_ADVICE}"
