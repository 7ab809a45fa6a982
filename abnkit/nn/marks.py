"""Records in a state dict's metadata whether the signs of its weights matter.

`inplace_abn` stores weights whose sign it ignores, under the same keys as BatchNorm, so an
unmarked checkpoint with negative weights could be either.
"""

import warnings
from typing import Any

from torch import Tensor

FORMAT_VERSION = 1

# One `load_state_dict` hands the same list of errors to all its layers, which identifies it.
_last_warned_load: object = None


def mark(scale: str | None) -> dict[str, Any]:
    return {"abnkit_format": FORMAT_VERSION, "abnkit_scale": scale or "signed"}


def warn_if_signs_are_unclear(
    weight: object, key: str, metadata: dict[str, Any], load: object
) -> None:
    global _last_warned_load
    if load is _last_warned_load or metadata.get("abnkit_scale") == "signed":
        return
    if not isinstance(weight, Tensor) or weight.is_meta or not bool((weight < 0).any()):
        return
    _last_warned_load = load
    warnings.warn(
        f"This checkpoint has negative weights (first in {key!r}), and abnkit uses their signs, as "
        'nn.BatchNorm2d does. If it was trained with BatchNorm, pass scale="signed" to the layers. '
        'If it was trained with the inplace_abn package or with scale="abs", pass scale="abs", or '
        "the model will compute another function. Either silences this warning.",
        stacklevel=1,
    )
