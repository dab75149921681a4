"""Random programs of elementwise ops, views and assignments, whose fusion must change no value."""

import operator

import numpy as np
import pytest
from gpu_arrays import normal

import hotgrad as hg

SHAPE = 4, 8
UNARY = [
    lambda x: x[::-1],
    lambda x: x.T.reshape(SHAPE),
    lambda x: x.reshape(8, 4).T,
    lambda x: (x.reshape(-1) * 0.5).reshape(SHAPE),
    lambda x: (x.reshape(2, 2, 8) - x[:2, None]).reshape(SHAPE),
    lambda x: (x.T + 1).T,
    lambda x: x.at[1:].set(x[:-1]),
    lambda x: hg.concat([-x[:, 4:], x[:, :4]], 1),
    lambda x: hg.sort(x, 0),
    lambda x: x.astype("bfloat16").astype("float32"),
    lambda x: x.T.astype("bfloat16").astype("float32").T,
]
BINARY = [
    operator.add,
    operator.sub,
    lambda a, b: hg.maximum(a, b[1]),
    lambda a, b: a - b[:, 2:3],
    lambda a, b: hg.where(a > b, a, b[0, 0]),
]


def run(program, variables, opt, x):
    values = [x]
    for kind, first, second, which in program:
        operands = values[-4:] + values[:1] + variables
        a, b = operands[first % len(operands)], operands[second % len(operands)]
        if kind < 12:
            variables[which % 2].assign(a * 0.5 if second % 2 else UNARY[which % 3](a + 0))
        elif kind < 20:
            opt.step([values[-1], None])
        elif kind < 70:
            values.append(UNARY[which % len(UNARY)](a))
        else:
            values.append(BINARY[which % len(BINARY)](a, b))
    return [value + 0 for value in values[::3] + values[-1:]]


@pytest.mark.filterwarnings("error")  # such as that the function runs eagerly
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 16))]
)
def test_a_fused_step_gives_what_the_cpu_s_plain_ops_do(seed):
    program, histories = np.random.default_rng(seed).integers(100, size=(16, 4)).tolist(), []
    for device, wrapped in ("cpu", lambda function: function), ("cuda", hg.function):
        variables = [hg.Variable(hg.tensor(normal(SHAPE, seed=x), device=device)) for x in (8, 9)]
        opt = hg.optim.SGD(variables, 0.5)
        step = wrapped(lambda x, variables=variables, opt=opt: run(program, variables, opt, x))
        histories.append([])
        for call in range(5):
            results = step(hg.tensor(normal(SHAPE, seed=call), device=device))
            histories[-1] += [x.numpy() for x in results + variables]
    np.testing.assert_array_equal(*histories)
