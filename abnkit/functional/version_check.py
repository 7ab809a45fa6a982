"""Notices that a saved tensor was modified."""

from torch import Tensor

from abnkit import _torch_private as private


class VersionCheck:
    """Tells whether a tensor was modified in place, without keeping its memory alive.

    Saved-tensor hooks, and so checkpoints, turn autograd's own check off.
    """

    __slots__ = ("_alias", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()  # shares the counter, and keeps it below
        self._alias.data = tensor.new_empty(0)
        self._version = private.version(self._alias)

    def modified(self) -> bool:
        return private.version(self._alias) != self._version
