"""Replaces `inplace_abn.group`."""

from abnkit.sync import active_group, set_active_group

__all__ = ["active_group", "set_active_group"]
