"""Fails when PyTorch changes something that abnkit/remat/_private.py relies on.

test_compiled.py covers its hold on Inductor, and tests/sync/test_budget.py that on FSDP.
"""

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from abnkit.remat import _private as private
from abnkit.remat.playback import replaying
from tests.remat.networks import Census


def test_plain_storage():
    x = torch.ones(2, 2)
    assert private.plain_storage(x[1]) is x.untyped_storage()
    others = x.to_sparse(), TwoTensor(x, x), torch._efficientzerotensor(2)
    assert [*map(private.plain_storage, others)] == [None] * 3


def test_tensors_on_a_storage_are_counted():
    x = torch.ones(2)
    storage, view = x.untyped_storage(), x[1:]
    assert private.count_tensors_on(storage) == 2
    del x, view
    assert private.count_tensors_on(storage) == 0


def test_nodes_are_numbered_as_they_are_made():
    x, number = torch.ones(2, requires_grad=True), private.next_node_number()
    assert x.sin().grad_fn._sequence_nr() == number == private.next_node_number() - 1


def test_modes_are_switched_off():
    class Failing(BaseTorchFunctionMode):
        def __torch_function__(self, *_):
            raise AssertionError

    x = torch.ones(2)
    with Census(0) as census, Failing(), private.no_function_modes(), private.no_dispatch_modes():
        x.sin()
    assert not census.ops


def test_a_replay_has_neither_autocast_nor_a_graph():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        with replaying():
            inside = x @ x
        outside = x @ x
    assert (inside.dtype, inside.requires_grad) == (torch.float32, False)
    assert (outside.dtype, outside.requires_grad) == (torch.bfloat16, True)


def test_ops_have_schemas_and_can_be_called_directly():
    op = torch.ops.aten.neg.default
    assert private.schema_of(op).name == "aten::neg"
    assert private.schema_of(torch.ops.higher_order.cond) is None
    assert private.direct(op)(torch.ones(())) == -1


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="in these words"):
        private.assert_on_device(torch.tensor(False), "in these words")


def test_runs_while_tracing_is_assume_constant_result():
    ours = private.runs_while_tracing(lambda: None)
    assert vars(ours) == vars(torch.compiler.assume_constant_result(lambda: None))


@pytest.mark.gpu
def test_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream(torch.device("cuda", 0)) == stream.cuda_stream
