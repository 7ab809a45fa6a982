"""Rewrites a checkpoint from `|weight| + eps` to signed weights."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from abnkit.functional.call import absolute_scale
from abnkit.nn import ABN, marks


def to_signed(model: nn.Module, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Returns a copy of an `inplace_abn` checkpoint with which signed layers give the same outputs.

    `model`, before or after its migration, says which weights belong to in-place layers, and
    their eps. Neither argument is changed. Rewritten 16-bit weights become float32, since eps
    would be rounded away. Weights that abnkit has marked as signed already are left alone.
    """
    layers = dict(model.named_modules(remove_duplicate=False))
    if not any(map(_took_absolute_value, layers.values())):
        raise ValueError(
            "to_signed: the model has no InPlaceABN or InPlaceABNSync, so it cannot say which "
            "weights to rewrite. Pass a model with those layers where the checkpoint had them"
        )
    result = OrderedDict(state_dict)
    metadata = copy.deepcopy(getattr(state_dict, "_metadata", OrderedDict()))
    for name, layer in layers.items():
        absolute = _took_absolute_value(layer)
        if not (absolute or isinstance(layer, ABN)) or layer.weight is None:
            continue
        facts = metadata.setdefault(name, {})
        key = f"{name}.weight" if name else "weight"
        if absolute and facts.get("abnkit_scale") != "signed":
            if key not in result:
                raise ValueError(
                    f"to_signed: the checkpoint has no {key!r}. Its keys must be the model's; "
                    "take off any prefix such as 'module.' first"
                )
            eps: Any = layer.eps
            result[key] = absolute_scale(result[key].detach(), eps)
        facts.update(marks.mark("signed"))
    vars(result)["_metadata"] = metadata
    return result


def _took_absolute_value(layer: nn.Module) -> bool:
    # Names cover inplace_abn's own classes, and wrappers such as timm's InplaceAbn.
    names = {kind.__name__.lower() for kind in type(layer).__mro__}
    in_place = bool(names & {"inplaceabn", "inplaceabnsync"}) and hasattr(layer, "eps")
    return in_place or (isinstance(layer, ABN) and layer.scale == "abs")
