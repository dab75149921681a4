"""Check the PyTorch backend against eager PyTorch, on the samples of PyTorch's operator database.

Values, dtypes, strides, gradients, second derivatives and the inputs afterwards must agree, and
where eager PyTorch raises an error the backend must too.
"""

import argparse
import functools
import logging
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from .torch_samples import Sample

OPS = {op.full_name: op for op in op_db}
OTHER_DTYPES = torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool
FEW = 4  # samples of each of those dtypes, or one if the op stays in PyTorch
TWICE = 12  # samples of an op's first dtype whose second derivatives are checked


def spread(items, count):
    """At most `count`, evenly spaced. None means all."""
    if count is None or len(items) <= count:
        return items
    return [items[at * len(items) // count] for at in range(count)]


def _samples(op, dtype):
    torch.manual_seed(0)
    return list(op.sample_inputs_func(op, "cpu", dtype, requires_grad=False))


def _calls(op, limit, counts):
    """Each has a label, PyTorch's sample, a dtype to cast its floats to, and `twice`."""
    supported = op.supported_dtypes("cpu")
    dtypes = [each for each in (torch.float32, *OTHER_DTYPES) if each in supported]
    for dtype in dtypes:
        few = FEW if limit is None and counts["samples that hotgrad takes"] else 1
        count = limit if dtype == dtypes[0] else few
        samples = spread(list(enumerate(_samples(op, dtype))), count)
        twice = dict(spread(samples, TWICE if dtype == dtypes[0] else int(dtype == torch.float64)))
        for at, sample in samples:
            yield f"{dtype} sample {at}", sample, None, at in twice
    # A dtype that PyTorch refuses must be refused, though tracing often lets it pass.
    for dtype in (each for each in OTHER_DTYPES if dtypes and each not in supported):
        for at, sample in spread(list(enumerate(_samples(op, dtypes[0]))), 1):
            yield f"sample {at} as {dtype}", sample, dtype, False
    if op.error_inputs_func is not None:
        for at, error in spread(list(enumerate(op.error_inputs_func(op, "cpu"))), limit):
            yield f"invalid input {at}", error.sample_input, None, False


def check_op(name, limit=None):
    """Give counts of what was checked, and a line for each difference."""
    op, counts, differences = OPS[name], Counter(), []
    is_elementwise = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)
    quiet = mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
    with warnings.catch_warnings(action="ignore"), quiet:
        for label, given, dtype, twice in _calls(op, limit, counts):
            sample = Sample(op.op, given, dtype, is_elementwise)
            try:
                found = sample.differences(counts, through_dynamo=False, twice=twice)
                if sample.is_taken and not counts["samples through torch.compile"]:
                    found += sample.differences(counts, through_dynamo=True, twice=twice)
            except Exception as error:  # which must not end a long run
                found = [f"the check itself failed: {error!r:.300}"]
            differences += [f"{name}, {label}, {each}" for each in found]
    counts.update({"ops": 1, "ops that hotgrad takes": counts["samples that hotgrad takes"] > 0})
    return counts, differences


def main(argv=None):
    parser = argparse.ArgumentParser("python -m fuzz.operator_database", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OPS, metavar="NAME", help="these ops")
    parser.add_argument("--samples", type=int, help="at most this many for each op")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    arguments = parser.parse_args(argv)
    check = functools.partial(check_op, limit=arguments.samples)
    start, totals, failed = time.monotonic(), Counter(), []
    names, context = arguments.only or list(OPS), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context, torch.set_num_threads, (1,)) as pool:
        results = pool.map(check, names) if arguments.jobs > 1 else map(check, names)
        for name, (counts, differences) in zip(names, results, strict=True):
            totals.update(counts, differences=len(differences))
            if differences:
                failed.append(name)
                print(*differences, sep="\n", flush=True)
    for what, count in sorted(totals.items()):
        print(f"{count:9,}  {what}")
    print(f"It took {time.monotonic() - start:.0f} s.", *(["FAILED:", *failed] if failed else []))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
