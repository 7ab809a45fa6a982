"""Writes small random models: norms, additions, views, writes, aliases, control flow, helpers."""

import random
import runpy

from torch import nn

HEAD = """
import contextlib
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tests.rewrite.same import Block, Parts, conv

def add_and_activate(self, y, skip):
    y = self.bn2(y)
    y += skip
    return self.leaky(y)

def drop_first(unused, y):
    return y

def tiles(y):
    buffer = torch.empty_like(y)
    for scale in (1, -2):
        yield buffer.copy_(y * scale)

@contextlib.contextmanager
def forgiving():
    try:
        yield
    except IndexError:
        pass

class Scale:
    def __init__(self, norm):
        self.norm = norm
    def __mul__(self, y):
        return y * self.norm.running_var.clone().view(1, -1, 1, 1)
    def __getitem__(self, y):
        return y.mul_(0.5)

class Program(Parts):
    def __init__(self):
        super().__init__()
        self.block, self.scale = Block(), Scale(self.bn)
        self.unit = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ELU(inplace=True))
        self.chain = nn.ModuleList([conv(), nn.BatchNorm2d(4), nn.ReLU()])
        self.plain, self.flag = [self.conv2, self.bn2], True
        self.position = nn.Parameter(torch.randn(2, 4, 3, 3))

    @property
    def spread(self):
        return self.bn.running_var.sqrt().view(1, -1, 1, 1)

    def head(self, y):
        return self.bn(self.conv(y))
"""
START = [
    "kept, a, b, c = [x * 2], x, x.sin(), x.cos()",
    "table, mean = {'skip': x + 1}, self.bn.running_mean.view(1, -1, 1, 1)",
]
NORMS = [
    *["{0} = self.bn(self.conv({1}))", "{0} = self.bn2(self.conv2({1}))"] * 3,
    "{0} = self.conv({1}); {0} = self.bn({0})",
    "{0} = self.bn({1})",
    "{0} = self.head({1})",
    "{0} = self.unit({1})",
    "{0} = self.unit[:2]({1})",
    "{0} = self.block({1})",
    "{0} = self.relu(self.bn(self.conv({1})) + {2})",
    "{0} = F.silu(self.bn2(self.conv2({1})) + kept[0])",
    "{0} = self.leaky(table['skip'] + self.bn(self.conv({1})))",
    "{0} = F.relu(self.bn2(self.conv2({1})) + self.position)",
    "{0} = add_and_activate(self, {1}, {2})",
    "{0} = drop_first(self.bn({1}), {2})",
    "for layer in self.chain: {0} = layer({0})",
    "for layer in self.plain: {0} = layer({0})",
    "for i, layer in enumerate(self.chain): {0} = layer({0}); kept += [{0} * i] * (i == 2)",
    "for tile in tiles({1}.detach()): {0} = self.bn(tile).detach() + {0}",
    "{0} = sum([self.bn(y) for y in ({1}, {2})])",
]
FUSABLE = ["{0} = self.leaky({0})", "{0} = F.elu({0})", "{0} += {1}", "{0} = {1} + {2}"]
FUSABLE += ["{0} = self.relu({1})", "{0} = {0}.add_({1}).relu()", "{0} = F.gelu({0})"]
OTHERS = [
    # aliases, views and containers
    *["{0} = {1}", "{0}, {1} = {1}, {0}", "kept.append({0})", "kept[0] = {0}", "{0} = kept[-1]"],
    *["table['skip'] = {0}", "{0} = {1}.transpose(2, 3)", "{0} = {1}[:, :, :1].expand_as({1})"],
    *["{0} = {1}.contiguous(memory_format=torch.channels_last)", "self.last = {0}.detach()"],
    *["{0} = {1}.view(2, -1).view_as({1})", "{0} = {1} if self.training else F.silu({2})"],
    *[
        "{0} = self.conv({1})",
        "{0} = self.unit[0]({1})",
        "{0} = self.chain[1]({1})",
        "{0} = (t := {1}) * t.sigmoid()",
    ],
    "{0} = F.conv2d({1}, self.conv2.weight, padding=1)",
    "{0} = checkpoint(torch.tanh, {1}, use_reentrant=False)",
    # writes
    *["{0}.mul_(0.5)", "{0} *= 0.5", "self.leaky({0})", "{0}[:, 1] = 0.5", "kept[0] += {0}"],
    *["table['skip'].mul_(2)", "{0} = self.scale[{1}]", "(lambda: kept[0].add_(1))()"],
    "with torch.no_grad(): torch.cat([{1}[:, 2:] * 1, {1}[:, :2] * 1], 1, out=table['skip'])",
    # writes that autograd does not see
    "t = self.bn(self.conv({1})); t.data[:, 0].zero_(); {0} = self.conv2(t)",
    "t = self.relu(self.bn2({1} * 1)); t.detach().numpy()[:, 1] = 0.3; {0} = self.conv(t)",
    "t = self.unit({1}); {0} = self.conv(t); t.data.mul_(-0.5)",
    "t = [{2} * 3]; {0} = F.relu(self.bn({1} * 1) + t[0]); t[0].data.neg_()",
    # reads of buffers
    *["{0} = {1} * self.spread", "{0} = {1} - mean * 2", "{0} = self.scale * {1}"],
    "{0} = {1} + getattr(self.bn2, 'running_var').sum()",
    "{0} = {1} / (1 + self.bn.num_batches_tracked)",
    "{0} = {1} * float(self.unit[1].running_var[0])",
    "with forgiving(): {0} = F.relu({0})[9]",
]
HEADERS = ["if self.training:", "if self.flag:", "if a.sum() > 0:", "for _ in range(2):"]
HEADERS += ["with contextlib.nullcontext():", "with forgiving():", "try:"]


