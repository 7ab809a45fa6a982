"""Makes the fields of a `Workload` the parameters of a study and the flags of a command."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Concatenate, TypeVar

from abnkit.lab.common.parameters import Parameter, checked_device, one_of, parameters_in
from abnkit.lab.models.building import ACTIVATIONS
from abnkit.lab.workload.arguments import Shape, batch_and_sample
from abnkit.lab.workload.description import (
    DEFAULT_BATCH,
    DEFAULT_RESOLUTION,
    STEREO,
    Workload,
    takes_batch,
)

Result = TypeVar("Result")


def _fields(synthetic: bool) -> dict[str, inspect.Parameter]:
    """Returns the fields that users set, with the names and defaults that sweeps store."""
    fields = dict(inspect.signature(Workload).parameters)
    del fields["synthetic"], fields["images" if synthetic else "input_scale"]
    fields["size"] = fields["size"].replace(name="resolution")
    fields["shape"] = fields["shape"].replace(annotation=Shape, default=())
    defaults = {"batch": DEFAULT_BATCH, "size": DEFAULT_RESOLUTION}
    for name, default in ({"model": STEREO} if synthetic else defaults).items():
        fields[name] = fields[name].replace(default=default)
    return {field.name: field.replace(kind=field.KEYWORD_ONLY) for field in fields.values()}


def workload_parameters(synthetic: bool) -> dict[str, Parameter]:
    return parameters_in(_fields(synthetic))


def workload_from(
    values: Mapping[str, Any], *, synthetic: bool, default_batch: int | None = None
) -> Workload:
    """Checks the values that a user gave. The shape or the inputs override `default_batch`."""
    parameters, device = workload_parameters(synthetic), str(values["device"]).lower()
    fields = {name: parameters[name].convert(v) for name, v in values.items() if name != "device"}
    # A synthetic workload is for precision studies, which need values and so a real device.
    fields["device"] = device if device == "meta" and not synthetic else checked_device(device)
    batch, fields["shape"] = batch_and_sample(
        fields.get("shape", ()), fields.get("batch"), lone_is_sample=not synthetic
    )
    fields["batch"] = batch or (default_batch if takes_batch(fields.get("inputs")) else None)
    fields["size"] = fields.pop("resolution", None)
    if ":" not in fields["model"]:
        fields["model"] = fields["model"].lower()
    if fields.get("activation") is not None:
        fields["activation"] = one_of("activation", fields["activation"], ACTIVATIONS)
    return Workload(**fields, synthetic=synthetic)


def takes_workload(
    *, synthetic: bool = False, without: Collection[str] = ()
) -> Callable[[Callable[Concatenate[Workload, ...], Result]], Callable[..., Result]]:
    """Replaces a study's first parameter, a `Workload`, by a keyword for each of its fields."""

    def decorate(study: Callable[..., Result]) -> Callable[..., Result]:
        fields = {name: field for name, field in _fields(synthetic).items() if name not in without}

        @functools.wraps(study)
        def run(**given: Any) -> Result:
            values = {name: given.pop(name, field.default) for name, field in fields.items()}
            batch = values["batch"]
            if batch == fields["batch"].default:  # a sweep passes the defaults too
                del values["batch"]
            return study(workload_from(values, synthetic=synthetic, default_batch=batch), **given)

        _, *own = inspect.signature(study).parameters.values()
        run.__signature__ = inspect.Signature([*fields.values(), *own])  # type: ignore[attr-defined]
        return run

    return decorate
