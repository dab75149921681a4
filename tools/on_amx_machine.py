"""Tests and measures the AMX kernels, with what is installed on the machine and no network.

    python tools/on_amx_machine.py

It builds with meson, or takes a wheel, ends within its time, and writes one report. Without AMX it
still runs everything, on what the processor has, and then fails.
"""

import sys

from offline import IN_PARALLEL, PYTEST, Report, environment_for, install, parser_for

IS_CHOSEN = "import hotgrad as hg; hg.show_config(); assert hg.get_config()['autocast'] == 'amx'"
TESTS = [f"tests/kernels/test_{name}.py" for name in ("amx", "bfloat16_products", "packed")]
BENCHMARKS = "benchmarks/test_bfloat16.py", "-k", "autocast_steps or bfloat16_products"


def main() -> None:
    options, extra = parser_for(__doc__, "build/amx").parse_known_args()
    folder = options.folder.resolve()
    path = (options.report or folder / "report.txt").resolve()
    report = Report(path, options.minutes, environment_for(folder))
    if not install(report, folder, options.wheel):
        report.finish(False)
    timing = "--benchmark", "--system-allocator", "--quick", f"--results={path}.json"
    outcomes = [
        report.run("AMX is chosen", sys.executable, "-c", IS_CHOSEN),
        report.run("tests", *PYTEST, *IN_PARALLEL, *TESTS, *extra),
        report.run("benchmarks", *PYTEST, *timing, *BENCHMARKS, *extra),
    ]
    report.finish(all(outcomes))


if __name__ == "__main__":
    main()
