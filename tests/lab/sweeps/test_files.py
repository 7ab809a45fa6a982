"""What a sweep file means, and what is refused before anything runs."""

import pytest

from abnkit.cli import main
from abnkit.lab import sweep
from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.description import describe
from abnkit.lab.sweeps.folder import Folder
from abnkit.lab.sweeps.plots import named_plots
from abnkit.lab.sweeps.report import report_on
from tests.lab.sweeps import toys
from tests.lab.sweeps.helpers import TOY, cells_of, toy
from tests.processes import ROOT

CLEAN = """\
study = "training"
title = "True “résumé” # 1"

[grid]
model = ["resnet8"]  # don't mend True here
method = ["stock", "inplace"]
dtype = ["float16"]
sync = [true]
batch = [16]
learning_rate = [1.0]

[run]
time_limit = 120
"""


def respelt(*pairs):
    text = CLEAN
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text.encode()


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "ansi": CLEAN.encode("cp1252"),
    "keys": respelt(("study", "Study"), ("[grid]", "[GRID]"), ("learning_rate", "Learning-Rate")),
    "names": respelt(("training", "Training"), ("resnet8", "ResNet8"), ("inplace", " InPlace ")),
    "fp16": respelt(("float16", "FP16")),
    "half": respelt(('"float16"', '"half", "torch.float16"')),
    "no lists": respelt(('["resnet8"]', '"resnet8"'), ("[true]", "true"), ("[16]", "16")),
    "python's truth": respelt(("[true]", "True")),
    "yes": respelt(("[true]", '"yes"')),
    "numbers": respelt(("[16]", '["16", 16.0]'), ("[1.0]", "1")),
    "word processor": respelt(('"stock", ', "\u201cstock\u201d,\u00a0")),
    "markdown": f"```toml\n{CLEAN}```".encode(),
    "minutes": respelt(("120", '"2 Min"')),
    "a default": respelt(("[grid]", "[grid]\nseed = 0")),
    "a version": b"format_version = 1\n" + CLEAN.encode(),
}


