"""Writes result files whole or not at all, with their format version and the machine's facts."""

import json
import math
import os
import platform
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import abnkit
from abnkit.lab.common.errors import InputError

if TYPE_CHECKING:
    from abnkit.reports import Report

FORMAT_VERSION = 1


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "abnkit": abnkit.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor(),
        "threads": torch.get_num_threads(),
        "backend": abnkit.backend(device),
    } | ({"cudnn_tf32": _convolves_in_tf32()} if device.type == "cuda" else {})


def _convolves_in_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def prepare_folder(folder: Path) -> None:
    """Creates the folder and tests writing to it, so that a long run does not fail at its end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write results to {folder}: {error.strerror}") from error


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path, study: str, content: dict[str, Any]) -> None:
    document = {"format": f"abnkit.{study}", "format_version": FORMAT_VERSION, **content}
    write_whole(path, (json.dumps(_strict(document), indent=1, allow_nan=False) + "\n").encode())


def save_report(
    report: "Report", content: dict[str, Any], folder: Path, name: str, study: str | None = None
) -> list[Path]:
    """Writes `name`.json, in the format of `study` or else of `name`, and the figure beside it."""
    from abnkit.reports.figures import png_bytes

    data, figure = folder / f"{name}.json", folder / f"{name}.png"
    write_json(data, study or name, content)
    write_whole(figure, png_bytes(report.plot()))
    return [data, figure]


def _strict(value: Any) -> Any:
    """Replaces inf and NaN, which JSON lacks, by the strings that `float` reads back."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    not_finite = isinstance(value, float) and not math.isfinite(value)
    return str(value) if not_finite or isinstance(value, Path) else value
