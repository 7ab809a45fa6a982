"""Tables, figures and the page, from made-up results whose right picture is known."""

import base64
import csv
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text
from PIL import Image

from abnkit.cli import main
from abnkit.lab import read_sweep, sweep
from abnkit.lab.common.errors import InputError
from abnkit.reports.figures import look_of
from tests.lab.sweeps import toys
from tests.lab.sweeps.helpers import made_up, toy

FROZEN = Path(__file__).parent / "version-1"
CURVES = {"study": "training", "grid": {"method": ["stock", "inplace"], "seed": [0, 1, 5]}}


def curve(cell):
    lead = 10 * (cell["method"] == "inplace") + cell["batch"] - 64
    return [
        {"epoch": e, "loss": float(e + lead + cell["seed"]), "held_bytes": 2**22} for e in (1, 2)
    ]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_a_curve_is_the_mean_over_seeds_in_a_band_of_their_range(tmp_path):
    figure = made_up(tmp_path, CURVES, curve).plot(x="Epoch", y="loss")
    (axes,) = figure.axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[3, 4], [13, 14]]
    assert [line.get_color() for line in axes.lines] == [
        look_of(method).colour for method in legend_of(figure)
    ]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    assert corners == {(1, 1), (1, 6), (2, 2), (2, 7)}
    assert "mean and range of 3 seeds" in figure.get_suptitle()


def test_a_method_has_its_colour_in_a_panel_of_its_own(tmp_path):
    figure = made_up(tmp_path, CURVES, curve).plot(x="epoch", y="loss", panels="method")
    assert all(a.lines[0].get_color() == look_of(a.get_title()).colour for a in figure.axes)


def test_nothing_but_seeds_is_averaged(tmp_path):
    source = CURVES | {"case": [{"batch": 64}, {"batch": 164, "seed": 9, "method": "stock"}]}
    report = made_up(tmp_path, source, curve)
    figure = report.plot(x="epoch", y="loss", series="method")
    assert legend_of(figure) == ["stock, batch: 64", "inplace, batch: 64", "stock, batch: 164"]
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 3

    (axes,) = report.plot(x="method", y="loss", last=True, where={"batch": 64}).axes
    assert [(line.get_ydata()[0], line.get_color()) for line in axes.lines] == [
        (4, look_of("stock").colour),
        (14, look_of("inplace").colour),
    ]


def test_bytes_get_a_unit(tmp_path):
    (axes,) = made_up(tmp_path, CURVES, curve).plot(x="epoch", y="held_bytes").axes
    assert axes.get_ylabel() == "held memory (MiB)" and list(axes.lines[0].get_ydata()) == [4, 4]


@pytest.mark.parametrize("lines", [{}, {"lines": True}])
def test_categories_are_never_joined(tmp_path, lines):
    source = toy(label=["a", "b"], sync=[False, True], seed=[0, 2])
    report = made_up(tmp_path, source, lambda c: [{"area": 1.0, "held_bytes": 10 + c["seed"]}])
    (points,) = report.plot(x="label", y="area", series="sync", **lines).axes
    assert [line.get_linestyle() for line in points.lines] == ["None"] * 2
    assert len({x for line in points.lines for x in line.get_xdata()}) == 4  # none hides another
    (bars,) = report.plot(x="label", y="held_bytes", series="sync", **lines).axes
    assert [bar.get_height() for bar in bars.patches] == [11] * 4 and bars.get_ylim()[0] == 0
    assert [list(line.get_ydata()) for line in bars.lines] == [[10, 12]] * 4


