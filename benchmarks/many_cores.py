"""Lists the kernels of a step on 16 modelled cores, the worst first. See `cases/scaling.py`."""

import argparse

from .cases.scaling import MODELS, forecast, total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--library", choices=["traced", "traced-bf16"], default="traced")
    options = parser.parse_args()
    for name in options.models:
        (costs,) = forecast(name, options.library)
        print(f"{name + ', modelled':32} speed-up      ms  serial    lost    jobs  MB crossed")
        for kernel, cost in [("the whole step", total(costs)), *costs.items()][:16]:
            times = "".join(f"{ns / 1e6:8.2f}" for ns in (cost.shared, cost.serial, cost.lost))
            counts = f"{cost.jobs:8}{cost.crossed_bytes / 1e6:12.1f}"
            print(f"  {kernel:30.30} {cost.speed_up:8.2f}{times}{counts}")


if __name__ == "__main__":
    main()
