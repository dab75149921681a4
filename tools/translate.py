"""Translates all the Cython sources in a few processes. The build runs this.

Cython takes longer to start than to translate a source, so a process for each would nearly double
the work. Sources whose C is newer than all that they read are left alone.
"""

import argparse
import gc
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from Cython.Compiler import CmdLine, Main

SHARED_MODULE = "hotgrad._cython_support"


class Job(NamedTuple):
    source: Path
    output: Path
    options: list[str]

    @property
    def files_read(self) -> list[Path]:
        """By the last translation, which left them in a Makefile rule."""
        _target, *lines = Path(f"{self.output}.dep").read_text().splitlines()
        return [Path(line.strip(" \\").replace("\\ ", " ")) for line in lines]

    def is_stale(self, options_changed: float) -> bool:
        try:
            newest = max(path.stat().st_mtime for path in [self.source, *self.files_read])
            return max(newest, options_changed) >= self.output.stat().st_mtime
        except FileNotFoundError:
            return True


def module_options(source: Path, package: Path) -> list[str]:
    """A family of kernels has no use for the shared code, and its modules are private."""
    folders = source.relative_to(package).parent.parts
    if folders[:2] == ("kernels", "cpu"):
        return ["--module-name", ".".join(["hotgrad", *folders, f"_{source.stem}"])]
    name = ".".join(["hotgrad", *folders, source.stem])
    return ["--module-name", name, "--shared", SHARED_MODULE]


def copy_declarations(package: Path, copy: Path) -> None:
    """Cython finds a .pxd by its package's name, which is not that of the folder of sources."""
    shutil.rmtree(copy, ignore_errors=True)
    for path in package.rglob("*"):
        if path.suffix in (".pxd", ".pxi") or path.name == "__init__.py":
            (folder := copy / path.parent.relative_to(package)).mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, folder)  # with its time, which says what is stale


def translate(job: Job) -> bool:
    arguments = [*job.options, "--depfile", str(job.source), "-o", str(job.output)]
    options, sources = CmdLine.parse_command_line(arguments)
    try:
        return not Main.compile(sources, options).num_errors
    finally:
        gc.freeze()  # or each collection would walk Cython's own tables again


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", type=Path, required=True, help="the folder of hotgrad")
    parser.add_argument("--sources", type=Path, nargs="+", required=True)
    parser.add_argument("--outputs", type=Path, nargs="+", required=True)
    parser.add_argument("--depfile", type=Path, required=True, help="to list all the files read")
    parser.add_argument("--cython", nargs=argparse.REMAINDER, default=[], help="Cython's options")
    given = parser.parse_args()

    package, copy = given.package.resolve(), given.depfile.resolve().parent / "declarations/hotgrad"
    copy_declarations(package, copy)
    shared = [*given.cython, "-I", str(copy.parent)]
    jobs = [
        Job(source, output, shared + module_options(source.resolve(), package))
        for source, output in zip(given.sources, given.outputs, strict=True)
    ]
    stamp, options = given.depfile.with_suffix(".options"), " ".join(given.cython)
    if not stamp.exists() or stamp.read_text() != options:
        stamp.write_text(options)
    stale = [job for job in jobs if job.is_stale(stamp.stat().st_mtime)]
    with ProcessPoolExecutor() as pool:
        failed = [job for job, ok in zip(stale, pool.map(translate, stale), strict=True) if not ok]
    for job in failed:
        job.output.unlink(missing_ok=True)
    if not failed:
        read = {path.resolve() for job in jobs for path in job.files_read}
        originals = {package / x.relative_to(copy) if copy in x.parents else x for x in read}
        names = sorted(path.as_posix().replace(" ", "\\ ") for path in originals)
        given.depfile.write_text(f"{given.outputs[0].as_posix()}: {' '.join(names)}\n", "utf-8")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
