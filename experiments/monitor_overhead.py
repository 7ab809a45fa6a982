"""Times a run with and without abnkit.monitor_precision, in turns on one model."""

import argparse
import statistics
import sys
import time
from functools import partial

import torch
from trace_overhead import CASES

import abnkit
from abnkit.cli.arguments import add_device_and_out, positive
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import seconds
from abnkit.lab.workload.methods import apply_method
from abnkit.lab.workload.parameters import workload_from
from abnkit.memory.step import OPTIMIZERS
from abnkit.precision.monitor.monitoring import QUICK_STEP, STEPS_ON_ALERT
from abnkit.reports import Row
from abnkit.reports.report import text_table

DEFAULT_EVERY = 100
TIMED = 3  # Each round takes the median of so many steps of each kind.


def trainer(case: str, scaled: bool, device: torch.device):
    name, shape, method, optimizer_name = CASES[case]
    torch.manual_seed(0)
    step = workload_from({"model": name, "device": device, "shape": shape}, synthetic=True).stock
    model = apply_method(step.model, method)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device.type, 64, enabled=scaled)

    def train() -> None:
        # A CPU's 16-bit kernels are slow, and would hide the monitor's cost.
        with torch.autocast(device.type, torch.float16, scaled and device.type == "cuda"):
            loss = step.loss(step.output())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    def processor_seconds() -> float:
        """Unlike the time on the clock, this does not count other programs' work."""
        start = time.process_time()
        train()
        return time.process_time() - start

    on_cpu = device.type == "cpu"
    return model, optimizer, processor_seconds if on_cpu else partial(seconds, train, device)


def measure(case: str, scaled: bool, rounds: int, device: torch.device) -> Row:
    """One model runs both ways, since two copies differ in speed by more than the monitor costs."""
    model, optimizer, timed = trainer(case, scaled, device)

    def median_step() -> float:
        return statistics.median(timed() for _ in range(TIMED))

    # Quick steps reach their steady cost only after the first steps, which record their loss.
    every = max(STEPS_ON_ALERT if median_step() < QUICK_STEP else 0, 2 * TIMED + 1)
    figures = []
    for _ in range(rounds):
        with abnkit.monitor_precision(model, optimizer, every=every) as report:
            first = [timed() for _ in range(every)][-TIMED:]
            with_sample = timed()
            median_step()  # The first steps after a sample find the caches cold.
            ordinary = median_step()
        plain = median_step()
        monitored = statistics.median(first), ordinary, with_sample
        figures.append((plain, *(seconds / plain for seconds in monitored)))
        assert report.rows() and not (report.remarks or report.non_finite_steps)
    plain, recorded, usual, sample = map(statistics.median, zip(*figures, strict=True))
    return {
        "case": case,
        "scaler": scaled,
        "plain_seconds": plain,
        "step_that_records_its_loss": recorded,
        "ordinary_step": usual,
        "sampled_step": sample,
        "whole_run": usual + (sample - usual) / DEFAULT_EVERY,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--no-scaler", action="store_true", help="it then reads the gradients")
    add_device_and_out(parser)
    options = parser.parse_args()

    results.prepare_folder(options.out)
    settings = (not options.no_scaler, options.rounds, options.device)
    rows = [measure(case, *settings) for case in options.cases]
    path = options.out / "monitor_overhead.json"
    record = {"environment": results.environment(options.device), "rounds": options.rounds}
    results.write_json(path, "monitor_overhead", record | {"rows": rows})
    print(path, text_table(rows), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
