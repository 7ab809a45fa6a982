"""Autocast on a CPU with CUDA's lists, against CUDA's own on tensors that have no memory."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import abnkit
from abnkit.precision import _private as private
from abnkit.precision.autocast_lists import cuda_rules, following_lists
from tests.precision.models import Apply

# Each takes a 16-bit and a float32 matrix. Indexing one would need a build with CUDA.
CALLS = {
    "mm": lambda h, f: h @ f,
    "mv": lambda h, f: f.mv(f.select(0, 0)),
    "einsum": lambda h, f: torch.einsum("ij,ij->ij", f, f),
    "prelu": lambda h, f: F.prelu(f, f.select(0, 0)),
    "exp": lambda h, f: h.exp(),
    "pow": lambda h, f: h**2,
    "rsqrt": lambda h, f: h.rsqrt(),
    "layer_norm": lambda h, f: F.layer_norm(h, (4,)),
    "group_norm": lambda h, f: F.group_norm(h, 2),
    "softmax": lambda h, f: h.softmax(0),
    "softmax with a dtype": lambda h, f: h.softmax(0, h.dtype),
    "sum": lambda h, f: h.sum(),
    "sum over a dimension": lambda h, f: h.sum(0, keepdim=True),
    "sum of integers": lambda h, f: h.long().sum(),
    "cumsum": lambda h, f: h.cumsum(0),
    "norm": lambda h, f: h.norm(),
    "mean": lambda h, f: h.mean(),
    "mse_loss": lambda h, f: F.mse_loss(h, h),
    "interpolate": lambda h, f: F.interpolate(h.view(1, 4, 4), scale_factor=2),
    "addcmul": lambda h, f: h.addcmul(h, f),
    "dot": lambda h, f: h.select(0, 0).dot(f.select(0, 0)),
    "dot in 16 bits": lambda h, f: h.select(0, 0).dot(h.select(0, 0)),
    "pad": lambda h, f: F.pad(h.view(1, 4, 4), (1, 1), "reflect"),
    "avg_pool3d": lambda h, f: F.avg_pool3d(h.view(1, 1, 4, 4), 1),
    "max_pool3d": lambda h, f: F.max_pool3d(h.view(1, 1, 4, 4), 1),
    "trace": lambda h, f: h.trace(),
    "float64": lambda h, f: f.double().exp(),
}


def dtype_of(call, *inputs):
    try:
        return call(*inputs).dtype
    except RuntimeError:  # the CPU's own lists let some ops meet two dtypes
        return None


def dtypes(device, dtype):
    h, f = (torch.ones(4, 4, device=device, dtype=each) for each in (dtype, torch.float32))
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_enabled(device, True)  # torch.autocast would want a real GPU
    try:
        return {name: dtype_of(call, h, f) for name, call in CALLS.items()}
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_have_the_dtypes_that_cuda_gives(dtype):
    with FakeTensorMode():
        cuda = dtypes("cuda", dtype)
    own = dtypes("cpu", dtype)
    with following_lists("cuda"), following_lists("cuda"):
        assert dtypes("cpu", dtype) == cuda != own and None not in cuda.values()
    assert dtypes("cpu", dtype) == own


def test_the_lists_hold_every_op_that_cuda_casts():
    def without_vendors(names):
        return {name for name in names if not any(x in name for x in ("cudnn", "mkldnn", "miopen"))}

    assert without_vendors(cuda_rules()) == without_vendors(private.autocast_ops("CUDA"))


def test_gradients_and_the_ops_inside_a_loss():
    x = torch.randn(4, 4).half().requires_grad_()
    with following_lists("cuda"), torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(x, torch.arange(4)) + x.exp().sum()
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x.sigmoid(), x.sigmoid())
    loss.backward()
    exact = x.detach().double().requires_grad_()
    (F.cross_entropy(exact, torch.arange(4)) + exact.exp().sum()).backward()
    assert loss.dtype == torch.float32 and torch.allclose(x.grad.double(), exact.grad, atol=1e-2)


@pytest.mark.parametrize(
    ("lists", "op", "said"), [("cpu", "aten.exp", "CPU's"), ("cuda", None, "CUDA's")]
)
def test_a_trace_with_cudas_lists_invents_no_overflow(lists, op, said):
    model = Apply(lambda x: (x @ x).exp())
    trace = abnkit.trace_precision(model, autocast_lists=lists)
    with trace as report, torch.autocast("cpu", torch.float16):
        model(torch.full((1, 1), 4.0))
    assert (report.first and report.first.op) == op
    assert report.autocast_lists == lists and said in str(report)


def test_unknown_lists():
    with pytest.raises(ValueError, match='"cpu" or "cuda"'):
        abnkit.trace_precision(Apply(abs), autocast_lists="gpu").__enter__()
