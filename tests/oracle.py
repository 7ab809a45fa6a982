"""Float64 `F.batch_norm` plus the activation, and a harness that holds a layer to it."""

import torch
import torch.nn.functional as F

from abnkit import InPlaceABN, InPlaceABNSync

# Relative L2 error allowed in the output and in the gradients.
TOLERANCES = {
    torch.float64: (1e-12, 1e-10),
    torch.float32: (1e-5, 1e-4),
    torch.float16: (2e-3, 1e-2),
    torch.bfloat16: (1e-2, 3e-2),
}
DTYPES = list(TOLERANCES)
HALVES = [torch.float16, torch.bfloat16]
LAYOUTS = ["planar", "interleaved"]
INVERTIBLE = ["identity", "leaky_relu", "elu"]
ACTIVATIONS = [*INVERTIBLE, "relu", "relu6", "silu", "gelu", "hardswish", "mish"]
KINKS = {"leaky_relu": [0], "elu": [0], "relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}


class OverwritingABN(InPlaceABN):
    """The harder case of an `InPlaceABN`, for tests that take a layer's class."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, inplace=True, **options)


class OverwritingABNSync(InPlaceABNSync):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, inplace=True, **options)


def activate(y, name, param=None):
    if name == "identity":
        return y
    return getattr(F, name)(y) if param is None else getattr(F, name)(y, param)


def exact(tensor):
    return None if tensor is None else tensor.detach().to("cpu", torch.float64, copy=True)


def error(value, truth):
    difference = (exact(value) - exact(truth)).norm()
    return 0.0 if difference == 0 else float(difference / exact(truth).norm())


def assert_close(value, truth, tolerance, what="value"):
    assert value.shape == truth.shape, what
    assert error(value, truth) <= tolerance, f"{what} is off by {error(value, truth):.2e}"


def in_layout(x, layout):
    """A tensor that is no view, so that it can be overwritten."""
    if layout == "interleaved":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.clone(
        memory_format=torch.preserve_format if layout == "interleaved" else torch.contiguous_format
    )


def sample(shape, dtype=torch.float32, layout="planar", mean=0.0, std=1.0):
    """Drawn on the CPU, so that a GPU is tested on the same numbers."""
    values = torch.randn(shape, dtype=torch.float64, device="cpu") * std + mean
    return in_layout(values.to(torch.get_default_device(), dtype), layout)


def _uniform(tensor, low, high):
    return tensor.copy_(torch.empty_like(tensor, device="cpu").uniform_(low, high))


def randomise(layer):
    """Parameters of both signs and running statistics that are not the identity."""
    with torch.no_grad():
        if layer.affine:
            _uniform(layer.weight, 0.5, 1.5)[::3] *= -1
            _uniform(layer.bias, -0.5, 0.5)
        if layer.track_running_stats:
            _uniform(layer.running_mean, -0.5, 0.5)
            _uniform(layer.running_var, 0.5, 2)
    return layer


class Oracle:
    """What `layer`, in its present state, should compute for `x`."""

    def __init__(self, layer, x, residual=None):
        given = {"x": x, "residual": residual, "weight": layer.weight, "bias": layer.bias}
        self.inputs = {k: exact(v).requires_grad_() for k, v in given.items() if v is not None}
        self.mean, self.var = exact(layer.running_mean), exact(layer.running_var)
        weight = self.inputs.get("weight")
        if layer.scale == "abs":
            weight = weight.abs() + layer.eps
        y = F.batch_norm(
            self.inputs["x"].contiguous(),
            *(self.mean, self.var, weight, self.inputs.get("bias")),
            *(layer.training or self.mean is None, layer.momentum, layer.eps),
        )
        y = y + self.inputs.get("residual", 0)
        self.out = activate(y, layer.activation, layer.activation_param)
        self.smooth = torch.ones_like(y.detach(), dtype=torch.bool)
        for kink in KINKS.get(layer.activation, []):
            self.smooth &= ((y - kink).abs() > 1e-4) | (y == 0)

    def cotangent(self, like):
        """Random, but 0 right beside a kink, where either slope would do."""
        return (
            torch.empty_like(like)
            .copy_(torch.randn(like.shape, device="cpu") * self.smooth)
            .detach()
        )

    def gradients(self, grad):
        values = torch.autograd.grad(self.out, list(self.inputs.values()), exact(grad))
        return dict(zip(self.inputs, values, strict=True))


def check_layer(layer, x, residual=None, *, call=None, grad=None):
    """Runs forward and backward, and holds every result to the oracle. Returns the output.

    `call(x, residual)` replaces the usual call on a copy of x, as a convolution would give.
    """
    oracle = Oracle(layer, x, residual)
    given = {"x": x, "residual": residual}
    inputs = {k: v.detach().requires_grad_() for k, v in given.items() if v is not None}
    call = call or (lambda x, residual: layer(x.clone(), residual))
    out = call(inputs["x"], inputs.get("residual"))
    inputs |= dict(layer.named_parameters())

    output_tolerance, gradient_tolerance = TOLERANCES[x.dtype]
    assert out.dtype == x.dtype
    assert_close(out, oracle.out, output_tolerance, "output")
    grad = oracle.cotangent(out) if grad is None else grad(oracle.cotangent(out))
    untouched = grad.clone()
    for tensor in inputs.values():
        tensor.grad = None
    out.backward(grad)
    assert torch.equal(grad, untouched)
    for name, truth in oracle.gradients(grad).items():
        tolerance = max(gradient_tolerance, TOLERANCES[inputs[name].dtype][1])
        assert_close(inputs[name].grad, truth, tolerance, f"gradient of {name}")
    if oracle.mean is not None:
        assert_close(layer.running_mean, oracle.mean, 1e-5, "running_mean")
        assert_close(layer.running_var, oracle.var, 1e-5, "running_var")
    return out


def kept_channels(out):
    slots = out.grad_fn.metadata.get("slots")
    slots = out.grad_fn.saved_tensors[-1] if slots is None else slots
    return (slots >= 0).nonzero().flatten().tolist()


def room_for_kept_channels(out):
    if "slots" not in (seen := out.grad_fn.metadata):
        return out.grad_fn.saved_tensors[-2].size(1)
    return len(kept_channels(out)) if seen["capacity"] is None else seen["capacity"]