def _lines(dice, count, depth, in_loop=False):
    indent = "    " * depth
    for _ in range(count):
        if depth < 4 and dice.random() < 0.15:
            yield indent + (header := dice.choice(HEADERS))
            yield from _lines(dice, 3, depth + 1, in_loop or header.startswith("for"))
            if in_loop and header.startswith("if"):
                yield indent + "    " + dice.choice(["break", "continue", "pass"])
            if header == "try:":
                yield indent + "finally: pass"
        else:
            statements = dice.choices([NORMS, FUSABLE, OTHERS], [4, 3, 3])[0]
            yield indent + dice.choice(statements).format(*dice.choices("aabc", k=3))


def _method(dice, name, length):
    yield f"    def {name}(self, x):"
    yield from ("        " + line for line in START)
    yield from _lines(dice, length, 2)
    yield f"        return {', '.join(dice.sample('abc', 2))}, kept"


def program(seed, folder):
    """A model with a random `forward`, and a shorter random method `other`."""
    dice = random.Random(seed)
    lines = [*_method(dice, "forward", 6), *_method(dice, "other", 2)]
    (path := folder / f"program{seed}.py").write_text(HEAD + "\n" + "\n".join(lines))
    return runpy.run_path(path, run_name=path.stem)["Program"]()


def with_other_norms(model, seed):
    """Makes most BatchNorms group or instance norms, and some leaky ReLUs PReLUs."""
    dice = random.Random(seed)
    for name, module in list(model.named_modules()):
        if dice.random() < 0.2:
            continue
        if isinstance(module, nn.LeakyReLU) and dice.random() < 0.5:
            other = nn.PReLU(dice.choice([1, 4]), init=dice.choice([-0.5, 0.3]))
        elif not isinstance(module, nn.BatchNorm2d):
            continue
        elif name in ("bn", "bn2", "unit.1"):  # the programs read these norms' buffers
            other = nn.GroupNorm(dice.choice([1, 2, 4]), 4)
            for key, buffer in module.named_buffers():
                other.register_buffer(key, buffer)
        else:
            other = nn.InstanceNorm2d(4, affine=dice.random() < 0.5)
        module.__class__, module.__dict__ = type(other), vars(other)  # plain lists hold it too
    return model
