"""Ordinary numerical programs, each written once for `hg.function` and for `jax.jit`."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ..harness.timing import Case


def _normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def hmm(m, steps, states=8):
    """The gradient of a Gaussian hidden Markov model's likelihood, by the forward algorithm."""

    def log_likelihood(parameters, observed):
        logits, means = parameters
        moves = logits - m.logsumexp(logits, axis=1, keepdims=True)

        def step(belief, y):
            return m.logsumexp(belief[:, None] + moves, axis=0) - 0.5 * (y - means) ** 2, None

        return m.logsumexp(m.scan(step, -0.5 * means**2, observed)[0])

    return m.grad(log_likelihood), [(_normal(states, states), _normal(states)), _normal(steps)]


def kalman(m, steps):
    """The gradient of a Kalman filter's likelihood, with 4 states and 2 measurements."""

    def log_likelihood(parameters, first, observed):
        motion, sensor, motion_noise, sensor_noise = parameters

        def step(state, y):
            mean, covariance = motion @ state[0], motion @ state[1] @ motion.T + motion_noise
            surprise, cross = y - sensor @ mean, sensor @ covariance
            spread = cross @ sensor.T + sensor_noise
            gain = m.linalg.solve(spread, cross).T
            misfit = surprise @ m.linalg.solve(spread, surprise) + m.linalg.slogdet(spread)[1]
            return (mean + gain @ surprise, covariance - gain @ cross), misfit

        return -0.5 * m.xp.sum(m.scan(step, first, observed)[1])

    parameters = 0.9 * np.eye(4) + 0.02 * _normal(4, 4), _normal(2, 4), 0.1 * np.eye(4), np.eye(2)
    return m.grad(log_likelihood), [parameters, (np.zeros(4), np.eye(4)), _normal(steps, 2)]


def filling(m, rows, width=64):
    """Fill a buffer row by row from a table, in float32, and take the gradient by that table."""

    def loss(table, order):
        def step(buffer, i):
            return buffer.at[i].set(m.xp.tanh(table[i] + 0.5 * buffer[i - 1])), None

        return m.xp.sum(m.scan(step, m.xp.zeros_like(table), order)[0] ** 2)

    return m.grad(loss), [_normal(rows, width, dtype="float32"), np.arange(rows)]


def gaussian_process(m, points):
    """The gradient of the marginal likelihood by a kernel's three hyperparameters."""

    def loss(logs, x, y):
        scale, length, noise = m.xp.exp(logs)
        kernel = scale * m.xp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        factor = m.linalg.cholesky(kernel + noise * m.xp.eye(points, dtype="float64"))
        whitened = m.solve_triangular(factor, y, lower=True)
        return 0.5 * whitened @ whitened + m.xp.sum(m.xp.log(m.linalg.diagonal(factor)))

    x = 3 * _normal(points)
    return m.grad(loss), [np.array([0.0, 0.0, -2.0]), x, np.sin(x) + _normal(points, seed=1) / 9]


def hmc(m, dimensions, leaps=32):
    """One transition of Hamiltonian Monte Carlo, for a logistic regression on 200 points."""

    def energy(position, signed_rows):
        return m.xp.sum(m.softplus(-(signed_rows @ position))) + 0.5 * position @ position

    def transition(position, momentum, threshold, rows):
        def leap(state, _):
            middle = state[1] - 0.01 * state[2]
            moved = state[0] + 0.02 * middle
            slope = m.grad(energy)(moved, rows)
            return (moved, middle - 0.01 * slope, slope), None

        start = position, momentum, m.grad(energy)(position, rows)
        proposal, final, _ = m.scan(leap, start, None, length=leaps)[0]
        before = energy(position, rows) + 0.5 * momentum @ momentum
        after = energy(proposal, rows) + 0.5 * final @ final
        return m.xp.where(before - after > threshold, proposal, position)

    start = _normal(dimensions) / 9, _normal(dimensions, seed=1)
    return transition, [*start, np.array(-9.0), _normal(200, dimensions, seed=2)]


def per_example(m, batch, widths=(64, 128, 128, 10)):
    """An MLP's gradient for each example of a batch, in float32."""

    def loss(layers, x, target):
        for weight, bias in layers[:-1]:
            x = m.xp.tanh(x @ weight + bias)
        logits = x @ layers[-1][0] + layers[-1][1]
        return m.logsumexp(logits) - logits @ target

    layers = [
        (_normal(*shape, dtype="float32") / 9, np.zeros(shape[1], "float32"))
        for shape in zip(widths, widths[1:], strict=False)  # noqa: RUF007
    ]
    targets = np.eye(widths[-1], dtype="float32")[np.arange(batch) % widths[-1]]
    inputs = _normal(batch, widths[0], dtype="float32")
    return m.vmap(m.grad(loss), (None, 0, 0)), [layers, inputs, targets]


def hessian(m, size):
    """Of a logistic regression's loss on 500 points, plus Rosenbrock's function."""

    def loss(x, rows):
        valley = 100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2
        return m.xp.sum(m.softplus(rows @ x)) + m.xp.sum(valley)

    return m.hessian(loss), [_normal(size) / 9, _normal(500, size, seed=1)]


PROGRAMS = {
    "HMM, 5,000 steps": (hmm, 5000),
    "Kalman filter, 5,000 steps": (kalman, 5000),
    "filling a buffer, 8,000 steps": (filling, 8000),
    "Gaussian process, 200 points": (gaussian_process, 200),
    "Gaussian process, 1,000 points": (gaussian_process, 1000),
    "HMC, 50 dimensions": (hmc, 50),
    "per-example gradients, batch 128": (per_example, 128),
    "Hessian, 200x200": (hessian, 200),
}


def _hotgrad():
    import hotgrad as hg

    names = "grad hessian linalg logsumexp scan softplus vmap".split()
    return SimpleNamespace(
        **{name: getattr(hg, name) for name in names},
        xp=hg,
        solve_triangular=hg.linalg.solve_triangular,
        array=hg.tensor,
        compiled=hg.function,
        finished=lambda results: results,
    )


def _jax():
    from ..frameworks.jax_side import jax

    return SimpleNamespace(
        **{name: getattr(jax, name) for name in ("grad", "hessian", "vmap")},
        linalg=jax.numpy.linalg,
        logsumexp=jax.nn.logsumexp,
        scan=jax.lax.scan,
        softplus=jax.nn.softplus,
        xp=jax.numpy,
        solve_triangular=jax.scipy.linalg.solve_triangular,
        array=jax.numpy.array,
        compiled=jax.jit,
        finished=jax.block_until_ready,
    )


def _converted(array, tree):
    if isinstance(tree, np.ndarray):
        return array(tree)
    return type(tree)(_converted(array, part) for part in tree)


def _leaves(tree):
    return [x for part in tree for x in _leaves(part)] if type(tree) in (list, tuple) else [tree]


@dataclass(frozen=True)
class Program(Case):
    name: str
    longer: int = 1  # a factor on its size
    tolerance = 1e-4

    def prepare(self, library):
        m, (build, size) = _jax() if library == "jax" else _hotgrad(), PROGRAMS[self.name]
        function, arguments = build(m, size * self.longer)
        compiled, arguments = m.compiled(function), _converted(m.array, arguments)
        return lambda: tuple(_leaves(m.finished(compiled(*arguments))))


def warm_up_seconds(case):
    """How much longer than a later call the slowest of the first ones takes. One of them traces."""
    work, times = case.prepare("hotgrad"), []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return max(times[:4]) - min(times[4:])
