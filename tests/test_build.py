"""The build refuses what would give a package that cannot be imported."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.posix, pytest.mark.unsanitized]


def test_pip_does_not_take_the_broken_cython():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    (cython,) = [each for each in map(Requirement, required) if each.name == "Cython"]
    assert list(cython.specifier.filter(["3.2.0", "3.3.0", "3.3.2"])) == ["3.2.0", "3.3.2"]


def test_meson_refuses_the_broken_cython(tmp_path):
    pytest.importorskip("mesonbuild")
    (cython := tmp_path / "cython").write_text("#!/bin/sh\necho Cython version 3.3.0\n")
    cython.chmod(0o755)
    done = subprocess.run(
        [sys.executable, "-m", "mesonbuild.mesonmain", "setup", tmp_path / "build", ROOT],
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode and re.search(r"ERROR.*3\.3\.0", done.stdout)
