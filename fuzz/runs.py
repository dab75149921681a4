"""Many cases, in worker processes, since a process chooses its instruction set only once."""

import faulthandler
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch

from hotgrad.kernels.system import debug as _debug

from . import torch_programs
from .checks import check_case
from .entries import ENTRIES
from .nestings.checks import NAME as NESTING

WEIGHTS = {name: entry.weight for name, entry in ENTRIES.items()} | {torch_programs.NAME: 6}


class Outcome(NamedTuple):
    case: str
    failure: str | None
    share_of_bound: float
    path_counts: dict[str, int]


def schedule(count, seed, names=None):
    """`count` pairs of an entry's name and a seed. Every entry has a turn before any has two."""
    names = names or list(WEIGHTS)
    most = max(WEIGHTS[name] for name in names)
    turns = [name for turn in range(most) for name in names if WEIGHTS[name] > turn]
    return [(turns[at % len(turns)], seed * 1_000_000 + at) for at in range(count)]


def schedule_nestings(count, seed):
    return [(NESTING, seed * 1_000_000 + at) for at in range(count)]


def _start_worker():
    faulthandler.enable()
    torch.set_num_threads(1)
    _debug.set_path_counting(True)


def _run_case(name, seed):
    failure, share = None, 0.0
    try:
        share = check_case(name, seed)
    except AssertionError as error:
        failure = "".join(traceback.format_exception_only(error))
    except Exception:
        failure = traceback.format_exc()
    return Outcome(f"{name}:{seed}", failure, share, _debug.take_path_counts())


def run_cases(cases, isa, jobs):
    """Yield an outcome for each case, in order."""
    os.environ["HOTGRAD_ISA"] = isa
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        futures = [pool.submit(_run_case, *case) for case in cases]
        for future in futures:
            yield future.result()
    except BrokenProcessPool:
        lost = [case for case, future in zip(cases, futures, strict=True) if future.exception()]
        suspects = " ".join(f"{name}:{seed}" for name, seed in lost[:jobs])
        raise SystemExit(f"A worker crashed on {isa}, in one of: {suspects}") from None
    finally:
        pool.shutdown(cancel_futures=True)
