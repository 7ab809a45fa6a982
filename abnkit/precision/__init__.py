"""Trains any PyTorch model in mixed precision, and finds where 16 bits fail in it."""

from abnkit.precision.compare.comparing import compare_precision
from abnkit.precision.monitor.monitoring import monitor_precision
from abnkit.precision.policy import Policy
from abnkit.precision.regions import keep_float32
from abnkit.precision.stepper import Stepper
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.forecast import LayerRange
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.tracing import trace_precision

__all__ = [
    "Finding",
    "LayerRange",
    "Policy",
    "PrecisionReport",
    "Stepper",
    "compare_precision",
    "keep_float32",
    "monitor_precision",
    "trace_precision",
]