def test_a_ratio_is_to_the_baseline_at_the_same_point_and_seed(tmp_path):
    def measure(cell):
        if (cell["method"], cell["batch"]) == ("stock", 4):
            return "out-of-memory"
        share = 1 if cell["method"] == "stock" else cell["budget"]
        return [{"peak_bytes": share * cell["batch"] * (1 + cell["seed"])}]

    source = {"study": "memory", "grid": {"batch": [1, 2, 4], "seed": [0, 1]}}
    source["case"] = [{"method": "stock"}, {"method": "compile", "budget": [0.25, 0.75]}]
    plot = {"x": "batch", "y": "peak_bytes", "baseline": "stock", "where": {"method": "compile"}}
    report = made_up(tmp_path, source | {"plot": plot}, measure)
    figure = report.plot()
    (axes,) = figure.axes
    assert [list(line.get_ydata()) for line in axes.lines[:2]] == [[0.25] * 2, [0.75] * 2]
    assert axes.get_ylabel() == "peak memory (ratio to stock)"
    assert axes.get_xlabel() == "batch (samples)"
    assert "4 left out because they have no baseline" in figure.get_suptitle().replace("\n", " ")
    report.save()
    assert "| 0.75 | 0.75 | 0.75 |" in (tmp_path / "peak_bytes.md").read_text()
    with pytest.raises(InputError, match="one value for each column"):
        report.plot(x="batch", y="peak_bytes", baseline={"batch": [1, 2]})


def test_a_table_has_units_and_the_deviation_over_seeds(tmp_path):
    made_up(tmp_path, CURVES, curve).save()
    lines = (tmp_path / "results.md").read_text().splitlines()
    assert lines[2] == "| method | epoch | loss | held memory (MiB) |"
    assert lines[-1] == "| inplace | 2 | 14.0 ± 2.6 | 4 |"  # of 12, 13 and 17
    assert main(["report", str(tmp_path), "--digits", "3"]) == 0
    latex = (tmp_path / "results.tex").read_text()
    assert r"inplace & 2 & 14.000 $\pm$ 2.646 & 4.000 \\" in latex
    assert main(["report", str(tmp_path), "--digits", "-1"]) == 2


FOR_A_PAPER = {"x": "size", "y": "area", "series": "label", "name": "a_b", "digits": 1}
FOR_A_PAPER |= {"x_label": r"rate $\eta$", "y_label": r"$\|g\|^2$ in \$", "title": ""}


def paper_report(path, **plot):
    source = toy(FOR_A_PAPER | plot, label=["$x$", r"50% & \b_{"], size=[1, 2], seed=[0, 1])
    return made_up(path, source, lambda cell: [{"area": cell["size"] + cell["seed"] / 2}])


def test_a_figure_for_a_paper(tmp_path):
    report = paper_report(tmp_path, size=[3.25, 2.5], font_size=7)
    figure = report.plot()
    figure.draw_without_rendering()
    assert list(figure.get_size_inches()) == [3.25, 2.5] and not figure.get_suptitle()
    assert {text.get_size() for text in figure.findobj(Text) if text.get_text()} == {7}
    assert figure.axes[0].get_xlabel() == r"rate $\eta$" and legend_of(figure)[0] == r"\$x\$"
    assert report.plot("a_b", title="$T$").get_suptitle().startswith("$T$")
    with pytest.raises(InputError, match="Unknown symbol"):
        report.plot("a_b", y_label=r"$\input{secrets}$")
    with pytest.raises(InputError, match="a width and a height"):
        report.plot("a_b", size=3)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_tables_compile(tmp_path):
    paper_report(tmp_path).save()
    table = (tmp_path / "a_b.tex").read_text()
    assert r"label & rate $\eta$: 1 & rate $\eta$: 2 \\" in table
    assert r"\$x\$ & 1.2 $\pm$ 0.4 & 2.2 $\pm$ 0.4 \\" in table
    body = r"\begin{document}\input{a_b}\input{results}\end{document}"
    source = r"\documentclass{article}\usepackage{booktabs}"
    (tmp_path / "paper.tex").write_text(source + body)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, input="", check=True)
    assert r"\newlabel{tab:a_b}" in (tmp_path / "paper.aux").read_text()


