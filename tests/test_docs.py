"""The code in the documentation runs, and its table of ops is whole."""

import re
import runpy
from pathlib import Path

import pytest

import hotgrad as hg
from hotgrad import ops

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
NEEDED = {"pytorch.md": ["torch"], "exporting.md": ["onnx", "onnxruntime", "torch"]}


@pytest.mark.parametrize("name", PAGES)
def test_the_code_on_a_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for package in NEEDED.get(name, ()):
        pytest.importorskip(package)
    exec(compile("\n".join(PAGES[name]), name, "exec"), scope)
    assert {"hg", "kernels", "explain"} & set(scope)


def test_every_op_is_listed():
    listed = set(re.findall(r"\w+", (ROOT / "docs/tensors.md").read_text("utf-8")))
    assert {*ops.__all__, *hg.random.__all__} <= listed


def test_the_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert made == (ROOT / "docs/reference.md").read_text("utf-8")


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w/.-]+)(?:#.*?)?\)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{link} in {page.name}"
