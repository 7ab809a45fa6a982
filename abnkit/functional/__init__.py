"""Provides the layers as functions."""

from abnkit.functional.api import abn, inplace_abn
from abnkit.functional.groups import group_norm_act, instance_norm_act

__all__ = ["abn", "group_norm_act", "inplace_abn", "instance_norm_act"]
