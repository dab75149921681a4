"""Stress on the pool, and on all that Python threads share."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import small_models
import threadpoolctl
from test_process import run

import hotgrad as hg
from hotgrad import kernels

FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")


def test_many_threads_call_at_once_while_the_pool_grows_shrinks_and_sleeps():
    def work(number):
        if number % 16 == 0:
            hg.set_num_threads(1 + number % 7)
        a = np.full((150, 150), number, np.float32)
        tall = np.full((3000, 40), number, np.float32)
        assert np.all(kernels.matmul(a, a) == 150 * number**2)
        assert np.all(kernels.bias_add_grad(kernels.bias_add(tall, tall[0])) == 6000 * number)
        loss, _ = kernels.softmax_cross_entropy(tall, np.zeros(3000, int))
        np.testing.assert_allclose(loss, np.log(40), 1e-6)

    with threadpoolctl.threadpool_limits(4, "hotgrad"):
        for callers in (1, 8):
            with ThreadPoolExecutor(callers) as pool:
                list(pool.map(work, range(150)))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_threads_train_separate_models_at_once(name, traced):
    batches = [tuple(map(hg.tensor, batch)) for batch in small_models.batches(name, 20, rows=512)]

    def train(model):
        step = small_models.training_step(model, hg.optim.Adam(model.parameters()), traced)
        for batch in batches:
            step(*batch)
        return small_models.weights(model)

    alone = train(small_models.made(name))
    with threadpoolctl.threadpool_limits(3, "hotgrad"), ThreadPoolExecutor(4) as pool:
        for weights in pool.map(train, [small_models.made(name) for _ in range(8)]):
            np.testing.assert_equal(weights, alone)


def test_threads_share_a_traced_function_and_read_a_variable_that_another_assigns():
    shared = hg.Variable(hg.zeros(64))
    largest = hg.function(lambda x: hg.max(shared * x))

    def work(number):
        for count in range(500):
            if number == 0 and not FREE_THREADED:  # there, a writer needs the user's own lock
                shared.assign(hg.full(64, float(count)))
            values = (shared + 0).numpy()
            assert np.all(values == values[0])
            assert 0 <= largest(hg.ones(64)).item() < 500

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_free_threaded_python_keeps_the_gil_off():
    script = """
        import sys, hotgrad as hg
        hg.function, hg.nn, hg.optim, hg.devices, hg.distributed, hg.softmax(hg.random.normal(3))
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """
    assert run(script) == str(not FREE_THREADED)
