"""Each pass of the planner, and whole training steps through all of them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotgrad as hg
from hotgrad import nn, optim
from hotgrad.graph import epilogues, passes
from hotgrad.graph.arena import place_by_lifetime
from hotgrad.graph.lowering import lower
from hotgrad.graph.rewriting import rewrite
from hotgrad.tracing.capture import Capture
from hotgrad.tracing.places import Call
from hotgrad.tracing.replay import Plan


def normal(*shape, seed=0):
    return hg.tensor(np.random.default_rng(seed).standard_normal(shape))


def graph_of(function, *tensors):
    return Capture(Call(function, tensors, {}, None), lambda _: None).graph()


def names(graph):
    return [node.op.label for node in graph.pruned().nodes]


def steps_of(function, *tensors):
    """The plan's steps, once it has given the plain function's result on other values."""
    plan = Plan(lower(passes.simplify(graph_of(function, *tensors)), list(tensors)))
    others = [0.5 - each for each in tensors]
    np.testing.assert_allclose(plan.run(others)[0].numpy(), function(*others).numpy(), 1e-13, 1e-13)
    return [call.op_name for call in plan.calls], plan.arena_bytes


def test_dead_work_goes_unless_it_can_raise():
    graph = graph_of(lambda x, i: (hg.exp(x), x[i], -x)[2], normal(3), hg.tensor([0]))
    assert names(graph) == ["take", "negative"]


def test_small_constants_are_folded():
    graph = graph_of(lambda x: +x * hg.exp(hg.arange(3.0)) + hg.ones((99_999, 1)), hg.ones(3))
    assert names(rewrite(graph, [passes.skip_identity, passes.fold_constants])) == [
        "multiply",
        "full",
        "add",
    ]


def test_relu_s_gradient_moves_before_unpooling():
    gradient = hg.grad(lambda x: hg.sum(hg.square(hg.max_pool2d(hg.relu(x), 3, stride=2))))
    x = normal(2, 3, 7, 7)
    assert names(graph_of(gradient, x))[-2:] == ["pool2d_grad", "relu_grad"]
    assert names(rewrite(graph_of(gradient, x), [epilogues.relu_grad_before_unpooling]))[-2:] == [
        "relu_grad",
        "pool2d_grad",
    ]
    steps_of(gradient, x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: hg.relu(hg.bias_add(x @ w, w[0])), ["matmul"]),
        (lambda x, w: hg.relu(hg.linear(x, w, w[1])), ["matmul"]),
        (lambda x, w: x + x @ w, ["matmul"]),
        (lambda x, w: hg.exp(x) + x @ w.T, ["exp", "matmul"]),
        (lambda x, w: x[None] @ w + x[:, :1], ["matmul"]),
        (lambda x, w: x[:1] @ w + x, ["matmul", "add"]),
        (lambda x, w: hg.relu(x @ w) + x, ["matmul", "add"]),
        (lambda x, w: (y := x @ w) * hg.relu(y), ["matmul", "relu+multiply"]),
        (lambda x, w: hg.vjp(lambda x: hg.relu(x) @ w, x)[1](x)[0], ["relu", "matmul"]),
    ],
)
@pytest.mark.parametrize("width", [17, 400])
def test_what_follows_a_product_is_fused_into_it(function, expected, width):
    assert steps_of(function, normal(7, width), normal(width, width, seed=1) / width)[0] == expected


def test_a_recurrent_weight_s_gradient_is_a_few_deep_products():
    def recurrence(w, x):
        for _ in range(40):
            x = hg.tanh(x @ w)
        return hg.sum(x)

    steps, _ = steps_of(hg.grad(recurrence), normal(5, 5) / 3, normal(16, 5))
    assert steps.count("matmul") == 40 + 39 + 3


@pytest.mark.parametrize("shape", [(5, 40), (700, 33), (2, 5000)])
def test_a_chain_runs_in_tiles_and_needs_no_arena(shape):
    def chain(x, row, column):
        return hg.tanh(x * row) * hg.sigmoid(x + column) - 1

    steps = steps_of(chain, normal(*shape), normal(shape[1]), normal(shape[0], 1))
    assert steps == (["multiply+tanh+add+sigmoid+multiply+subtract"], 0)


@pytest.mark.parametrize(
    "view", [lambda y: y[::-1], lambda y: y[0], lambda y: y[:, :1], lambda y: y.T]
)
def test_a_chain_ends_where_tiles_would_depend_on_each_other(view):
    assert steps_of(lambda x: view(hg.exp(x)) * x, normal(90, 90))[0] == ["exp", "multiply"]


def test_a_long_graph_reuses_its_arena():
    def repeated(x):
        for _ in range(50):
            x = hg.softmax(x @ x)
        return hg.sum(x)

    assert steps_of(repeated, normal(16, 16))[1] == 2 * 16 * 16 * 8


def assert_placed_apart(buffers):
    offsets, total = place_by_lifetime(buffers)
    starts, (sizes, firsts, lasts) = np.array(offsets), np.reshape(buffers, (-1, 3)).T
    assert np.all((starts % 64 == 0) & (starts + sizes <= total))
    earlier, below = lasts[:, None] < firsts, (starts + sizes)[:, None] <= starts
    assert np.all(earlier | earlier.T | below | below.T | np.eye(len(buffers), dtype=bool))


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 30), st.integers(0, 8)), max_size=60))
def test_buffers_that_live_together_never_overlap(drawn):
    drawn.sort(key=lambda buffer: buffer[1])
    assert_placed_apart([(size, first, first + life) for size, first, life in drawn])


@pytest.mark.parametrize("seed", range(20))
def test_nor_do_the_many_of_a_long_graph(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(200, 1200))
    firsts, lives = np.sort(rng.integers(count // 2, size=count)), rng.geometric(0.004, count)
    assert_placed_apart(np.c_[2 ** rng.integers(20, size=count), firsts, firsts + lives].tolist())


def test_a_gap_at_the_top_stays_whole_behind_many_small_ones():
    holes = [(64, 0, last) for _ in range(300) for last in (1, 2)]
    assert_placed_apart([*holes, (10_000, 0, 0), (1000, 2, 2)])


class Transformer(nn.Module):
    def __init__(self):
        self.table, self.norm = nn.Embedding(11, 24), nn.LayerNorm(24)
        self.attend, self.up = nn.MultiheadAttention(24, 3, dropout=0.1), nn.Linear(24, 24)

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.attend(self.norm(x), is_causal=True)[0]
        x = x + hg.checkpoint(lambda x: hg.dropout(hg.gelu(self.up(x)), 0.1))(x)
        return x[:, -1] @ self.table.weight.T


def last_state(outputs):
    return outputs[0][:, -1]


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(9, 40), nn.ReLU(), nn.Linear(40, 3)), (8, 9)),
    "cnn": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 5, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 4, 2)),
            *(nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(36, 3)),
        ),
        (8, 2, 8, 8),
    ),
    "gru": (
        lambda: nn.Sequential(nn.Embedding(11, 6, sparse=True), nn.GRU(6, 20), last_state),
        None,
    ),
    "lstm": (lambda: nn.Sequential(nn.LSTM(4, 17, 2, bidirectional=True), last_state), (8, 5, 4)),
    "transformer": (Transformer, None),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_same_weights_traced_as_not(name):
    def train(wrap):
        hg.random.seed(0)
        make, shape = MODELS[name]
        model = make().to(np.float64)
        opt = optim.AdamW(model.parameters(), lr=optim.cosine_decay(0.01, 6), eps=1e-3)

        @wrap
        def step(x, labels):
            with hg.GradientTape() as tape:
                loss = hg.softmax_cross_entropy(model(x), labels)
            opt.step(optim.clip_by_global_norm(tape.gradient(loss, opt.params), 0.5)[0])
            return loss

        losses = [
            step(
                hg.random.normal(shape) if shape else hg.random.randint((8, 5), high=11),
                hg.random.randint(8, high=3),
            )
            for _ in range(6)
        ]
        assert wrap is not hg.function or step.cache_info().hits == 5
        return [*losses, *model.state_dict().values()]

    for traced, plain in zip(train(hg.function), train(lambda f: f), strict=True):
        np.testing.assert_allclose(traced.numpy(), plain.numpy(), 1e-11, 1e-13)


@pytest.mark.parametrize(("size", "groups"), [(3, 1), (1, 1), (3, 2), (3, 16)])
def test_an_eval_norm_a_residual_and_relu_are_folded_into_a_convolution(size, groups):
    def block(x, weight, offset, center, variance):
        y = hg.conv2d(x, weight, offset, padding=size // 2, groups=groups)
        return hg.relu(x + hg.batch_norm(y, center, variance, offset, center))

    vectors = normal(16, seed=1), normal(16, seed=2), hg.exp(normal(16))
    tensors = normal(2, 16, 8, 8), normal(16, 16 // groups, size, size), *vectors
    nodes = passes.simplify(graph_of(block, *tensors)).nodes
    assert [node.op.name for node in nodes] == ["fold_batch_norm", "fused_conv2d"]
    steps_of(block, *tensors)
