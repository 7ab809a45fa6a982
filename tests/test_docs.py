"""The notebooks and the manual's Python samples run, and its links lead somewhere."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

import abnkit
from tests.processes import ROOT, child_environment, run, run_forked

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONE_RANK = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}  # as torchrun would set them
ONE_RANK |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}


def samples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples(page, tmp_path):
    script = tmp_path / "sample.py"
    script.write_text(f"{samples(page)}\nimport abnkit; assert abnkit.backend() != 'reference'")
    if page.name != "distributed.md":
        run_forked(script)
        return
    # This page is also about the order of imports, and about how a process ends.
    code = "from tests.sync import exits; exits.forbid_stray_gloo_threads(); import runpy; "
    code += "its_globals = runpy.run_path('sample.py', run_name='__main__')"
    run(code, cwd=tmp_path, ABNKIT_BACKEND="native", **ONE_RANK | child_environment())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in abnkit.__all__:
        assert getattr(abnkit, name) and name in dir(abnkit) and f"`{name}" in reference


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebook(path, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    stored = nbformat.read(path, as_version=4)
    assert has_picture(stored)
    resources = {"metadata": {"path": tmp_path}}
    assert has_picture(NotebookClient(stored, timeout=600, resources=resources).execute())


def has_picture(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return any("image/png" in output.get("data", {}) for output in outputs)
