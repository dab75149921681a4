"""Measurements of the process as a whole."""

import subprocess
import sys
import time

from ..harness.worker import environment
from .kernels import product

TIMED_IMPORT = """
import time, numpy
start = time.perf_counter()
import hotgrad
print(time.perf_counter() - start)
"""


def import_seconds(variables=()):
    """The first call leaves bytecode for the later ones, as an install would."""
    settings = environment(PYTHONDONTWRITEBYTECODE="", **dict(variables))
    command = [sys.executable, "-c", TIMED_IMPORT]
    return float(subprocess.check_output(command, env=settings))


def idle_share(naps=8, nap_seconds=0.1):
    """The share of one core that this process uses while it sleeps between products."""
    work = product(512, 512, 512).prepare("hotgrad")
    time.sleep(0.2)  # OpenBLAS's threads spin for a while after NumPy is imported
    used = 0.0
    for _ in range(naps):
        work()
        start = time.process_time()
        time.sleep(nap_seconds)
        used += time.process_time() - start
    return used / (naps * nap_seconds)
