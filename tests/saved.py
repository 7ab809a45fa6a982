"""Counts the bytes that autograd holds for backward."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def bytes_held(model: nn.Module, run: Callable[[], object]) -> int:
    """Returns the bytes that `run` saves for backward, without parameters and buffers."""
    own = {id(tensor.untyped_storage()) for tensor in (*model.parameters(), *model.buffers())}
    # The keys are ids, because a storage on the meta device has no address.
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for key, storage in storages.items() if key not in own)
