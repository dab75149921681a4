"""A build of the last release, for timing today's code beside it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .worker import ROOT

COMMIT = "ddd6836"  # hotgrad 0.2.0
VARIABLE = "HOTGRAD_RELEASE"


class ReleaseError(Exception):
    """The release can be neither found nor built."""


def _run(*command):
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    except OSError as error:
        raise ReleaseError(f"cannot build the release: {error}") from None
    if done.returncode:
        raise ReleaseError(
            f"cannot build the release, which needs commit {COMMIT} in git's history. "
            f"{VARIABLE} can name an existing build.\n{(done.stdout + done.stderr)[-2000:]}"
        )


def build(folder, targets=()):
    """Installs the release in `folder`, for the instruction sets `targets` or else for all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears only once it is whole, so an interrupted build is never timed.
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        archive, installed = Path(work, "hotgrad.tar"), Path(work, "installed")
        _run("git", "archive", "--prefix=hotgrad/", f"--output={archive}", COMMIT)
        options = ["--no-deps", "--no-build-isolation", f"--target={installed}"]
        options += [f"--config-settings=setup-args=-Dtargets={','.join(targets)}"]
        _run(sys.executable, "-m", "pip", "install", *options, archive)
        shutil.move(installed, folder)


def find_or_build(announce=print):
    """The folder from which `import hotgrad` gives the release."""
    if named := os.environ.get(VARIABLE):
        if not Path(named, "hotgrad/__init__.py").exists():
            raise ReleaseError(f"{VARIABLE} is {named!r}, which holds no package `hotgrad`")
        return Path(named).resolve()
    folder = ROOT / "build" / f"release-{COMMIT}-{sys.implementation.cache_tag}"
    if not folder.exists():
        announce(f"Building the release into {folder}. This takes a few minutes, once.")
        build(folder)
    return folder


def variables(announce=print):
    """The environment variables, as pairs, under which a process imports the release."""
    return (("PYTHONPATH", str(find_or_build(announce))),)


def check_imported():
    """Raises unless this process has the release. An editable install would come before it."""
    import hotgrad

    if not Path(hotgrad.__file__).is_relative_to(os.environ["PYTHONPATH"]):
        raise ReleaseError(f"the release is hidden by the hotgrad in {hotgrad.__file__}")
