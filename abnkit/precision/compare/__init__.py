"""Compares a step in a narrow format with the same step in float32."""