def meaning(path, content):
    path.write_bytes(content)
    described = describe(path)
    return described.manifest.title, described.manifest.cells(), described.run


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_means_the_same(tmp_path, how):
    title, cells, run = clean = meaning(tmp_path / "a.toml", CLEAN.encode())
    assert title == "True “résumé” # 1" and run.time_limit == 120
    assert [(cell["method"], cell["dtype"], cell["sync"]) for cell in cells] == [
        ("stock", "float16", True),
        ("inplace", "float16", True),
    ]
    assert repr(meaning(tmp_path / "b.toml", SAVED[how])) == repr(clean)  # 1 is not 1.0 here


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("title", ["鼓耽列扮" * 5, "Größe ½ µ", "Ωζ 👩\u200d🎨"])
def test_rare_characters_are_not_taken_for_another_encoding(tmp_path, title, encoding):
    content = f'study = "memory"\ntitle = "{title}"'.encode(encoding)
    assert meaning(tmp_path / "a.toml", content)[0] == title


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("study", "studdy", "Did you mean 'study'"),
        ("training", "trainig", "Did you mean 'training'"),
        ("[grid]", "[grids]", "Did you mean 'grid'"),
        ("[grid]\n", "", "parameters go under [grid]"),
        ("batch", "bacth", "[grid]: unknown parameter 'bacth'. Did you mean 'batch'"),
        ("resnet8", "resnet51", "Did you mean 'resnet"),
        ("resnet8", "no_such_module:make", "cannot load the model"),
        ("inplace", "in place", "Did you mean 'inplace'"),
        ("float16", "fp61", "Did you mean 'float16'"),
        ("[16]", "[16, 0]", "batch must be at least 1"),
        ("[16]", "1.5", "batch must be a whole number"),
        ("[16]", "[]", "batch has no values"),
        ("[16]", "[[16]]", "batch must be a whole number"),
        ("[16]", "16\nBatch = 8", "batch is given twice"),
        ("[16]", "16, 32", "several values in [brackets]"),
        ("[1.0]", "nan", "finite"),
        ('["float16"]', "fp16", 'in `dtype = fp16`. Put text in "quotes"'),
        ("[16]", '16\ndata_dir = "C:\\data"', "single quotes"),
        ("[16]", '16\ndata_dir = "nowhere"', "data_dir: there is nothing at"),
        ("[16]", '16\ndevice = "cuda:1"', "CUDA_VISIBLE_DEVICES"),
        ("[16]", '16\ndevice = "meta"', "Choose from cpu, cuda"),
        ("time_limit", "timelimit", "Did you mean 'time_limit'"),
        ("120", "0", "time_limit must be a positive"),
        ("120", '"5 ms"', "time_limit must be a positive"),
        ("120", '1\nexecutor = "slrum"', "Did you mean 'slurm'"),
        ("120", "1\nmax_cells = 1", "2 cells, over the limit of 1"),
        ("120", "1\n[slurm]\npartiton = 'a'", "Did you mean 'partition'"),
        ("120", "1\n[[case]]\n[[case]]\nepoch = 1", "[[case]] 2: unknown parameter"),
        ("120", "1\n[[plot]]\nx = 'epoch'", "y must be given"),
        ("120", "1\n[[plot]]\nx = 'a'\ny = 'b'\nname = '../c'", "a file's name"),
        ('study = "training"', "format_version = 2\nnew_key = 1", "Upgrade abnkit"),
        ('study = "training"', "", "name the study"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, capsys, old, new, message):
    (tmp_path / "a.toml").write_bytes(respelt((old, new)))
    assert main(["sweep", str(tmp_path / "a.toml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "batch"], "KEY=VALUE"),
        (["--set", "bach=2"], "Did you mean 'batch'"),
        (["--only", "batch=2"], "no cell has batch = 2. The grid has 16"),
        (["--limit", "-1"], "at least 0"),
        (["--time-limit", "soon"], "time_limit"),
    ],
)
def test_bad_options(tmp_path, capsys, arguments, message):
    (tmp_path / "a.toml").write_text(CLEAN, "utf-8")
    assert main(["sweep", str(tmp_path / "a.toml"), "--dry-run", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_what_is_no_sweep_file(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    for name, message in (("absent", "cannot read"), (".", "cannot read"), ("binary", "TOML")):
        with pytest.raises(InputError, match=message):
            describe(tmp_path / name)


def test_a_huge_grid_is_refused_without_being_listed():
    many = range(1, 10_001)
    with pytest.raises(InputError, match="1,000,000,000,000 cells, over the limit of 1,000"):
        describe(toy(size=many, seed=many, shift=many))


def test_cases_are_crossed_with_the_grid_and_each_cell_counts_once():
    cases = [{}, {"dtype": "bf16", "size": 5}, {"size": 1}]
    cells = cells_of(toy(size=[1, 2], seed=[0, 1]) | {"case": cases}, override={"seed": 1})
    assert [(cell["size"], cell["dtype"], cell["seed"]) for cell in cells] == [
        (1, "float32", 1),
        (2, "float32", 1),
        (5, "bfloat16", 1),
    ]


@pytest.mark.parametrize(
    ("grid", "shifts"),
    [
        ({}, [[0.0]]),
        ({"shifts": 1}, [[1.0]]),
        ({"shifts": [1, 2]}, [[1.0, 2.0]]),
        ({"shifts": [[1, 2], [3]]}, [[1.0, 2.0], [3.0]]),
        ({"shift": [1, 2]}, [[1.0], [2.0]]),
    ],
)
def test_a_parameter_that_takes_a_list(grid, shifts):
    assert repr([cell["shifts"] for cell in cells_of(toy(**grid))]) == repr(shifts)


def test_a_study_of_ones_own():
    assert describe({"study": toys.square}).manifest.study == TOY
    for study, message in (
        (lambda: 1, "top level of a module"),
        (toys.unannotated, "needs an annotation"),
        ("tests.lab.sweeps.toys:absent", "cannot load the study"),
    ):
        with pytest.raises(InputError, match=message):
            describe({"study": study})


def test_a_dry_run_lists_what_would_run_and_writes_nothing(tmp_path, capsys):
    (tmp_path / "a.toml").write_text(CLEAN, "utf-8")
    options = ["--dry-run", "--set", "seed=1,2,3", "--only", "Method=InPlace", "--limit", "2"]
    assert main(["sweep", str(tmp_path / "a.toml"), "--out", str(tmp_path / "out"), *options]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[:2] for line in lines if "would" in line] == [["inplace", "1"], ["inplace", "2"]]
    assert not (tmp_path / "out").exists()


def test_cells_on_cuda_need_a_gpu_unless_they_go_to_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(InputError, match="shows no GPU"):
        sweep(toy(device="cuda"), tmp_path)
    assert sweep(toy(device="cuda"), tmp_path, executor="slurm", dry_run=True).planned


@pytest.mark.parametrize(
    "path", sorted((ROOT / "experiments/sweeps").glob("*.toml")), ids=lambda path: path.stem
)
def test_each_ready_sweep_has_its_current_results(path):
    folder = ROOT / "experiments/results" / path.stem
    report = report_on(Folder(folder), describe(path).manifest)
    assert {cell.status for cell in report.cells} == {"ok"}
    plots = named_plots(report)
    assert plots and all((folder / f"{name}.png").exists() for name in plots)
    assert all(report.plot(name).axes for name in plots)
