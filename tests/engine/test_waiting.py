"""A norm's output has no memory while it waits for an activation. No reader may notice."""

import copy
import ctypes
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import abnkit
from tests.rewrite.same import STRATEGIES, Parts, assert_close, fused, images, pair, step


class Peeking(Parts):
    """Calls `look` on the norm's output, or on its sum with a residual, before the activation."""

    look, adds, in_place = None, False, False

    def forward(self, x):
        y = self.bn(self.conv(x))
        y = y + x if self.adds else y
        seen = None if self.look is None else self.look(y)
        return self.conv2(F.relu(y, self.in_place)), seen


def has_memory(y):
    """Asks without a barrier, as an extension that only reads would."""
    storage = ctypes.c_void_p(torch._C.TensorBase.untyped_storage(y)._cdata)
    words = ctypes.cast(storage, ctypes.POINTER(ctypes.c_void_p))
    return words[2] is not None  # after the virtual table and the counts of references


def warmed_up(**attributes):
    """Returns a stock and a converted model, after a step in which nothing looked."""
    models, x = pair(Peeking(), **attributes.pop("settings", {})), images()
    for model in models:
        vars(model).update(attributes)
        step(model, x)
    return models


def saved_as_it_is(y):
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).detach()


def on_another_thread(read):
    def look(y):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(read, y).result()

    return look


def by_pointer(y):
    values = (ctypes.c_double * y.numel()).from_address(y.data_ptr())
    return torch.tensor(list(values), dtype=y.dtype)


def through_its_storage(y):
    return torch.empty(0, dtype=y.dtype).set_(y.untyped_storage()).clone()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


READS = {
    "op": lambda y: y * 2,
    "view": lambda y: y[1].clone(),
    "alias": lambda y: y[...].sin(),
    "data": lambda y: y.data.clone(),
    "tolist": lambda y: torch.tensor(y.tolist(), dtype=y.dtype),
    "repr": lambda y: torch.tensor(float(len(repr(y.data)))),
    "numpy": lambda y: torch.tensor(np.array(y.data.numpy())),
    "dlpack": lambda y: torch.from_dlpack(torch.to_dlpack(y.data)).clone(),
    "pointer": by_pointer,
    "storage": through_its_storage,
    "deepcopy": lambda y: copy.deepcopy(y.data),
    "pickle": lambda y: pickle.loads(pickle.dumps(y.data)),
    "save": saved_as_it_is,
    "shared memory": lambda y: y.data.share_memory_().clone(),
    "lazy clone": lambda y: y._lazy_clone() * 1,
    "function": Doubling.apply,
    "vmap": torch.vmap(torch.sin),
    "grad": torch.func.grad(lambda y: y.sin().sum()),
    "wrapper": lambda y: (TwoTensor(y.data, y.data) * 2).a,
    "thread": on_another_thread(lambda y: y * 2),
    "alias on a thread": lambda y: on_another_thread(torch.clone)(y[...]),
    "data on a thread": lambda y: on_another_thread(torch.clone)(y.data),
    "pointer on a thread": on_another_thread(by_pointer),
}


@pytest.mark.parametrize("adds", [False, True])
def test_it_waits_from_the_second_step_on(best, adds):
    model, seen = pair(Peeking())[1], []
    model.adds, model.look = adds, lambda y: seen.append(has_memory(y))
    for _ in range(3):
        step(model, images())
    assert seen == [True, False, False]
    assert fused(model)["bn"] == "add " * adds + "relu"


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("settings", [{}, {"strategy": "inplace"}, {"budget": "min"}], ids=str)
def test_every_way_to_read_it(best, read, adds, settings):
    models = warmed_up(adds=adds, settings=settings)
    for model in models:
        model.look = READS[read]
    for x in (images(), images()):
        assert_close(*(step(model, x) for model in models))


class Edge(torch.autograd.Function):
    """Like an extension that reads by a const pointer, it runs no op on its input."""

    @staticmethod
    def forward(ctx, y):
        return torch.zeros(())

    @staticmethod
    def backward(ctx, grad):
        return None


@pytest.mark.parametrize(
    "extension", [by_pointer, torch.empty_like, lambda y: torch.empty(3), Edge.apply]
)
def test_it_never_waits_where_an_extension_may_have_read_it_in_the_first_step(best, extension):
    model, seen = pair(Peeking())[1], []
    model.look = extension
    model(images())
    model.look = lambda y: seen.append(has_memory(y))
    for _ in range(2):
        step(model, images())
    assert seen == [True, True]


def hook(y):
    y.register_hook(lambda grad: grad * 3)


def node_hook(y):
    y.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("look", [hook, node_hook, lambda y: y])
def test_an_absorbed_tensor_may_be_hooked_or_returned(best, look, adds, in_place, strategy):
    models = warmed_up(adds=adds, in_place=in_place, settings={"strategy": strategy})
    for model in models:
        model.look = look
    x = images()
    assert_close(*(step(model, x) for model in models))
    assert fused(models[1])["bn"] == "add " * adds + "relu"


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU(), nn.PReLU(4)], ids=str)
def test_the_gradient_of_an_absorbed_tensor_even_before_forward_ends(best, activation, bits):
    class Inspecting(Parts):
        def forward(self, x):
            y = self.bn(self.conv(x))
            y.retain_grad()
            self.kept, z = y, self.act(total := y + x)
            slopes = torch.autograd.grad(z.sin().sum(), [y, total], create_graph=True)
            return z * slopes[0] + slopes[1]

    model = Inspecting()
    model.act = activation
    models = pair(model, bits=bits)
    for x in (images(), images()):
        assert_close(*((step(model, x), model.kept.grad) for model in models))


@pytest.mark.parametrize("operand", ["input", "residual"])
@pytest.mark.parametrize("write", [lambda t: t.mul_(2), lambda t: t.data.numpy().fill(1)])
def test_a_write_to_an_operand_while_it_waits(best, operand, write):
    class Scribbling(Parts):
        writes = False

        def forward(self, x):
            tensors = {"input": self.conv(x), "residual": x * 2}
            y = self.bn(tensors["input"]) + tensors["residual"]
            if self.writes:
                write(tensors[operand])
            return F.relu(y)

    models, x = pair(Scribbling()), images()
    for writes in (False, True):
        for model in models:
            model.writes = writes
        assert_close(*(step(model, x, backward=operand == "residual") for model in models))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"strategy": "inplace"}, {"bits": 8}], ids=str)
def test_a_step_that_waits_gives_the_bits_of_one_that_does_not(native, dtype, settings):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU(inplace=True), nn.GroupNorm(2, 4))
    model = abnkit.convert(model.append(nn.SiLU()).append(nn.Tanh()), **settings).to(dtype)
    x = images().to(dtype)
    first, second = (step(model, x) for _ in range(2))
    del first["buffers"], second["buffers"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
