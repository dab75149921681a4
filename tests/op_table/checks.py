"""The checks that every row of the op table passes."""

import contextlib
import re

import numpy as np
import pytest

import hotgrad as hg

TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
STEP = 1e-6


def plain(function):
    """The `wrap` that changes nothing."""
    return function


def replayed(function):
    """The `wrap` that traces a function on zeros, and then replays it on the real operands."""

    def call(*tensors):
        traced = hg.function(function)
        traced(*map(hg.zeros_like, tensors))
        results = traced(*tensors)
        assert traced.cache_info().hits == 1
        return results

    return call


def on(device, inner=plain):
    """The `wrap` that runs a function on a device, and sees that its results are there."""

    def wrap(function):
        def call(*tensors):
            # With operands the ops must find the device, and without they are told it.
            with contextlib.nullcontext() if tensors else hg.device(device):
                results = inner(function)(*(tensor.to(device) for tensor in tensors))
            assert all(result.device == device for result in results)
            return results

        return call

    return wrap


def _every_other(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


LAYOUTS = {
    "contiguous": plain,
    "fortran": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "every other": _every_other,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
}


@contextlib.contextmanager
def _describing(row, call, detail=""):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in {row.name}{call} {detail}")
        raise


def _run(function, arrays, wrap):
    outputs = wrap(function)(*map(hg.asarray, arrays))
    assert all(isinstance(output, hg.Tensor) for output in outputs)
    return [output.numpy() for output in outputs]


def _reference(row, call):
    def evaluate(*arrays):
        with np.errstate(all="ignore"):
            return [np.asarray(output) for output in call.bind(row.reference)(*arrays)]

    return evaluate


def assert_rounded_once(actual, exact):
    """Each bfloat16 is within half a unit in its last place, and float32's own error.

    A function of several ops needs the decorator `rounded_once` for that.
    """
    scale = np.abs(exact[np.isfinite(exact)]).max(initial=0.1)
    np.testing.assert_allclose(actual.astype(float), exact, rtol=2**-8 + 2e-5, atol=2e-6 * scale)


def _assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        assert actual.dtype == ("int64" if expected.dtype == "uint64" else expected.dtype)
        np.testing.assert_array_equal(actual, expected)
        return
    assert actual.dtype == dtype
    if dtype == "bfloat16":
        assert_rounded_once(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    tolerance = TOLERANCE[dtype]
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale / 10)


def check_values(row, dtype, layout="contiguous", wrap=plain, calls=None):
    """The op's values, shapes and dtypes are those of its reference, worked out in float64."""
    for call in row.samples if calls is None else calls:
        with _describing(row, call, f"{dtype}, {layout}"):
            arrays = [LAYOUTS[layout](a) if a.ndim else a for a in call.draw(dtype)]
            exact = [
                array if operand.dtype or dtype in row.keeps else array.astype(np.float64)
                for operand, array in zip(call.operands, arrays, strict=True)
            ]
            expected = _reference(row, call)(*exact)
            actual = _run(call.bind(row.function), arrays, wrap)
            inherits = "float" in dtype and any(not operand.dtype for operand in call.operands)
            result_dtype = call.arguments[1].get("dtype", dtype if inherits else "float32")
            for ours, theirs in zip(actual, expected, strict=True):
                _assert_close(ours, theirs, result_dtype)


def _floats(outputs):
    return [output for output in outputs if "float" in output.dtype.name]


def _pullback(function, count, sources):
    """Return the function from `count` operands, then seeds, to the gradients of `sources`."""

    def gradients(*tensors):
        watched = [tensors[i] for i in sources]
        with hg.GradientTape() as tape:
            for source in watched:
                tape.watch(source)
            outputs = _floats(function(*tensors[:count]))
        seeds = list(tensors[count:])
        return tape.gradient(outputs, watched, output_gradients=seeds, unconnected="zero")

    return gradients


def _pushforward(function, count, sources):
    """Return the function from `count` operands, then tangents, to the outputs' tangents."""

    def tangents(*tensors):
        def of_sources(*moved):
            replaced = dict(zip(sources, moved, strict=True))
            return _floats(function(*(replaced.get(i, tensors[i]) for i in range(count))))

        return hg.jvp(of_sources, [tensors[i] for i in sources], tensors[count:])[1]

    return tangents


class _Problem:
    """A function of tensors, the same function of arrays, and the point to check them at."""

    def __init__(self, function, numeric, arrays, sources, rng):
        self.function, self.numeric, self.arrays, self.sources = function, numeric, arrays, sources
        self.rng = rng
        self.seeds = [rng.standard_normal(y.shape) for y in _floats(numeric(*arrays))]
        self.directions = [rng.standard_normal(arrays[i].shape) for i in sources]
        self.pullback = _pullback(function, len(arrays), sources)

    def slopes(self, moves):
        """Central differences of every output, along a direction for each moved operand."""

        def at(step):
            moved = [
                np.asarray(array + step * moves[i]) if i in moves else array
                for i, array in enumerate(self.arrays)
            ]
            return _floats(self.numeric(*moved))

        return [(up - down) / (2 * STEP) for up, down in zip(at(STEP), at(-STEP), strict=True)]

    def gradient_problem(self):
        """The gradient as a function of the operands and of the seeds."""
        arrays = [*self.arrays, *self.seeds]
        sources = [*self.sources, *range(len(self.arrays), len(arrays))]

        def numeric(*values):
            return _run(self.pullback, values, plain)

        return _Problem(self.pullback, numeric, arrays, sources, self.rng)

    def check_reverse(self, wrap):
        gradients = _run(self.pullback, [*self.arrays, *self.seeds], wrap)
        for i, gradient, direction in zip(self.sources, gradients, self.directions, strict=True):
            assert (gradient.shape, gradient.dtype) == (self.arrays[i].shape, np.float64)
            pairs = zip(self.slopes({i: direction}), self.seeds, strict=True)
            expected = sum(np.vdot(slope, seed) for slope, seed in pairs)
            assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-6, abs=1e-6), (
                f"gradient of operand {i}"
            )

    def check_forward(self, wrap):
        everything = dict(zip(self.sources, self.directions, strict=True))
        alone = [{i: move} for i, move in everything.items()] if len(everything) > 1 else []
        for moves in [everything, *alone]:
            pushforward = _pushforward(self.function, len(self.arrays), list(moves))
            tangents = _run(pushforward, [*self.arrays, *moves.values()], wrap)
            for tangent, slope in zip(tangents, self.slopes(moves), strict=True):
                assert (tangent.shape, tangent.dtype) == (slope.shape, np.float64)
                np.testing.assert_allclose(tangent, slope, rtol=1e-6, atol=1e-6)

    def check_float32(self, wrap):
        wide = [*self.arrays, *self.seeds]
        narrow = [a.astype(np.float32) if a.dtype == np.float64 else a for a in wide]
        rounded = [a.astype(np.float64) if a.dtype == np.float32 else a for a in narrow]
        expected = _run(self.pullback, rounded, plain)
        for ours, theirs in zip(_run(self.pullback, narrow, wrap), expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, np.float32)
            scale = np.abs(theirs).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * scale)

    def check_bfloat16(self, wrap):
        """A rule of several ops rounds after each, so this allows a few roundings."""
        wide = [*self.arrays, *self.seeds]
        narrow = [a.astype(hg.bfloat16) if a.dtype == np.float64 else a for a in wide]
        rounded = [a.astype(np.float64) if a.dtype == hg.bfloat16 else a for a in narrow]
        expected = _run(self.pullback, rounded, plain)
        for ours, theirs in zip(_run(self.pullback, narrow, wrap), expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, hg.bfloat16)
            scale = np.abs(theirs).max(initial=1)
            np.testing.assert_allclose(ours.astype(float), theirs, rtol=2**-6, atol=2**-7 * scale)


