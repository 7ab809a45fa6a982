"""Only source that compiles to the running code is rewritten."""

import importlib.util

import pytest
import torch.nn.functional as F

import abnkit
from tests.rewrite.same import assert_same, fused, held, images, network, pair


@pytest.mark.filterwarnings("ignore:This converted model is saving little")
def test_function_without_source_is_right_and_recomputes():
    text = "def forward(self, x):\n return self.conv2(self.bn(self.conv(x)))"
    exec(compile(text, "<stdin>", "exec"), names := {})
    stock, converted = pair(network(names["forward"]))
    assert "its source is not available" in str(abnkit.summary(converted))
    assert_same(stock, converted)
    x = images(8, 4, 16, 16)
    assert held(stock, x) - held(converted, x) > 0.9 * x.nbytes


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.3", "0.5"), ("F.leaky_relu", "F.elu"), ("other=", "alpha="), ("  y = y", " y = y")],
)
def test_file_edited_after_import(tmp_path, old, new):
    text = (
        "import torch.nn.functional as F\n"
        "def forward(self, x):\n"
        " y = F.leaky_relu(self.bn(x), 0.3).mul(other=2)\n"
        " if self.training:\n"
        "  x = x * 2\n"
        "  y = y * 3\n"
        " return {'y': y + x}\n"
    )
    (path := tmp_path / "edited.py").write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace(old, new))
    stock, converted = pair(network(module.forward))
    assert "its source is not what runs" in str(abnkit.summary(converted))
    assert_same(stock, converted)


def test_private_names_super_and_asserts():
    class Child(type(network(lambda self, x: self.conv(x)))):
        __slope = 0.3

        def forward(self, x):
            assert x.dim() == 4, "images"
            return F.leaky_relu(self.bn(super().forward(x)), self.__slope)

    stock, converted = pair(Child())
    assert_same(stock, converted)
    assert fused(converted)["bn"] == "leaky_relu"
