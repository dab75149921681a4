"""A quick slice of the fuzzer, and checks on the fuzzer itself. `make fuzz` runs it at length."""

import inspect
from functools import partial

import numpy as np
import pytest
from test_op_table import NOT_OPS

import hotgrad as hg

torch = pytest.importorskip("torch")

from fuzz import accuracy, cases, checks, operands, paths  # noqa: E402
from fuzz.entries import ENTRIES  # noqa: E402

# These have no arithmetic but that of other entries, and are compared with PyTorch in training/.
WITH_TESTS_OF_THEIR_OWN = {"nn.init", "nn.ModuleDict", "nn.ModuleList", "optim.EMA", "optim.LBFGS"}
WITH_TESTS_OF_THEIR_OWN |= {"optim.ReduceLROnPlateau"}
WITH_TESTS_OF_THEIR_OWN |= {
    f"nn.Transformer{kind}{part}" for kind in ("Encoder", "Decoder") for part in ("", "Layer")
}


@pytest.fixture(autouse=True, scope="module")
def torch_on_one_thread():
    """Its idle threads would spin on the cores that hotgrad's need."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.mark.parametrize("name", ENTRIES)
def test_a_few_cases(name):
    for seed in range(ENTRIES[name].weight):
        checks.check_case(name, seed)


@pytest.mark.parametrize("seed", range(10))
def test_a_few_programs_on_the_pytorch_back_end(seed):
    checks.check_case("torch_program", seed)


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_a_few_nested_programs(first):
    for seed in range(first, first + 20):
        checks.check_case("nesting", seed)


def test_a_faulty_loop_is_caught(monkeypatch):
    scan = hg.scan
    monkeypatch.setattr(hg, "scan", lambda f, carry, xs, reverse: scan(f, carry, xs))
    with pytest.raises(AssertionError, match="value is"):
        list(map(partial(checks.check_case, "nesting"), range(50)))


def test_every_op_layer_and_optimizer_has_an_entry():
    names = {name for name in hg.__all__ if inspect.isroutine(getattr(hg, name))} - NOT_OPS
    names |= {f"special.{name}" for name in hg.special.__all__}
    names |= {f"nn.{name}" for name in hg.nn.__all__} - {"nn.Module"}
    optimizers = [name for name in hg.optim.__all__ if inspect.isclass(getattr(hg.optim, name))]
    names |= {f"optim.{name}" for name in optimizers} - {"optim.Optimizer"}
    assert names - ENTRIES.keys() == WITH_TESTS_OF_THEIR_OWN


def test_the_source_s_path_names_are_found():
    found = set(paths.path_names())
    assert {"product: split depth", "tile: 1 row", "convolution: depthwise"} <= found


def with_a_wrong_gradient(x):
    return hg.stop_gradient(x * x)


def with_a_wrong_second_derivative(x):
    return x * hg.stop_gradient(2 * x) - hg.stop_gradient(x * x)


# An op, since a function that asked for the number of threads itself would not be replayed.
SCALE_BY_THREADS = hg.register_op(
    "scale_by_threads",
    lambda x: x * (1 + np.finfo(x.dtype).eps * (hg.get_num_threads() > 1)),
    lambda inputs, out, g: g,
)


def with_bits_that_depend_on_threads(x):
    return SCALE_BY_THREADS(x * x)


@pytest.mark.parametrize(
    ("square", "says"),
    [
        (lambda x: x * x * 1.0001, r"values\[0\]: .* are off"),
        (with_a_wrong_gradient, r"gradients\[0\]"),
        (with_a_wrong_second_derivative, r"reverse_over_reverse\[0\]"),
        (with_bits_that_depend_on_threads, "differ from one thread's"),
    ],
)
def test_a_faulty_op_is_caught(square, says, monkeypatch):
    case = cases.Case(square, torch.square, [operands.real((50,))])
    monkeypatch.setitem(ENTRIES, "faulty", cases.Entry(lambda draw: case, 1))
    with pytest.raises(AssertionError, match=says) as raised:
        checks.check_case("faulty", 7)
    assert raised.value.__notes__[0].endswith("python -m fuzz faulty:7")


def test_the_bound_sees_one_term_missing_from_the_longest_sum():
    terms = np.random.default_rng(0).uniform(-1, 1, 200_000)
    assert accuracy.error_bound(terms.sum(keepdims=True), "float32", terms.size, 1) < 0.1