def _walk(row, check, order, wrap):
    checked = 0
    for call in row.samples:
        sources = [i for i, operand in enumerate(call.operands) if operand.differentiable]
        if not sources:
            continue
        with _describing(row, call, f"order {order}"):
            arrays = call.draw("float64")
            rng = call.rng().spawn(1)[0]
            problem = _Problem(call.bind(row.function), _reference(row, call), arrays, sources, rng)
            if problem.seeds:
                for _ in range(order - 1):
                    problem = problem.gradient_problem()
                check(problem, wrap)
                checked += 1
    assert checked, f"{row.name} has no sample to differentiate"


def check_reverse(row, order=1, wrap=plain):
    """The tape agrees with central differences, on random seeds and directions.

    The first order differences the reference. Each later one differences the order before,
    by its operands and by its seeds.
    """
    _walk(row, _Problem.check_reverse, order, wrap)


def check_forward(row, order=1, wrap=plain):
    """Forward mode agrees with central differences. At order 2 it runs over the tape."""
    _walk(row, _Problem.check_forward, order, wrap)


def check_float32_gradients(row, wrap=plain):
    """float32 operands get float32 gradients, close to the float64 ones."""
    _walk(row, _Problem.check_float32, 1, wrap)


def check_bfloat16_gradients(row, wrap=plain):
    """The same for bfloat16, against float64 on the rounded operands."""
    _walk(row, _Problem.check_bfloat16, 1, wrap)


def check_bad_inputs(row, wrap=plain):
    """Each bad call raises its error, which names the op and what is at fault."""
    for bad in row.bad:
        with _describing(row, bad.call):
            with pytest.raises(bad.error) as raised:
                _run(bad.call.bind(row.function), bad.call.draw("float32"), wrap)
            assert row.name in str(raised.value)
            assert re.search(bad.says, str(raised.value))
