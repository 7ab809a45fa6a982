"""Measures the memory of any PyTorch model."""

from abnkit.memory.planning import Frontier, plan_memory
from abnkit.memory.profiling import profile_memory
from abnkit.memory.report import MemoryReport

__all__ = ["Frontier", "MemoryReport", "plan_memory", "profile_memory"]
