"""The code in the manual runs, its links lead somewhere, and its site has every public name."""

import html
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hotgrad as hg
from hotgrad import ops

ROOT = Path(__file__).parents[1]
MARKDOWN = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {
    page.name: blocks
    for page in MARKDOWN
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    and page.name != "pytorch-recipes.md"  # which interop/test_torch_recipes.py runs
}
NEEDED = {
    "pytorch.md": ["torch"],
    "exporting.md": ["onnx", "onnxruntime", "torch"],
    "tutorial.md": ["safetensors", "sklearn"],
}
MODULES = hg, hg.kernels, hg.linalg, hg.nn, hg.nn.init, hg.optim, hg.random, hg.special
MODULES += hg.devices, hg.distributed


@pytest.mark.filterwarnings("error:.* runs eagerly")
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


def test_links_lead_somewhere():
    for page in MARKDOWN:
        for link in re.findall(r"\]\(([\w/.-]+)(?:#.*?)?\)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{link} in {page.name}"


def has_a_docstring(member):
    return (callable(member) or inspect.isdatadescriptor(member)) and member.__doc__


def public_objects():
    """Everything that the reference must describe, by its anchor there."""
    found = {
        f"{module.__name__}.{name}": member
        for module in MODULES
        for name in module.__all__
        if not inspect.ismodule(member := getattr(module, name))
    }
    traced = hg.function(hg.exp)
    with hg.profile() as profile:
        graph, picked = traced.graph(hg.ones(1)), hg.ones(1).at[0]
    returned = {"traced": traced, "graph": graph, "profile": profile, "at": picked}
    classes = {f"hotgrad.returned.{name}": type(value) for name, value in returned.items()}
    classes |= {anchor: member for anchor, member in found.items() if inspect.isclass(member)}
    for anchor, kind in classes.items():
        for name, member in vars(kind).items():
            if not name.startswith("_") and has_a_docstring(member):
                found[f"{anchor}.{name}"] = member
    return found


def letters(text):
    """What is left of a text whether it is Markdown or has been rendered."""
    return re.sub(r"[\W_]", "", text)


def entries(site):
    """The text under each anchor of the reference, up to the next one."""
    found = {}
    for page in site.glob("reference/*.html"):
        _, *parts = re.split(r'<\w+ id="(hotgrad[\w.]*)"[^>]*>', page.read_text("utf-8"))
        for anchor, markup in zip(parts[::2], parts[1::2], strict=True):
            found[anchor] = letters(html.unescape(re.sub(r"<[^>]*>", "", markup)))
    return found


def test_the_site_builds_and_describes_every_public_name(tmp_path):
    pytest.importorskip("mkdocs")
    pytest.importorskip("mkdocstrings_handlers.python")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    build = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert build.returncode == 0, build.stderr.decode("utf-8", "replace")

    described, public = entries(tmp_path), public_objects()
    assert sorted(public.keys() - described.keys()) == []
    for anchor, member in public.items():
        if has_a_docstring(member):
            assert letters(member.__doc__) in described[anchor], anchor
        if inspect.isroutine(member):
            parameters = list(inspect.signature(member).parameters)[1:]  # the first may be `self`
            assert all(letters(name) in described[anchor] for name in parameters), anchor
