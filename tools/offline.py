"""What the commands for a machine with no network share: a build, a deadline and a report."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = sys.executable, "-m", "pytest", "-q", "--tb=short"
IN_PARALLEL = "--numprocesses=logical", "--maxprocesses=16", "--dist=worksteal"
SECONDS_TO_SUM_UP = 15  # that pytest gets after it is interrupted


class Report:
    """Runs commands until a deadline, and keeps what they print."""

    def __init__(self, path: Path, minutes: float, environment: dict[str, str]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.environment = path, environment
        self.deadline, self.outcomes = time.monotonic() + 60 * minutes, list[str]()
        path.write_text("")

    def note(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def run(self, title: str, *command: object) -> bool:
        self.note(f"\n=== {title}")
        start = time.monotonic()
        with self.path.open("a") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env=self.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            outcome = (
                "failed" if process.wait(self.deadline - start - SECONDS_TO_SUM_UP) else "passed"
            )
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            outcome = "cut short"
            _stop(process)
        self.outcomes.append(f"{title}: {outcome}, after {time.monotonic() - start:.0f} s")
        print(self.outcomes[-1], flush=True)
        return outcome == "passed"

    def finish(self, passed: bool) -> None:
        self.note("\n".join(["\n=== summary", *self.outcomes, f"The report is {self.path}"]))
        sys.exit(not passed)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupted pytest still lists the failures so far."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(SECONDS_TO_SUM_UP)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)


def install(report: Report, folder: Path, wheel: Path | None) -> bool:
    site, build = folder / "site", folder / "build"
    if wheel is not None:
        shutil.rmtree(site, ignore_errors=True)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        return True
    meson = sys.executable, "-m", "mesonbuild.mesonmain"
    options = f"-Dpython.platlibdir={site}", f"-Dpython.purelibdir={site}", "-Dtargets=native"
    return report.run(
        "configure", *meson, "setup", "--reconfigure", build, "-Db_ndebug=true", *options
    ) and report.run("build", *meson, "install", "-C", build, "--quiet")


def environment_for(folder: Path) -> dict[str, str]:
    tools = Path(sys.executable).parent
    given = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(folder / "site")}
    return os.environ | given


def parser_for(description: str | None, folder: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other arguments go to pytest.",
    )
    parser.add_argument("--wheel", type=Path, help="use this in place of a build")
    parser.add_argument("--folder", type=Path, default=ROOT / folder, help="to build in")
    parser.add_argument("--report", type=Path, help="by default, a text file in that folder")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which it stops")
    return parser
