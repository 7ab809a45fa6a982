"""Lists the benchmarks that `abnkit bench --only NAME` can run."""

from abnkit.lab.bench import host, layers, libraries, steps
from abnkit.lab.bench.runner import BenchPart

PARTS = {
    "layers": BenchPart("BatchNorm and activation, forward plus backward", layers.batch_norm_cases),
    "steps": BenchPart("Training steps in float32", steps.float32_cases),
    "card": BenchPart("Training steps under bfloat16 autocast", steps.autocast_cases),
    "host": BenchPart("The host's time for a step with negligible arithmetic", host.host_cases, 10),
    "budget": BenchPart("Forward and backward in float32, within a budget", libraries.cases),
    "group-norms": BenchPart("GroupNorm and SiLU, forward plus backward", layers.group_norm_cases),
    "scatter": BenchPart("abnkit.scatter beside Tensor.scatter_reduce", layers.scatter_cases),
    "sync": BenchPart("Synchronised BatchNorm, on the slowest rank", layers.sync_cases),
    "bandwidth": BenchPart("InPlaceABN beside cuDNN and a plain copy", layers.bandwidth_cases),
}
