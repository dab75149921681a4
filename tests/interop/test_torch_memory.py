"""On the back end, tensors share memory as in eager PyTorch, and writes keep their order."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch_steps import assert_same, check_training, compiled  # noqa: E402

from hotgrad.torch import explain  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("error:hotgrad left"), pytest.mark.usefixtures("each_way")]


def matrix():
    return torch.arange(24.0).view(4, 6)


class Scaled(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.scale, self.function = nn.Parameter(torch.tensor(9.0)), forward

    def forward(self, x):
        return self.function(self.scale, x).sin().mean()


def clamped_first(scale, x):
    scale.data.clamp_(0, 4.6)
    return x * scale.exp()


def clamped_after_a_use(scale, x):
    y = (x * scale).cos() * scale.sigmoid()
    scale.data.mul_(0.5)
    return y + scale


def with_a_changed_result(scale, x):
    y = (x * scale).tanh()
    y.data.round_()
    return y * x


@pytest.mark.parametrize(
    "forward",
    [clamped_first, clamped_after_a_use, with_a_changed_result, lambda s, x: s * x * s.data],
)
def test_reading_and_writing_through_data(forward):
    check_training(Scaled(forward).double(), [[matrix().double() / 200]] * 3)


def test_a_write_through_data_leaves_the_rest_on_hotgrad():
    model = Scaled(clamped_first)
    assert {"exp", "mul"} <= explain(model, matrix()).on_hotgrad.keys()
    assert model.scale == 4.6


def test_a_gradient_flows_through_what_is_written_to_returned_data():
    def write(x, buffer):
        data = buffer.data
        data[0] = x * 3
        return data

    x = torch.ones(2, requires_grad=True)
    compiled(write)(x, torch.zeros(2, 2)).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_data_that_is_returned_is_the_real_tensor_s():
    x = torch.ones(2, requires_grad=True)
    data, square = compiled(lambda x: (x.data, x * x))(x)
    assert type(data) is torch.Tensor and not data.requires_grad
    data.mul_(3)
    square.sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, lambda weights: torch.optim.AdamW(weights, foreach=True)]
)
def test_a_compiled_optimizer_takes_each_step_once(kind):
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    models = copy.deepcopy(model), model
    ours, theirs = (kind(each.parameters()) for each in models)
    steps = compiled(ours.step), theirs.step
    for count in (1, 2):
        for each, step in zip(models, steps, strict=True):
            each(matrix()).sin().sum().backward()
            step()
        assert [state["step"] for state in ours.state.values()] == [count, count]
        torch.testing.assert_close(*(each.state_dict() for each in models))


VIEWS = {
    "a slice": lambda x: (x * 2)[:, 2:],
    "a column": lambda x: (x * 2)[:, 2],
    "a row": lambda x: (x * 2)[1],
    "a chunk, transposed": lambda x: (x * 2).chunk(2, 1)[1].t(),
    "of an input": lambda x: x[1:, ::2],
    "expanded": lambda x: (x * 2)[:1].expand(3, 6),
    "a copy of a slice": lambda x: (x * 2)[:, 2:].clone(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_as_strided_sees_eager_pytorch_s_memory(name):
    def function(x):
        y = VIEWS[name](x)
        return y.as_strided(y.shape, y.stride()) + 1, y.as_strided((3,), (1,), 0) + 1

    found = []
    for each in (compiled(function), function):
        x = matrix().requires_grad_()
        results = each(x)
        found.append([*results, *torch.autograd.grad(results[0].sin().sum(), x)])
    torch.testing.assert_close(*found)


def test_a_view_that_is_returned_has_eager_pytorch_s_strides():
    ours = compiled(VIEWS["a slice"])(matrix())
    assert (ours.stride(), ours.storage_offset()) == ((6, 1), 2)


def read_then_write(x, y):
    z = y * 3
    x.mul_(2)
    return z + 1


def write_then_read(x, y):
    z = y * 3
    x.add_(z)
    return z + y


@pytest.mark.parametrize("function", [read_then_write, write_then_read])
def test_inputs_that_overlap_only_in_later_calls(function):
    ours = compiled(function)
    for places in (0, 4), (0, 2), (2, 0), (0, 4):
        found = []
        for each in (ours, function):
            memory = torch.arange(8.0)
            x, y = (torch.from_numpy(memory.numpy()[at : at + 4]) for at in places)
            found.append([each(x, y), memory])
        torch.testing.assert_close(*found)


def test_overlapping_views_after_separate_tensors():
    ours, b = compiled(read_then_write), torch.arange(6.0)
    ours(torch.ones(4), torch.ones(4))
    assert ours(b[:4], b[2:6]).tolist() == [7, 10, 13, 16]


def test_a_view_of_running_statistics_sees_their_update():
    def function(x, mean, variance):
        row = mean[None]
        return functional.batch_norm(x, mean, variance, training=True) + row

    results = (f(matrix(), torch.zeros(6), torch.ones(6)) for f in (compiled(function), function))
    assert_same(*results)


def test_an_op_in_place_that_stays_in_pytorch_keeps_its_dtype():
    def function(x):
        return (x * 2).logical_xor_(x - 1), (x * 2).gt_(3)

    torch.testing.assert_close(compiled(function)(matrix()), function(matrix()))


def test_an_input_that_is_transposed_in_place():
    x = matrix()
    result = compiled(lambda x: (x[0] * 2, x.t_()[0] * 2))(x)
    torch.testing.assert_close([*result, x], [matrix()[0] * 2, matrix()[:, 0] * 2, matrix().T])
