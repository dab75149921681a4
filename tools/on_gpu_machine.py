"""Tests or benchmarks hotgrad on a GPU machine, with what is installed there and no network.

    python tools/on_gpu_machine.py test
    python tools/on_gpu_machine.py benchmark

Each builds with meson, or takes a wheel, ends within its time, and writes one report.
"""

import os
import shutil
from pathlib import Path

from offline import IN_PARALLEL, PYTEST, Report, environment_for, install, parser_for

HOT_KERNELS = "tests/cuda/on_gpu/test_hot_kernels.py"


def cuda_home() -> dict[str, str]:
    """Without NVIDIA's wheels, Numba finds its compiler only in the toolkit that this names."""
    if "CUDA_HOME" not in os.environ and (nvcc := shutil.which("nvcc")):
        return {"CUDA_HOME": str(Path(nvcc).resolve().parents[1])}
    return {}


def test(report: Report, cuda: str, extra: list[str]) -> bool:
    pytest = *PYTEST, f"--cuda={cuda}", *extra, *IN_PARALLEL
    hot = report.run("the hot kernels", *pytest, HOT_KERNELS)
    # A file that needs an absent package is reported, and the others still run.
    rest = f"--ignore={HOT_KERNELS}", "--continue-on-collection-errors"
    return report.run("the other tests", *pytest, *rest) and hot


def benchmark(report: Report, extra: list[str]) -> bool:
    files = "benchmarks/test_gpu.py", "benchmarks/test_gpu_host.py"
    options = "--benchmark", "--system-allocator", "--quick", f"--results={report.path}.json"
    return report.run("benchmarks", *PYTEST, *options, *files, *extra)


def main() -> None:
    parser = parser_for(__doc__, "build/gpu")
    parser.add_argument("command", choices=["test", "benchmark"])
    parser.add_argument(
        "--cuda", choices=["gpu", "compiled"], default="gpu", help="`compiled` needs no GPU"
    )
    options, extra = parser.parse_known_args()
    folder = options.folder.resolve()
    path = (options.report or folder / f"{options.command}.txt").resolve()
    report = Report(path, options.minutes, environment_for(folder) | cuda_home())
    if shutil.which("nvidia-smi"):
        report.run("the GPU", "nvidia-smi")
    passed = install(report, folder, options.wheel) and (
        test(report, options.cuda, extra) if options.command == "test" else benchmark(report, extra)
    )
    report.finish(passed)


if __name__ == "__main__":
    main()
