"""`create_graph=True` through the back end gives what eager PyTorch gives."""

import contextlib
import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd import grad  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_steps import assert_same, check_training, compiled  # noqa: E402

from hotgrad.interop.torch.functional_passes import FunctionalPasses  # noqa: E402
from hotgrad.torch import explain  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("error:hotgrad left"), pytest.mark.usefixtures("each_way")]


def leaf(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (4, 6), generator=generator).double().requires_grad_()


def penalty(function, x):
    (slope,) = grad(function(x).sin().sum(), x, create_graph=True)
    return slope.square().sum()


def penalty_s_gradient(function):
    x = leaf()
    return grad(penalty(function, x), x)[0]


def critic():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 1)),
    ).double()


def test_a_gradient_penalty_trains_and_updates_running_statistics_once():
    def loss(model, x):
        return penalty(model, x) + model(x.detach() * 2).mean()

    torch.manual_seed(0)
    check_training(critic(), [leaf(3, 2, 8, 8, seed=seed) for seed in range(3)], loss)


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1)).double()

    def forward(self, positions):
        distances = ((positions[:, None] - positions).square().sum(-1, keepdim=True) + 1).sqrt()
        energy = self.pair(distances).mean()
        (slope,) = grad(energy, positions, create_graph=True)
        return energy.square() + (slope - 1).square().mean()


def test_grad_inside_the_compiled_function_with_changing_sizes():
    torch.manual_seed(0)
    check_training(ForceField(), [[leaf(atoms, 3)] for atoms in (4, 5, 6)])
    report = explain(ForceField(), leaf(4, 3))
    assert report.graphs == 2 and report.on_hotgrad["linear"] == 2 and not report.in_pytorch
    assert report.outside_graphs.keys() <= {"ones_like"} and len(report.graph_breaks) == 1


def test_learning_through_two_steps_of_descent():
    def loss(x, labels, first, second):
        return functional.cross_entropy((x @ first).tanh() @ second, labels)

    found = []
    for function in compiled(loss), loss:
        weights = start = [leaf(6, 5), leaf(5, 3)]
        batch = leaf().detach(), torch.tensor([0, 2, -100, 1])
        for _ in range(2):
            slopes = grad(function(*batch, *weights), weights, create_graph=True)
            weights = [w - 0.3 * slope for w, slope in zip(weights, slopes, strict=True)]
        found.append(grad(function(*batch, *weights), start))
    torch.testing.assert_close(*found)


def test_up_to_the_fourth_derivative_across_an_op_that_stays_in_pytorch():
    def function(x):
        return ((x + 1).tanh().cummax(0).values * x).softmax(-1)[:, 0].sum()

    found = []
    for each in compiled(function), function:
        x = leaf()
        found.append([y := each(x)])
        for _ in range(4):
            (y,) = grad(y.sin().sum(), x, create_graph=True)
            found[-1].append(y)
    torch.testing.assert_close(*found)


def test_a_hessian_and_its_products():
    def function(x):
        return (x.sin() @ x.T).square().sum()

    ours, x, v = compiled(function), leaf(2, 3), leaf(2, 3, seed=1)
    tools = torch.autograd.functional
    torch.testing.assert_close(tools.hessian(ours, x), tools.hessian(function, x))
    for product in tools.hvp, tools.vhp:
        torch.testing.assert_close(product(ours, x, v), product(function, x, v))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_with_a_graph_from_one_of_two_results():
    def function(x, y, z):
        return (x + y).sin(), (y * z).cos()

    found = []
    for each in compiled(function), function:
        x, y, z = (leaf(seed=seed) for seed in range(3))
        each(x, y, z)[0].sum().backward(create_graph=True)
        assert z.grad is None and x.grad.data_ptr() != y.grad.data_ptr()
        found.append(grad((x.grad * y.grad).sum(), [x, y]))
    torch.testing.assert_close(*found)


