"""InPlaceABN on a GPU beside cuDNN, `torch.compile` and a plain copy.

It needs nothing but torch, and runs on a CPU too, where the stock layers stand in for cuDNN.
"""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from abnkit.lab.bench.layers import (
    DTYPES,
    GPU_CALLS,
    LAYOUTS,
    RESNET50_SHAPES,
    Shape,
    time_contenders,
)
from abnkit.lab.common import results

MODEL_SHAPES = [(32, channels, side, side) for channels, side in RESNET50_SHAPES]
LARGE_SHAPES = [(8, 64, 512, 512), (16, 3, 1024, 2048)]
# Compiling takes seconds for each case, so that peer gets one large and one small shape.
COMPILED_SHAPES = [(32, 256, 56, 56), (32, 1024, 14, 14)]

_STREAMED_PASSES = 8  # 3 forward and 5 backward; a copy makes 2


def gpu_benchmark(
    device: torch.device,
    out: Path,
    model_shapes: Sequence[Shape] = MODEL_SHAPES,
    large_shapes: Sequence[Shape] = LARGE_SHAPES,
    compiled_shapes: Sequence[Shape] = COMPILED_SHAPES,
) -> dict[str, float | None]:
    """Writes every timing to `out`/gpu_speed.json, and returns the summary."""
    results.prepare_folder(out)
    rows: list[dict[str, Any]] = []
    for layout, dtype, shape in itertools.product(LAYOUTS, DTYPES, [*model_shapes, *large_shapes]):
        x = torch.empty(shape, device=device, dtype=DTYPES[dtype], memory_format=LAYOUTS[layout])
        peers = ["compile"] if shape in compiled_shapes and dtype == "float16" else []
        times = time_contenders(x.normal_(), peers, rounds=7, calls=GPU_CALLS)
        rows.append({"layout": layout, "dtype": dtype, "shape": shape, "bytes": x.nbytes, **times})

    def mean(ratios: list[float]) -> float | None:
        return statistics.geometric_mean(ratios) if ratios else None

    summary = {
        "speed over cuDNN + activation on ResNet-50's shapes (target 1.3)": mean(
            [row["stock"] / row["inplace"] for row in rows if row["shape"] in model_shapes]
        ),
        "share of copy bandwidth on tensors over 64 MiB (target 0.8)": mean(
            [_STREAMED_PASSES / 2 * r["copy"] / r["inplace"] for r in rows if r["bytes"] > 64 << 20]
        ),
        "speed over torch.compile": mean(
            [row["compile"] / row["inplace"] for row in rows if "compile" in row]
        ),
    }
    content = {"environment": results.environment(device), "summary": summary, "seconds": rows}
    results.write_json(out / "gpu_speed.json", "gpu_speed", content)
    return summary
