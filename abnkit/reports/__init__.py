"""Holds the tables and figure styles that every report shares."""

from abnkit.remat.sizes import byte_unit, format_bytes
from abnkit.reports.report import Report, Row

__all__ = ["Report", "Row", "byte_unit", "format_bytes"]