def test_a_second_derivative_of_zero_exists():
    assert_same(penalty_s_gradient(compiled(torch.relu)), penalty_s_gradient(torch.relu))
    x = leaf()
    (slope,) = grad(compiled(torch.relu)(x).sum(), x, create_graph=True)
    assert not grad(slope.sum(), x)[0].any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.dropout(x, 0.5) ** 3,
        lambda x: (functional.dropout(x, 0.5) ** 3)[2],
        lambda x: (y := functional.dropout(x, 0.5))[2] ** 3 + 0 * y.detach().sum(),
    ],
)
def test_every_order_has_the_forward_pass_s_dropout_mask(function):
    x = leaf(4, 64)
    y = compiled(function)(x)
    state = torch.get_rng_state()
    (first,) = grad(y.sum(), x, create_graph=True)
    (second,) = grad(first.sum(), x)
    rows = slice(None) if y.ndim == 2 else 2
    assert 0 < y.count_nonzero() < y.numel() and state.equal(torch.get_rng_state())
    torch.testing.assert_close([first[rows], second[rows]], [3 * y / x[rows], 6 * y / x[rows] ** 2])


def test_running_statistics_are_read_as_they_were():
    def function(x, mean, variance):
        before = functional.batch_norm(x, mean + 0, variance + 0).tanh()
        return before * functional.batch_norm(x, mean, variance, training=True)

    found = []
    for each in compiled(function), function:
        statistics = torch.zeros(6).double(), torch.ones(6).double()
        found.append([penalty_s_gradient(lambda x: each(x, *statistics)), *statistics])  # noqa: B023
    torch.testing.assert_close(*found)


def shifted(x, shift):
    return (x + shift).tanh() * 2


