"""Notices that a saved tensor was modified."""

from torch import Tensor

from abnkit import _torch_private as private


class VersionCheck:
    """Tells whether a tensor was modified in place, without keeping its memory alive.

    Saved-tensor hooks, and so checkpoints, turn autograd's own check off.
    """

    __slots__ = ("_version", "alias")

    def __init__(self, tensor: Tensor, witness: Tensor | None = None) -> None:
        """A `witness` is an empty tensor that already shares the version counter."""
        if witness is None:
            witness = tensor.detach()  # shares the counter, and keeps it below
            witness.data = tensor.new_empty(0)
        self.alias, self._version = witness, private.version(witness)

    def modified(self) -> bool:
        return private.version(self.alias) != self._version
