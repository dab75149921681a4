"""Options of the whole project: `pytest` runs tests/, `pytest --benchmark` runs benchmarks/."""

import os
import sys
from pathlib import Path

import pytest

# hotgrad reads this when it is imported, which another conftest.py may do before any hook runs.
os.environ.setdefault("HOTGRAD_POISON", "1")

BENCHMARKS = Path(__file__).parent / "benchmarks"
ON_GPU = Path(__file__).parent / "tests/cuda/on_gpu"
HARDWARE_MARKS = {
    "gpu": "needs a CUDA device",
    "hardware": "needs a processor or a machine that not everyone has",
}
SYSTEM_MARKS = {
    "posix": ("needs fork, signals, links or sparse files", os.name == "posix"),
    "linux": ("needs /proc", sys.platform == "linux"),
}


def pytest_addoption(parser):
    group = parser.getgroup("hotgrad")
    group.addoption("--benchmark", action="store_true", help="run benchmarks/ instead of tests/")
    group.addoption(
        "--peers",
        metavar="LIST",
        help="benchmark beside these only: none, or some of "
        "numpy,torch,compile,torch-bf16,compile-bf16,jax,onnxruntime",
    )
    group.addoption(
        "--release",
        action="store_true",
        help="benchmark beside the last release too: HOTGRAD_RELEASE, or else one built in build/",
    )
    group.addoption("--system-allocator", action="store_true", help="benchmark without tcmalloc")
    group.addoption("--quick", action="store_true", help="benchmark in fewer, shorter rounds")
    group.addoption("--results", metavar="PATH", help="write the benchmark results as JSON")
    group.addoption(
        "--cuda",
        choices=["simulator", "compiled", "gpu"],
        help="run tests/cuda/on_gpu/ instead of the other tests, with the kernels run this way",
    )
    group.addoption(
        "--microkernel",
        metavar="NAME",
        help="multiply on this one, named or in a module's file, wherever its precision is allowed",
    )
    group.addoption(
        "--no-skips",
        action="store_true",
        help="fail every skipped test that is not marked gpu or hardware",
    )


class SkipsFail:
    """Turns a skip into a failure, so that a missing optional package cannot hide tests."""

    @staticmethod
    def _judge(node, report):
        excused = hasattr(report, "wasxfail") or any(map(node.get_closest_marker, HARDWARE_MARKS))
        if report.skipped and not excused:
            report.outcome = "failed"
            report.longrepr = f"--no-skips, and not marked gpu or hardware: {report.longrepr[-1]}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        return self._judge(item, (yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        return self._judge(collector, (yield))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    for name, meaning in HARDWARE_MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    for name, (meaning, _) in SYSTEM_MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.option.no_skips:
        config.pluginmanager.register(SkipsFail())
    config.addinivalue_line("markers", "slow: takes long under the simulator, so CI leaves it out")
    config.addinivalue_line("markers", "unsanitized: cannot run under a sanitizer")
    if config.option.cuda:
        os.environ["NUMBA_ENABLE_CUDASIM"] = str(int(config.option.cuda == "simulator"))
        if config.args_source is not pytest.Config.ArgsSource.ARGS:
            config.args = [str(ON_GPU)]
    if config.option.benchmark:
        if "hotgrad" in sys.modules and os.environ["HOTGRAD_POISON"] == "1":
            raise pytest.UsageError("--benchmark: a conftest.py imported hotgrad in poison mode")
        os.environ["HOTGRAD_POISON"] = "0"
        if not config.pluginmanager.hasplugin("benchmark"):
            config.addinivalue_line("markers", "benchmark: for pytest-benchmark, which is absent")
        elif not (config.option.benchmark_verbose or config.option.benchmark_compare):
            config.option.benchmark_quiet = True  # its own table has no peers in it
        if config.args_source is not pytest.Config.ArgsSource.ARGS:
            config.args = [str(BENCHMARKS)]
        config.pluginmanager.import_plugin("benchmarks.harness.plugin")


def pytest_runtest_setup(item):
    for name, (meaning, is_here) in SYSTEM_MARKS.items():
        if not is_here and item.get_closest_marker(name):
            pytest.skip(meaning)


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_relative_to(BENCHMARKS) and not config.option.benchmark:
        return True
    return (collection_path.is_relative_to(ON_GPU) and not config.option.cuda) or None