def keeping_references():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, keeping_references])
@pytest.mark.parametrize("kind", ["leaf", "result", "constant"])
def test_a_changed_input_is_an_error_only_for_a_second_derivative(kind, hooks):
    x, shift = leaf(), leaf(seed=1)
    shift = {"leaf": shift, "result": shift * 1, "constant": shift.detach()}[kind]
    with hooks():
        y = compiled(shifted)(x, shift).sum()
    expected = grad(shifted(x, shift).sum(), x)
    with torch.no_grad():
        shift.add_(1)
    torch.testing.assert_close(grad(y, x, retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(y, x, create_graph=True)


def test_an_input_from_inference_mode_serves_a_first_derivative():
    with torch.inference_mode():
        shift = torch.ones(6)
    x = leaf()
    torch.testing.assert_close(*(grad(f(x, shift).sum(), x) for f in (compiled(shifted), shifted)))


def test_an_input_that_no_gradient_reads_may_change_and_is_not_held(each_way):
    x, residual = leaf(), leaf(seed=1) * 1
    y = compiled(lambda x, residual: x.sin() + residual)(x, residual)
    memory = weakref.ref(residual.add_(1).untyped_storage())
    del residual
    gc.collect()
    assert (memory() is None) == (each_way == "planned")  # only a plan knows what is read
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert_same(grad(slope.sum(), x)[0], -x.detach().sin())


@pytest.mark.parametrize("ending", ["backward", "a write", "checkpoint"])
def test_kept_inputs_are_freed(ending):
    ours, memories = compiled(shifted), []

    def block(x):
        memories.append(weakref.ref((hidden := x * 2).untyped_storage()))
        y = ours(hidden, 1)
        return hidden.add_(y) if ending == "a write" else y

    y = checkpoint(block, leaf(), use_reentrant=False) if ending == "checkpoint" else block(leaf())
    if ending == "backward":
        y.sum().backward()
    elif ending == "a write":
        del y
    gc.collect()
    assert memories[-1]() is None


def test_under_checkpointing_and_hooks_that_copy():
    def function(x):
        return shifted(x * x, 1)

    inner, expected = compiled(shifted), penalty_s_gradient(function)

    def ours(x):
        return inner(x * x, 1)

    assert_same(penalty_s_gradient(lambda x: checkpoint(ours, x, use_reentrant=False)), expected)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_same(penalty_s_gradient(ours), expected)


def test_under_autocast():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
    twin = copy.deepcopy(model)
    for each in compiled(twin), model:
        with torch.autocast("cpu"):
            loss = penalty(each, leaf().detach().float().requires_grad_())
        loss.backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert (ours.grad - theirs.grad).abs().max() <= 8 * 2**-8 * theirs.grad.abs().max()


def test_a_checkpoint_inside_the_compiled_function_repeats_its_mask():
    def block(x):
        return functional.dropout(x, 0.5) ** 3

    ours = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    for _ in range(3):
        y = ours(x := leaf(4, 64))
        (first,) = grad(y.sum(), x, create_graph=True)
        torch.testing.assert_close([first, *grad(first.sum(), x)], [3 * y / x, 6 * y / x**2])


class Language(nn.Module):
    """It has the ops whose gradients are fused most: attention, a cell, and a wide loss."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = (
            nn.Embedding(600, 8),
            nn.LSTMCell(8, 8),
            nn.Linear(8, 600),
        )

    def forward(self, ids, weight):
        x = functional.rms_norm(self.embed(ids), [8])
        x = x + functional.scaled_dot_product_attention(x, x, functional.gelu(x), is_causal=True)
        hidden, _ = self.cell(x.flatten(0, 1))
        return weight * functional.cross_entropy(self.head(hidden), ids.flip(1).flatten())


def test_a_penalty_on_the_weights_gradients_with_a_changing_float():
    def loss(model, batch):
        slopes = grad(value := model(*batch), list(model.parameters()), create_graph=True)
        return value + sum(slope.square().sum() for slope in slopes)

    torch.manual_seed(0)
    batches = [(torch.randint(600, (2, 5)), 1 + step / 4) for step in range(4)]
    check_training(Language(), batches, loss)


class Cube(torch.autograd.Function):
    """Its gradient is twice the true one, so that using the true one shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 6 * g * ctx.saved_tensors[0] ** 2


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@pytest.mark.parametrize("kind", [Cube, Exponential])
def test_a_function_of_the_user_s(kind):
    def function(x):
        return kind.apply(x.sin()).cos()[0]

    assert_same(penalty_s_gradient(compiled(function)), penalty_s_gradient(function))


def test_a_rare_shape_s_derivatives_are_not_planned(each_way, monkeypatch):
    planned, plan = [], FunctionalPasses.__init__
    monkeypatch.setattr(
        FunctionalPasses, "__init__", lambda *a, **k: planned.append(a) or plan(*a, **k)
    )
    penalty_s_gradient(compiled(torch.tanh))
    assert len(planned) == (2 if each_way == "planned" else 0)


def test_an_input_that_gives_only_its_shape_has_no_gradient():
    x, other = torch.ones(1, requires_grad=True), torch.ones(3, requires_grad=True)
    y = compiled(lambda x, other: x.exp().expand_as(other) * 2)(x, other)
    slope, absent = torch.autograd.grad(y.sum(), (x, other), create_graph=True, allow_unused=True)
    assert absent is None
    torch.testing.assert_close(torch.autograd.grad(slope, x)[0], 6 * x.exp())


class Centred(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.centre = layer, nn.Buffer(torch.zeros(layer.out_features))

    def forward(self, x):
        out = (self.layer(x) - self.centre).sin()
        self.centre.lerp_(out.detach().mean(0), 0.5)
        return out


@pytest.mark.parametrize(
    "normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, Centred]
)
def test_a_penalty_after_a_later_call_has_updated_a_buffer(normed):
    def gradients(wrap):
        torch.manual_seed(0)
        layers = normed(nn.Linear(4, 6)), nn.Tanh(), normed(nn.Linear(6, 2))
        critic = nn.Sequential(*layers).double()
        run = wrap(lambda x: critic(x))
        for rows in 3, 4, 5:
            real = torch.randn(rows, 4, dtype=torch.float64, requires_grad=True)
            scores, fake_scores = run(real), run(real.detach().flip(1))
            (slopes,) = grad(scores.sum(), real, create_graph=True)
            (fake_scores.mean() + slopes.square().sum()).backward()
        return [*(x.grad for x in critic.parameters()), *critic.buffers()]

    for found, expected in zip(gradients(compiled), gradients(lambda f: f), strict=True):
        assert_same(found, expected)