@pytest.mark.parametrize(
    ("values", "powers"), [((1e-5, 1e-4, 1e-3, 1e-2), True), ((2, 5, 9), False), ((1, 30), False)]
)
def test_a_log_axis_has_one_notation(tmp_path, values, powers):
    report = made_up(tmp_path, toy(shift=values), lambda c: [{"x": (x := c["shifts"][0]), "y": x}])
    figure = report.plot(x="x", y="y", log_x=True, log_y=True)
    figure.draw_without_rendering()
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        texts = [
            label.get_text() for label in axis.get_ticklabels(which="both") if label.get_text()
        ]
        assert len(texts) > 1 and {"10^" in text for text in texts} == {powers}


def test_a_studys_column_replaces_nothing(tmp_path):
    row = {"size": 100, "cell": "lstm", "cell_status": "odd", "status": 1, "result_size": 5}
    report = made_up(tmp_path, toy(size=[1, 2]), lambda cell: [row | {"seed": 0}])
    first = report.rows()[0]
    assert (first["size"], first["result_size_"], first["result_size"]) == (1, 100, 5)
    assert (first["cell"], first["result_cell"]) == (report.cells[0].id, "lstm")
    assert (first["cell_status"], first["result_cell_status"]) == ("ok", "odd")
    assert "result_seed" not in first and report.cells[0].rows[0]["size"] == 100
    assert "The study's column cell is shown as result_cell." in report.notes()
    assert "result_size_.pdf" in [path.name for path in report.save()]


def test_what_a_log_axis_cannot_show_is_marked(tmp_path):
    errors = {1: 0.0, 2: 1e-3, 3: math.inf, 4: math.nan}
    report = made_up(tmp_path, toy(size=list(errors)), lambda c: [{"error": errors[c["size"]]}])
    figure = report.plot(x="size", y="error", log_y=True)
    assert [list(line.get_xdata()) for line in figure.axes[0].lines[1:]] == [[3, 4], [1]]
    assert len(legend_of(figure)) == 2


def test_a_map_of_numbers_and_one_of_names(tmp_path):
    def measure(cell):
        error = math.inf if cell["size"] == 2 and cell["sync"] else cell["size"] - 1.0
        return [{"error": error, "verdict": "inf" if error == math.inf else "right"}]

    report = made_up(tmp_path, toy(size=[1, 2], sync=[False, True]), measure)
    assert [row["verdict"] for row in report.rows()] == ["right", "right", "right", "inf"]
    squares = report.plot(x="size", y="sync", color="error").axes[0].patches
    looks = {
        square.get_xy(): (to_hex(square.get_facecolor()), square.get_hatch()) for square in squares
    }
    assert looks[-0.5, 0.5] == ("#440154", "") and looks[0.5, -0.5] == ("#fde725", "")
    assert looks[0.5, 0.5][1]
    assert legend_of(report.plot(x="size", y="sync", colour="verdict")) == ["right", "inf"]


