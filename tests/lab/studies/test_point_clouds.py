"""The voxel network, and the study that trains it."""

import json
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from abnkit.cli import main
from abnkit.lab.common.errors import InputError
from abnkit.lab.data.voxels import Scan, random_scans, voxelise
from abnkit.lab.models.voxel_network import SparseConvolution
from abnkit.lab.studies import point_clouds
from abnkit.lab.studies.voxel_training import Setup, VoxelTask, VoxelTrainer, uneven_shares
from tests.lab.forking import forked_launches


@pytest.fixture(scope="module")
def study():
    """The report, and the runs that it was made from."""
    with (
        forked_launches(),
        patch.object(point_clouds, "_report", wraps=point_clouds._report) as made,
    ):
        report = point_clouds.run(steps=6, batch=8, counts=(100, 2000))
    return report, made.call_args.args[-1]


def test_sparse_convolution_is_a_dense_one_on_the_occupied_voxels():
    occupied = torch.rand(2, 8, 8, 8) < 0.3  # with voxels on every face of the grid
    centres = [(grid.nonzero() + 0.5) / 4 - 1 for grid in occupied]
    batch = voxelise([Scan(F.pad(places, (0, 1)), 0) for places in centres])
    assert torch.equal(batch.voxel_of_point, torch.arange(len(batch.points)))
    assert torch.equal(batch.scan_of_voxel, occupied.nonzero()[:, 0])

    features = torch.randn(len(batch.points), 3, requires_grad=True)
    weight = torch.randn(27, 3, 5, requires_grad=True)
    dense = torch.zeros(2, 8, 8, 8, 3).double().index_put((occupied,), features.double())
    kernel = weight.double().permute(2, 1, 0).unflatten(2, (3, 3, 3))
    exact = F.conv3d(dense.movedim(4, 1), kernel, padding=1).movedim(1, 4)[occupied].float()
    out, grad = SparseConvolution.apply(features, weight, batch.neighbours), torch.randn_like(exact)
    ours, truths = ([y, *torch.autograd.grad(y, [features, weight], grad)] for y in (out, exact))
    for value, truth in zip(ours, truths, strict=True):
        assert (value - truth).norm() < 1e-5 * truth.norm()


def test_crowd_falls_in_one_voxel():
    batch = voxelise(random_scans(3, 500, torch.Generator().manual_seed(0)))
    second, first = batch.voxel_of_point.bincount().sort().values[-2:]
    assert second < 100 and first > 500


@pytest.mark.parametrize("batch", [1, 5, 16, 256])
@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_shares_add_up_to_the_batch(batch, ranks):
    shares = uneven_shares(batch, ranks)
    assert (len(shares), sum(shares)) == (ranks, batch)
    assert shares[0] > shares[1] and min(shares) >= 0 and (ranks == 2 or shares[-1] == 0)


def test_each_failure_needs_its_own_tool(study):
    report, trainings = study
    outcomes = {t.setup: t.outcome for t in trainings if len(t.shares) == 1}
    for setup, outcome in outcomes.items():
        if setup.tools == "neither" and setup.policy != "O0":
            assert outcome == "dtype mismatch"
        elif setup == ("O3", "float16", "float32_op"):
            assert outcome == "non-finite"
        else:
            assert outcome == "finished"
    assert len(outcomes) == 13
    assert "Float" in (text := str(report)) and "Half" in text and "non-finite at step 1" in text


def test_the_crowd_is_what_overflows():
    training, _ = VoxelTrainer(VoxelTask(1, 4, 0, 0, "cpu")).train(
        Setup("O3", "float16", "float32_op")
    )
    assert training.outcome == "finished"


def test_means(study):
    wrong = {(m["dtype"], m["count"], m["method"]): m["verdict"] for m in study[0].above.rows()}
    assert {key: verdict for key, verdict in wrong.items() if verdict != "right"} == {
        ("float16", 2000, "index_add"): "non-finite",
        ("float16", 2000, "scatter_reduce"): "non-finite",
        ("bfloat16", 2000, "index_add"): "inaccurate",
    }


def test_uneven_ranks_follow_float32_on_one_device(study):
    _, trainings = study
    on_ranks = [t for t in trainings if len(t.shares) > 1]
    assert [t.shares for t in on_ranks] == [(6, 2, 0)] * 4
    for training in on_ranks:
        tolerance = {"float16": 2e-3, "bfloat16": 1e-2}[training.setup.dtype]
        assert training.losses == pytest.approx(trainings[0].losses, rel=tolerance)


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [("O3", "float16"), pytest.param("O2", "bfloat16", marks=pytest.mark.exhaustive)],
)
def test_it_learns_the_shapes(best, policy, dtype):
    state = torch.get_rng_state()
    training, _ = VoxelTrainer(VoxelTask(60, 16, 1000, 1, "cpu")).train(
        Setup(policy, dtype, "both")
    )
    assert training.accuracy > 0.9
    assert torch.equal(torch.get_rng_state(), state)


def test_command(best, tmp_path, capsys):
    flags = "--dtypes half --policies o2 --steps 1 --batch 1 --ranks 1 --counts 1 600"
    assert main(["overflow", "point-clouds", *flags.split(), "--out", str(tmp_path)]) == 0
    assert "dtype mismatch at step 1" in capsys.readouterr().out
    rows = json.loads((tmp_path / "point-clouds.json").read_text())["rows"]
    assert [row["part"] for row in rows] == ["training"] * 4 + ["mean"] * 6
    assert (tmp_path / "point-clouds.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("bad", [{"steps": 0}, {"policies": "O0"}, {"crowd": -1}, {"dtypes": ()}])
def test_bad_input(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        point_clouds.run(**bad)
