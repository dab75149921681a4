"""What is checked of every case.

1. Its values, gradients, tangents and second derivatives are PyTorch's, within the error bound.
2. Another thread count and another size of L3 give the same bits.
3. So does a replay, within the bound, when the trace was made on other data.
4. So do the two passes that a traced function replays under an outer tape.
5. So does the PyTorch back end, given the reference's code.
6. So do vmap and scan, where the other data is the example or the step before.
"""

import contextlib
import inspect
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch._dynamo

import hotgrad as hg
from hotgrad.control import fission
from hotgrad.kernels.system import debug as _debug
from hotgrad.kernels.system import threads as _threads
from hotgrad.torch import backend

from . import torch_programs
from .accuracy import share_of_bound
from .derivatives import Point, flat, in_hotgrad, in_torch, to_torch, torch_pull_back
from .draws import Draw
from .entries import ENTRIES
from .nestings import checks as nestings
from .operands import real

L3_BYTES = hg.get_config()["cache_bytes"][2]
SMALL_L3_BYTES = 4096  # so that outputs of a modest size are stored past the cache
MAPPED_CHANCE = 0.3
BACKEND_CHANCE = 0.03  # Dynamo takes as long as ten cases


@contextlib.contextmanager
def _machine(threads, l3_bytes=L3_BYTES):
    usual = hg.get_num_threads()
    hg.set_num_threads(threads)
    _threads.set_l3_bytes(l3_bytes)
    try:
        yield
    finally:
        hg.set_num_threads(usual)
        _threads.set_l3_bytes(L3_BYTES)


class Trial:
    """A case with two sets of data in the same layouts: `point` is judged, and `decoy` is not."""

    def __init__(self, name, seed):
        self.draw = draw = Draw(name, seed)
        self.case = case = ENTRIES[name].make_case(draw)
        self.threads = draw.pick(2, 2, 3, 4, 7)
        self.sources = [at for at, x in enumerate(case.operands) if x and x.differentiable]
        if case.stateful:
            self.sources = []
        elif self.sources and draw.chance(0.3):
            self.sources = [self.sources[at] for at in draw.axes(self.sources)]
        self.point, self.decoy = Point([], [], []), Point([], [], [])
        self._add("operands", case.operands)

    def _add(self, part, operands):
        for operand in operands:
            layout_seed = self.draw.integer(0, 2**31)
            for point in self.point, self.decoy:
                array = operand and operand.make(self.draw.rng, self.draw.dtype, layout_seed)
                getattr(point, part).append(array)

    def _bound(self, function):
        return function() if self.case.stateful else partial(function, **self.case.options or {})

    def expected(self):
        """PyTorch's results. Their shapes are needed to draw the upstream gradients, so do that."""
        function, operands = self._bound(self.case.theirs), self.point.map(to_torch).operands
        if self.case.stateful:
            function(*self.decoy.map(to_torch).operands)
        tensors = [operands[at].requires_grad_() for at in self.sources]
        found = {"values": flat(function(*operands))}
        floats = [y for y in found["values"] if y.is_floating_point()]
        if not floats:
            self.sources = []
        if self.sources:
            self._add("upstream", [real(tuple(y.shape), -1, 1) for y in floats])
            self._add("directions", [real(tuple(x.shape), -1, 1) for x in tensors])
            upstream, directions = (list(map(to_torch, part)) for part in self.point[1:])
            found |= in_torch(floats, tensors, upstream, directions)
        return {kind: [y.numpy(force=True) for y in results] for kind, results in found.items()}

    def actual(self, kind, traced=False):
        function = in_hotgrad(self._bound(self.case.ours), self.sources)[kind]
        function = hg.function(function) if traced else function
        if traced or self.case.stateful:
            function(*self.decoy.map(hg.asarray))
        results = function(*self.point.map(hg.asarray))
        assert not traced or function.cache_info().hits == 1, f"{kind}: the trace was not replayed"
        return [y.numpy() for y in results]

    def gradients_of_a_replay(self):
        function = hg.function(self._bound(self.case.ours))
        gradients = in_hotgrad(function, self.sources)["gradients"]
        gradients(*self.decoy.map(hg.asarray))
        return [y.numpy() for y in gradients(*self.point.map(hg.asarray))]

    def is_repeatable(self):
        """Whether it has operands to map over, and draws no random numbers."""
        before = hg.random.get_state().tolist()
        self.actual("values")
        has_operands = any(x is not None for x in self.point.operands)
        return has_operands and hg.random.get_state().tolist() == before

    def after_the_decoy(self, kind, how):
        function = in_hotgrad(self._bound(self.case.ours), self.sources)[kind]
        both = [
            [x if x is None else hg.stack([x, y]) for x, y in zip(*parts, strict=True)]
            for parts in zip(self.decoy.map(hg.asarray), self.point.map(hg.asarray), strict=True)
        ]
        if how == "vmap":
            results = hg.vmap(function)(*both)
        else:
            with mock.patch.object(fission, "FEWEST_STEPS", self.draw.pick(1, 3)):
                results = hg.scan(lambda _, parts: (None, function(*parts)), None, both)[1]
        return [y[1].numpy() for y in results]

    @torch._dynamo.config.patch(trace_numpy=False)  # its NumPy gets negative steps wrong
    def on_the_back_end(self):
        """The reference's own code, compiled, and so in float64."""
        torch._dynamo.reset()
        function = torch.compile(self._bound(self.case.theirs), backend=backend)
        operands, upstream, _ = self.point.map(to_torch)
        tensors = [operands[at].requires_grad_() for at in self.sources]
        found = {"values": flat(function(*operands))}
        if self.sources:
            floats = [y for y in found["values"] if y.is_floating_point()]
            found["gradients"] = torch_pull_back(floats, tensors, upstream, create_graph=False)
        return {kind: [y.numpy(force=True) for y in results] for kind, results in found.items()}

    def __str__(self):
        arrays = [
            "None" if x is None else f"{x.dtype}{list(x.shape)} with byte strides {x.strides}"
            for x in self.point.operands
        ]
        ours = self.case.ours
        closed = inspect.getclosurevars(ours).nonlocals if inspect.isfunction(ours) else {}
        options = (closed if "fuzz" in ours.__module__ else {}) | (self.case.options or {})
        options = {key: x for key, x in options.items() if len(repr(x)) < 200}
        settings = f"options {options}, derivatives by {self.sources}, {self.threads} threads"
        return "\n".join([*arrays, settings])


