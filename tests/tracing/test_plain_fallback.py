"""What a replay cannot reproduce, or would not repay, runs eagerly."""

import collections
import cProfile
import itertools
import pstats
import queue
import random
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_transparency import X, frozen

import hotgrad as hg
from hotgrad.tracing import budget

CASES = {}


def because(cause):
    """Registers a maker of a function of one tensor, with the words that its warning must have."""
    return lambda make: CASES.setdefault(make.__name__, (make, cause))


@because("counter.n, which it also reads")
def a_counter():
    counter = types.SimpleNamespace(n=0)

    def f(x):
        counter.n += 1
        return x * counter.n

    return f


@because("the variable 'flag', which it also reads")
def a_toggle():
    flag = False

    def f(x):
        nonlocal flag
        flag = not flag
        return x if flag else -x

    return f


@because("which it also reads")
def a_list_that_is_read_and_grows():
    seen = []
    return lambda x: (seen.append(x), x * len(seen))[1]


@because("array")
def an_array_that_is_written():
    array = np.zeros(2, np.float32)
    return lambda x: x * np.add(array, 1, out=array)


@because("window")
def a_deque():
    window = collections.deque(maxlen=2)
    return lambda x: (window.append(x + 1), hg.add_n(list(window)))[1]


@because("Python's random")
def python_s_generator():
    random.seed(1)
    return lambda x: x * random.random()


@because("Python's random")
def a_generator_of_its_own():
    generator = random.Random(1)
    return lambda x: x * generator.gauss(0, 1)


@because("numpy.random")
def numpy_s_global_generator():
    np.random.seed(1)
    return lambda x: x * np.random.rand(2)


@because("numpy.random")
def a_numpy_generator():
    draw = np.random.default_rng(1).normal
    return lambda x: x * draw()


@because("iterator")
def an_iterator():
    numbers = itertools.count()
    return lambda x: x * next(numbers)


@because("other threads")
def a_queue():
    batches = queue.Queue()
    for number in range(9):
        batches.put(X * number)
    return lambda x: x + batches.get()


@because("other threads")
def a_thread_pool():
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(hg.square, x).result()

    return f


@because("cannot be watched")
def a_queue_written_in_c():
    kept = queue.SimpleQueue()
    kept.put(X)
    return lambda x: (kept.put(x * 2), kept.get())[1]


@because("catches the IndexError")
def an_error_that_is_caught():
    def f(x):
        try:
            return hg.take(X, (4 - x[1, 0]).astype("int64"), 0)
        except IndexError:
            return x

    return f


@because("hotgrad.where")
def a_branch():
    return lambda x: x if x[0, 0] > 1 else -x


@because("hotgrad.where")
def a_mask():
    return lambda x: x[x > 1]


@because("hotgrad.where")
def a_variable_that_is_looked_at():
    w = hg.Variable(0.0)
    return lambda x: x * w.assign_add(1).numpy()


@because("returns a new set")
def a_result_of_another_kind():
    return lambda x: (x * 2, {1})


@because("param_groups")
def an_option_that_is_set_and_set_back():
    w = hg.Variable(X)
    opt = hg.optim.SGD([w], lr=1.0)

    def f(x):
        opt.param_groups[0]["lr"] = 0.5
        opt.step([x])
        opt.param_groups[0]["lr"] = 1.0
        opt.step([x])
        return +w

    return f


@because("shapes and dtypes")
def a_callback_whose_shape_changes():
    return hg.register_op(f"large_{hg.zeros(0).id}", lambda x: x[x > 1])


def calls_with_warnings(f, arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [frozen(f(x)) for x in arguments], caught


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_plain_results_and_one_warning_that_names_the_cause(name):
    (make, cause), arguments = CASES[name], [X + number for number in range(8)]
    expected, _ = calls_with_warnings(make(), arguments)
    results, (warning,) = calls_with_warnings(hg.function(make()), arguments)
    assert results == expected
    assert "runs eagerly" in str(warning.message)
    assert cause in str(warning.message)
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)


def test_an_unseeded_generator_draws_anew():
    f = hg.function(lambda x: x * np.random.default_rng().random())
    results, caught = calls_with_warnings(f, [hg.tensor(np.float64(1e6))] * 3)
    assert (len({each[1] for each in results}), len(caught)) == (3, 1)


def test_only_the_calls_that_need_it_are_plain():
    f = hg.function(lambda x, report: (x * 2, report and x.sum().item()))
    with pytest.warns(RuntimeWarning, match="item"):
        assert [f(X, report)[1] for report in (True, False) * 3] == [4.5, False] * 3
    assert f.cache_info() == (2, 4, 32, 1)


@pytest.fixture
def clock(monkeypatch):
    """The budget's time, which stands still unless a test moves it."""
    clock = types.SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(budget, "perf_counter", lambda: clock.seconds)
    return clock


def test_ever_changing_shapes_are_seldom_traced_until_they_settle(clock):
    f = hg.function(hg.sum, max_traces=1000)
    results, caught = calls_with_warnings(f, map(hg.ones, range(300)))
    assert results == [("float32", size) for size in range(300)]
    assert ["argument 'x' keeps changing" in str(each.message) for each in caught] == [True]
    assert f.cache_info().currsize <= 13
    for _ in range(10):
        f(hg.ones(500))
    assert f.cache_info().hits >= 7


@pytest.mark.filterwarnings("ignore:.*keeps changing")
def test_many_shapes_all_come_to_be_replayed_as_time_passes(clock):
    f = hg.function(hg.sum)
    for size in [*range(30)] * 20:
        clock.seconds += 0.002
        f(hg.ones(size))
    assert f.cache_info().currsize == 30


@pytest.mark.filterwarnings("error")
def test_a_data_set_is_not_compared_on_every_call():
    data = np.zeros((4000, 1000), np.float32)
    f = hg.function(lambda x: x + data[7, :2])
    for data[7, 0] in (1, 2, 3):
        assert f(hg.zeros(2)).tolist() == [data[7, 0], 0]
    assert f.cache_info()[::3] == (0, 0)


def test_a_python_profiler_goes_on_after_a_trace():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        hg.function(lambda x: -x)(X)
        afterwards()
    assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles
