"""The back end under PyTorch's hooks, modes and options, and `explain`."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_steps import compiled  # noqa: E402

from hotgrad.torch import backend, explain  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("error:hotgrad left"), pytest.mark.usefixtures("each_way")]


def layer(x):
    return ((x.flip(0) @ x.T).tanh().clamp(-0.5, 0.5) * x[:, :1]).cummax(1).values.exp()


def gradient(function):
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    return torch.autograd.grad(function(x).sin().sum(), x)[0]


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"any": True}}])
def test_the_settings_of_pytorch_s_own_compiler_are_accepted(settings):
    torch.compiler.reset()
    ours = torch.compile(layer, backend=backend, **settings)
    torch.testing.assert_close(gradient(ours), gradient(layer))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_under_activation_checkpointing(reentrant):
    ours = compiled(layer)
    for _ in range(2):
        x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
        checkpoint(ours, x, use_reentrant=reentrant).sin().sum().backward()
        torch.testing.assert_close(x.grad, gradient(layer))


def test_hooks_that_copy_saved_tensors_see_only_real_ones():
    ours, seen = compiled(layer), []

    def pack(x):
        seen.append(type(x))
        return x.tolist(), x.dtype

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: torch.tensor(x[0], dtype=x[1])):
        found = gradient(ours)
    torch.testing.assert_close([found, gradient(ours)], [gradient(layer)] * 2)
    assert set(seen) == {torch.Tensor}


def test_hooks_on_all_modules_do_not_see_the_back_end_s_own():
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: [2 * each for each in y]):
        assert compiled(lambda x: x + 1)(torch.ones(1)) == 2


class OneMore(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result + 1 if function is torch.atan else result


@pytest.mark.parametrize("function", [lambda x: torch.atan(x), lambda x: torch.atan(x * 2)])
def test_a_function_mode_acts_once(function):
    with OneMore():
        assert compiled(function)(torch.zeros(1)).item() == 1
        assert torch.atan(torch.zeros(1)).item() == 1


def test_a_call_that_tracing_would_lose_keeps_its_effect():
    def function(x):
        torch.set_autocast_enabled("cpu", True)
        y = x @ x
        torch.set_autocast_enabled("cpu", False)
        return y, x @ x

    assert [y.dtype for y in compiled(function)(torch.eye(2))] == [torch.bfloat16, torch.float32]


def test_a_choice_of_attention_kernels_holds_for_the_attention_that_pytorch_runs():
    def function(x):
        q = x.exp().half()[None, None]  # which hotgrad does not take
        with sdpa_kernel(SDPBackend.MATH):
            chosen = functional.scaled_dot_product_attention(q, q, q)
        return chosen, functional.scaled_dot_product_attention(q, q, q)

    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    assert "exp" in explain(function, x).on_hotgrad
    for found, expected in zip(compiled(function)(x), function(x), strict=True):
        assert found.grad_fn.name() == expected.grad_fn.name()
        torch.testing.assert_close(found, expected)


def test_numpy_s_arithmetic_on_sizes_leaves_the_rest_on_hotgrad():
    def function(x):
        return x @ x.T / (2 * np.sqrt(x.shape[1]))

    assert "matmul" in explain(function, torch.ones(3, 4)).on_hotgrad
    ours = compiled(function)
    for width in (4, 9, 16, 4):
        torch.testing.assert_close(ours(torch.ones(3, width)), torch.full((3, 3), width**0.5 / 2))


def test_a_sparse_gradient_from_pytorch():
    def function(x):
        return functional.embedding(torch.tensor([2, 0, 2]), x.exp(), sparse=True)

    torch.testing.assert_close(gradient(compiled(function)), gradient(function).to_dense())


def test_explain_gives_the_same_report_each_time_and_leaves_compiling_on():
    model, x, graphs = nn.Sequential(nn.Linear(4, 2), nn.Tanh()), torch.ones(3, 4), []
    reports = [explain(model, x) for _ in range(10)]
    assert reports[0].on_hotgrad == {"linear": 1, "tanh": 1} and reports == reports[:1] * 10
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 1
    assert explain(compiled(model), x) == reports[0]


def test_explain_says_what_hotgrad_does_not_take():
    report = explain(lambda x: functional.rrelu(x, training=True), torch.ones(3))
    assert report.reasons == {"rrelu": "hotgrad does not take random slopes"}


def test_explain_counts_what_dynamo_leaves_outside_its_graphs():
    @torch.compiler.disable
    def eager(x):
        return x.exp().exp()

    def function(x):
        x = eager(x.sin())
        return x.cos() if x.sum() > 0 else x

    report = explain(function, torch.ones(3, requires_grad=True))
    assert report.on_hotgrad == {"sin": 1, "sum": 1, "gt": 1, "cos": 1}
    assert report.outside_graphs == {"exp": 2, "_local_scalar_dense": 1}
    line = function.__code__.co_firstlineno
    disabled, branch = report.graph_breaks
    assert f"surroundings.py:{line + 1}: " in disabled and "torch.compiler.disable" in disabled
    assert f"surroundings.py:{line + 2}: " in branch and "branching" in branch
    assert "3 ops ran in PyTorch outside the graphs: exp (2)" in str(report)
    assert report == explain(function, torch.ones(3, requires_grad=True))
    whole = explain(layer, torch.ones(3, 4))
    assert not whole.outside_graphs and not whole.graph_breaks


def test_explain_says_why_dynamo_gave_up_on_a_function():
    def function(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    report = explain(function, torch.ones(3))
    assert (report.graphs, report.outside_graphs) == (0, {"sin": 2})
    assert len(report.graph_breaks) == 1 and "print" in report.graph_breaks[0]