def _check(trial):
    expected = trial.expected()
    arrays = [*trial.point.operands, *expected["values"]]
    largest_size = max(1, *(x.size for x in arrays if x is not None))
    shares = [0.0]

    def compare(what, ours, theirs, dtype=trial.draw.dtype):
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            limits = dtype, largest_size, trial.case.unit
            shares.append(share_of_bound(f"{what}[{at}]", *pair, *limits))

    def compare_bits(what, ours, theirs):
        for at, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            same = one.tobytes() == other.tobytes()
            assert same, f"{what}[{at}]: {np.sum(one != other)} elements differ from one thread's"

    # Tracing costs more than the rest, so each case traces only one kind of derivative.
    traced_kinds = {"values", trial.draw.pick(*expected, list(expected)[min(len(expected) - 1, 1)])}
    with _machine(1):
        plain = {kind: trial.actual(kind) for kind in expected}
        traced = {kind: trial.actual(kind, True) for kind in expected if kind in traced_kinds}
    for kind in plain:
        compare(kind, plain[kind], expected[kind])
    for kind in traced:
        compare(f"traced {kind}", traced[kind], plain[kind])
    if "gradients" in plain and trial.draw.chance(0.3):
        compare("gradients of a replay", trial.gradients_of_a_replay(), plain["gradients"])
    with _machine(trial.threads, trial.draw.pick(L3_BYTES, SMALL_L3_BYTES)):
        for kind in plain:
            compare_bits(kind, trial.actual(kind), plain[kind])
        for kind in traced:
            compare_bits(f"traced {kind}", trial.actual(kind, True), traced[kind])
    if trial.case.operands and not trial.case.stateful and trial.draw.chance(BACKEND_CHANCE):
        for kind, results in trial.on_the_back_end().items():
            compare(f"the back end's {kind}", results, expected[kind], "float64")
    hg.random.seed(1 << 40)  # which no entry uses, so that one that draws is found out
    if not trial.case.stateful and trial.draw.chance(MAPPED_CHANCE) and trial.is_repeatable():
        kind, how = trial.draw.pick(*plain), trial.draw.pick("vmap", "vmap", "scan")
        compare(f"{kind} under {how}", trial.after_the_decoy(kind, how), expected[kind])
    return max(shares)


def check_case(name, seed):
    """Raise unless the case passes. Give its largest error, as a share of the bound."""
    assert _debug.POISONING, "hotgrad was imported without HOTGRAD_POISON=1"
    trial = None
    try:
        if name == torch_programs.NAME:
            return torch_programs.check_program(seed)
        if name == nestings.NAME:
            return nestings.check_nesting(seed)
        trial = Trial(name, seed)
        return _check(trial)
    except Exception as error:
        again = f"HOTGRAD_ISA={hg.get_config()['isa']} python -m fuzz {name}:{seed}"
        error.add_note(f"{trial or ''}\nTo run it again: {again}")
        raise
