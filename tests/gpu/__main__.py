"""Tests the CUDA kernels and the engine on this GPU. Run `python -m tests.gpu` in a checkout.

It needs only torch, ninja, numpy and pytest, and writes a results file that names the GPU.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import abnkit
from abnkit.jit import toolchain
from abnkit.jit.toolkit import USUAL_HOME, find_toolkit
from abnkit.lab.common import results
from abnkit.remat import engine
from tests.processes import ROOT

PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
# Only these import nothing optional.
FOLDERS = [
    f"tests/{name}" for name in ("gpu", "nn", "groups", "ops", "engine", "remat", "functional")
] + ["tests/sync/test_nccl.py"]
# The checks at first use cover every dtype, layout, plan and reduction, on small tensors.
SMALL_CASES = """
import abnkit, torch
from abnkit.ops.groups import FAMILY
from abnkit.ops import scatter
assert abnkit.backend("cuda") == "cuda"
assert scatter.FAMILY.on(torch.device("cuda", 0)).scatter.namespace == "abnkit_cuda"
assert FAMILY.on(torch.device("cuda", 0)).forward.namespace == "abnkit_cuda"
"""


def stage(command, seconds, **variables):
    """Runs a command, shows its output, and returns what the results file says of it."""
    print("\n$", *command, flush=True)
    started = time.monotonic()
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "ABNKIT_BACKEND": "native", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds, **pipes)
        outcome, output = "passed" if done.returncode == 0 else "failed", done.stdout
    except subprocess.TimeoutExpired as error:
        outcome, output = "timed out", error.stdout or b""
    text = output.decode(errors="replace")
    print(text, flush=True)
    summary = text.strip().rpartition("\n")[2]
    return {"outcome": outcome, "seconds": round(time.monotonic() - started), "summary": summary}


def sanitizer_stages():
    homes = os.environ.get("CUDA_HOME", USUAL_HOME), find_toolkit().home  # a wheel's has none
    path = os.pathsep.join([toolchain.search_path(), *(f"{home}/bin" for home in homes)])
    program = shutil.which("compute-sanitizer", path=path)
    for tool in ("memcheck", "racecheck", "synccheck"):
        if program is None:
            yield tool, {"outcome": "skipped", "summary": "compute-sanitizer is not installed"}
            continue
        command = [program, f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=abnkit"]
        # Without the caching allocator, each tensor's end is the end of an allocation.
        command += [sys.executable, "-c", SMALL_CASES]
        yield tool, stage(command, 120, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def benchmark_stage(command, seconds):
    """Runs a command that takes `--out DIR`, and adds the JSON file that it writes there."""
    with tempfile.TemporaryDirectory() as folder:
        record = stage([sys.executable, *command, "--out", folder], seconds)
        for path in Path(folder).glob("*.json"):
            record["results"] = json.loads(path.read_text())
    return record


def stages(wanted):
    if "tests" in wanted:
        yield "tests", stage([*PYTEST, *FOLDERS], 540)
    if "sanitizer" in wanted:
        yield from sanitizer_stages()
    if "benchmark" in wanted:
        part = ["-m", "tests.gpu.benchmark"]
        yield "benchmark", benchmark_stage([*part, "bandwidth"], 240)
        yield "scatter speed", benchmark_stage([*part, "scatter"], 90)
        ranks = f"--nproc-per-node={min(torch.cuda.device_count(), 8)}"
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", ranks]
        yield "sync benchmark", benchmark_stage([*launch, *part, "sync"], 90)


def main():
    names = ["tests", "sanitizer", "benchmark"]
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--out", type=Path, default=ROOT / "experiments" / "results", metavar="DIR")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that this torch can use.")
    if abnkit.backend("cuda") != "cuda":
        sys.exit("The CUDA kernels are not in use; the warning above says why.")
    if not engine.load():  # here, so that its build does not count against a stage's time
        sys.exit(f"The engine could not be built: {engine.failure}")

    results.prepare_folder(options.out)
    record = {"environment": results.environment(torch.device("cuda", 0)), "stages": {}}
    card = re.sub(r"\W+", "-", record["environment"]["device"]).lower()
    path = options.out / f"gpu-{card}.json"
    for name, outcome in stages(options.only):
        record["stages"][name] = outcome
        results.write_json(path, "gpu", record)  # after each, in case the machine's time runs out
    for name, outcome in record["stages"].items():
        print(f"{name:<16}{outcome['outcome']:<11}{outcome['summary']}")
    print("Wrote", path)
    return int(any(s["outcome"] in ("failed", "timed out") for s in record["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
