"""What commit 66e00a3 stored, and the names that programs import from it.

Never rewrite tests/version-1: a new format gets a folder of its own.
"""

import importlib
import pickle
import pickletools

import pytest
import torch
from torch import nn

import abnkit
from abnkit import _moved, _pickles
from abnkit.lab.models import build_model
from abnkit.precision import Policy
from tests.processes import ROOT

FUSED = {"converted": ["norm + relu", "norm + silu"], "inplace and sync": ["norm + leaky_relu"]}


@pytest.mark.parametrize("name", ["converted", "inplace and sync", "layers", "reverted"])
def test_pickled_model(best, name):
    stored = torch.load(ROOT / "tests/version-1/models.pt", weights_only=False)
    loaded, x = stored["models"][name], stored["input"]
    abnkit.ABN(4).double()(x)  # the reverted model has no kernel of its own to run
    for model in (pickle.loads(pickle.dumps(loaded)), loaded):
        assert type(model) is nn.Sequential
        torch.testing.assert_close(model(x), stored["outputs"][name], rtol=1e-9, atol=1e-9)
        assert len([*model.buffers(), *model.parameters()]) == len(model.state_dict())
        skipped = {m.skipped_batches for m in model.modules() if hasattr(m, "skipped_batches")}
        assert skipped == (set() if name == "reverted" else {1})
        for layer in (m for m in model.modules() if isinstance(m, abnkit.ABN)):
            assert layer.norm_proxy.layer is layer
            assert not isinstance(layer, abnkit.InPlaceABN) or layer.inplace
        model.train()(x).sum().backward()
        patterns = [site.pattern for site in abnkit.summary(model).sites]
        assert [p for p in patterns if p.startswith("norm")] == FUSED.get(name, [])


# What that commit's docs, notebooks and experiments import.
IMPORTS = """
cli.arguments: add_device_and_out positive; cli.output: machine shown_progress
jit.errors: BuildError; lab: results training sweep read_sweep; lab.compare: compare
lab.data: load_data; lab.errors: InputError; lab.gpu_speed: gpu_benchmark
lab.launched: process_group; lab.measure: Progress no_progress interleaved_medians seconds
lab.methods: apply_method; lab.models: build_model; lab.scatter_speed: scatter_benchmark
lab.results: environment prepare_folder write_json write_whole
lab.studies: STUDIES counts inversion point_clouds policies running sum_size
lab.studies.parameters: DTYPES Range checked checked_arguments parameters_of
lab.subjects: OPTIMIZERS build_subject; lab.sync_speed: sync_benchmark
lab.training.networks: resnet6; lab.voxel_network: SparseConvolution
lab.voxels: random_scans voxelise; lab.workload: Workload; memory: MemoryReport
memory.plots: timelines_figure; memory.trees: tensors_in; precision: Policy
reports: Report Row; reports.figures: new_figure png_bytes; reports.report: text_table
rewrite.stock: AddActivate NormAddActivate
"""


def test_released_imports_work():
    for entry in IMPORTS.strip().replace("\n", "; ").split("; "):
        module, names = entry.split(": ")
        exec(f"from abnkit.{module} import {', '.join(names.split())}", found := {})
        assert all(found[name] is not None for name in names.split())


def test_every_moved_name_leads_somewhere():
    for old, new in _moved.MOVED.items():
        (module, _, name), (home, _, new_name) = old.partition(":"), new.partition(":")
        module, home = (importlib.import_module(f"abnkit.{part}") for part in (module, home))
        assert getattr(module, name or "torch", None) is getattr(home, new_name or "torch", None)
    with pytest.raises(ImportError):
        from abnkit.lab.errors import absent  # noqa: F401


def _everything():
    converted = nn.Sequential(nn.SyncBatchNorm(4), nn.ReLU(), abnkit.InPlaceABN(4))
    abnkit.convert(converted, sync=True)(torch.randn(3, 4))
    return nn.ModuleList(
        [
            *(converted, abnkit.convert(build_model("resnet8")), abnkit.compat.InPlaceABNSync(2)),
            *(abnkit.revert(abnkit.ABN(2)), Policy("O2").prepare(abnkit.ABNSync(2))),
            abnkit.DataParallel(abnkit.ABN(2), ["cpu"]),
            abnkit.convert(nn.Sequential(nn.BatchNorm1d(2), nn.MultiheadAttention(2, 1))),
        ]
    )


def test_new_pickles_name_one_module():
    stored = pickle.dumps(model := _everything(), protocol=2)
    named = {text for op, text, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in named if "abnkit" in name} == {"abnkit._pickles restore"}
    loaded = pickle.loads(stored)
    assert [*map(type, loaded.modules())] == [*map(type, model.modules())]
    assert all(_pickles._decoded((_pickles._MARK, key)) for key in _pickles.HOMES)


def test_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_pickles, "VERSION", _pickles.VERSION + 1)
        stored = pickle.dumps(abnkit.ABN(2))
    with pytest.raises(ValueError, match="by a later abnkit"):
        pickle.loads(stored)
