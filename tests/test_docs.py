"""The code in the documentation runs, and its table of ops is whole."""

import re
from pathlib import Path

import pytest

import hotgrad as hg
from hotgrad.autodiff import ops

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", PAGES)
def test_the_code_on_a_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(compile("\n".join(PAGES[name]), name, "exec"), scope)
    assert {"hg", "kernels"} & set(scope)


def test_every_op_is_listed_and_every_public_name_has_a_docstring():
    listed = set(re.findall(r"\w+", (ROOT / "docs/tensors.md").read_text("utf-8")))
    assert {*ops.__all__, *hg.random.__all__} <= listed
    for module in (hg, hg.kernels, hg.nn, hg.optim, hg.random):
        names = set(module.__all__) - {"NOT_DIFFERENTIABLE"}
        assert [name for name in names if not getattr(module, name).__doc__] == []