def test_the_report_keeps_a_users_text_as_text(tmp_path, capsys):
    labels = ['=cmd|"x",\ny', "<script>alert(1)</script>", r"$\nonsense$ [/b]"]
    source = toy(label=labels, size=[1, 2]) | {"title": "<i>$_$</i>"}
    failing = {"label": labels[0], "size": 1}.items()
    made_up(tmp_path, source, lambda c: "crashed" if failing <= c.items() else [{"area": -1.5}])
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "paper")]) == 0
    assert "6 cells (1 crashed, 5 ok)" in capsys.readouterr().out

    with (tmp_path / "paper/results.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows[::2]] == ["'" + labels[0], *labels[1:]]
    assert [(row["cell_status"], row["area"]) for row in rows[:2]] == [
        ("crashed", ""),
        ("ok", "-1.5"),
    ]
    assert rows[1]["environment_torch"] == "2"

    svg = (tmp_path / "paper/area.svg").read_bytes()
    assert {*labels[1:], "<i>$_$</i>"} <= set(ElementTree.fromstring(svg).itertext())
    assert Image.open(tmp_path / "paper/area.png").width > 600
    pdf = (tmp_path / "paper/area.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    latex, markdown = ((tmp_path / f"paper/area.{end}").read_text() for end in ("tex", "md"))
    assert r"\$\textbackslash{}nonsense\$ {[}/b{]}" in latex and not re.search("[<>|]", latex)
    assert r'=cmd\|"x", y' in markdown and "<" not in markdown
    page = (tmp_path / "paper/report.html").read_text("utf-8")
    assert not re.search("<script|<i>|<b>|<link|href|url\\(", page)
    (picture,) = re.findall('src="(.*?)"', page)
    assert base64.b64decode(picture.removeprefix("data:image/svg+xml;base64,")) == svg


def test_a_wrong_plot_is_named_and_the_rest_is_written(tmp_path):
    plots = [{"x": "size", "y": "aera"}, {"x": "size", "y": "area", "name": "good"}]
    report = made_up(tmp_path, toy(plots, size=[1, 2]), lambda cell: [{"area": 1}])
    with pytest.raises(InputError, match="Did you mean 'area'"):
        report.save()
    assert (tmp_path / "good.png").exists() and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("finished", [(), (1,)])
def test_an_unfinished_sweep_has_a_report(tmp_path, finished):
    source = toy({"x": "size", "y": "area", "where": {"size": 2}}, size=[1, 2])
    report = made_up(tmp_path, source, lambda c: [{"area": 1}] if c["size"] in finished else None)
    assert [path.name for path in report.save()] == [
        "results.csv",
        *["results.md", "results.tex"] * len(finished),
        "report.html",
    ]


def test_results_outside_the_grid_are_kept_but_left_out(tmp_path):
    made_up(tmp_path, toy(size=[1, 2]), lambda cell: [{"area": 1}])
    assert "left out: 1" in str(sweep(toy(size=2), tmp_path))
    assert [row["size"] for row in read_sweep(tmp_path).rows()] == [2]
    assert [row["size"] for row in read_sweep(tmp_path, everything=True).rows()] == [2, 1]


def test_a_folder_that_is_no_sweeps(tmp_path, capsys):
    assert main(["report", str(tmp_path / "absent")]) == 2
    assert "no sweep.json" in capsys.readouterr().err


@pytest.fixture
def frozen_study(monkeypatch):
    """Makes the study importable under the name that the frozen files store."""
    monkeypatch.setitem(sys.modules, "tests.sweeps.toys", toys)


def test_version_1_still_opens(tmp_path, frozen_study):
    """Never rewrite these files. A new format gets a sample of its own beside them."""
    report = read_sweep(FROZEN / "results")
    assert [(row["cell_status"], row["size"], row.get("area")) for row in report.rows()] == [
        ("ok", 3, 9.0),
        ("ok", 300, math.inf),
        ("crashed", 3, None),
    ]
    assert "squares.svg" in [path.name for path in report.save(tmp_path)]
    # The study has gained a parameter since, and still no cell has to run again.
    assert "label" not in report.cells[0].config
    resumed = sweep(FROZEN / "sweep.toml", FROZEN / "results", dry_run=True)
    assert resumed.planned == [] and len(resumed.cells) == 3


@pytest.mark.parametrize("pattern", ["sweep.json", "cells/*.json"])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, frozen_study, pattern):
    folder = shutil.copytree(FROZEN / "results", tmp_path / "results")
    path = next(folder.glob(pattern))
    newer = json.dumps(json.loads(path.read_text()) | {"format_version": 2})
    path.write_text(newer)
    for attempt in (lambda: read_sweep(folder), lambda: sweep(FROZEN / "sweep.toml", folder)):
        with pytest.raises(InputError, match="format version 2"):
            attempt()
    assert path.read_text() == newer
