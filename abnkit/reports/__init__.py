"""Holds the tables and figure styles that every report shares."""

from abnkit.reports.report import Report, Row, format_bytes

__all__ = ["Report", "Row", "format_bytes"]
