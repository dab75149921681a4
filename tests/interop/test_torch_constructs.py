"""Nothing sends a whole graph back: changing numbers, Functions, hooks, vmap, checkpoints."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils import checkpoint as checkpoints  # noqa: E402
from torch_steps import assert_same  # noqa: E402

from hotgrad.interop.torch.subgraph import Subgraph  # noqa: E402
from hotgrad.torch import backend, explain  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")


def checkpoint(function, *arguments, **options):
    return checkpoints.checkpoint(function, *arguments, use_reentrant=False, **options)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **options)


def leaves(rows=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, 6, generator=generator).to(dtype).requires_grad_() for _ in range(2)]


def observed(function, *numbers, rows=4, dtype=torch.float64):
    inputs = leaves(rows, dtype)
    outputs = function(*inputs, *numbers)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    sum(y.sin().sum() for y in outputs if y.requires_grad).backward()
    return [*outputs, *(x.grad for x in inputs)]


def check(ours, function, *numbers, precision=None, **options):
    found = [observed(each, *numbers, **options) for each in (ours, function)]
    for place, (mine, theirs) in enumerate(zip(*found, strict=True)):
        assert_same(mine, theirs, f"result {place}", precision)
        assert mine is None or mine.requires_grad == theirs.requires_grad


@pytest.fixture
def parts(monkeypatch):
    """The inputs of each call of one of hotgrad's parts."""
    calls, forward = [], Subgraph.forward
    monkeypatch.setattr(
        Subgraph, "forward", lambda *given: calls.append(given[1:]) or forward(*given)
    )
    return calls


OPERANDS = {
    "arithmetic": lambda x, y, w: (x * w + (w - y) / (1 + w) - w / y.exp(), x.sum() * w),
    "factors": lambda x, y, w: torch.add(x, y, alpha=w).sub(x * y, alpha=2 * w),
    "comparisons": lambda x, y, w: (x * (y > w), (x * 9).long() <= 3 * w),
    "masks": lambda x, y, w: torch.where(x > 0, y, w) + x.masked_fill(y > 0, -w),
    "blends": lambda x, y, w: x.lerp(y, w).addcmul(x, y, value=w).addcdiv(x, y.exp(), value=-w),
    "fills": lambda x, y, w: (
        x * torch.full_like(y, w) + y * torch.full((6,), w) * x.new_full((), w)
    ),
    "two heads": lambda x, y, w: (x * w, y * w),
    "in place": lambda x, y, w: (x * y).mul_(w).add_(w),
    "integers": lambda x, y, w: x + (y * 9).long() * w,
}


@pytest.mark.parametrize("name", OPERANDS)
def test_a_float_that_changes_is_a_tensor_to_the_plan(name, parts):
    ours = compiled(OPERANDS[name], dynamic=True)
    for weight in 0.1, 0.37, -0.6:
        check(ours, OPERANDS[name], weight, dtype=torch.float32)
    assert len(parts) >= 3 and not any(isinstance(x, float) for given in parts for x in given)


def test_a_count_of_steps_is_no_constant_either(parts):
    def function(x, y, step):
        return x * y * min(1.0, step / 100) + step

    ours = compiled(function)
    for step in range(2, 8):
        check(ours, function, step)
    assert len(parts) == 6 and all(torch.is_tensor(x) for given in parts for x in given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_float_is_rounded_and_promoted_as_in_eager_pytorch(dtype):
    def function(x, w):
        return x * w, x[0] * w, x / w, x == w, x[0].long() * w

    ours, x = compiled(function, dynamic=True), torch.tensor([3.0, 0.1, 0.7, 1e-3]).to(dtype)
    for weight in 0.1, 0.7, 1 / 3:
        torch.testing.assert_close(ours(x, weight), function(x, weight), rtol=0, atol=0)


def test_a_float_that_does_not_fit_raises_pytorch_s_error():
    ours, x = compiled(lambda x, w: x.masked_fill(x > 0, w), dynamic=True), torch.ones(3)
    assert ours(x, 2.5).tolist() == [2.5] * 3
    with pytest.raises(RuntimeError, match="overflow"):
        ours(x, 1e300)


def test_floats_that_rules_need_as_constants():
    def function(x, y, w):
        normal = functional.layer_norm(x, (6,), eps=w)
        return functional.leaky_relu(normal, w).clamp(-w, 1) * y.abs() ** w

    ours = compiled(function, dynamic=True)
    for weight in 0.1, 0.5, 0.1:
        check(ours, function, weight)


class Sloped(torch.autograd.Function):
    """Its rule is not its derivative. It saves an input, an output and a value between them."""

    @staticmethod
    def forward(ctx, x, y):
        inner = x * y
        out = inner.tanh()
        ctx.save_for_backward(x, inner, out)
        return out, x + 1

    @staticmethod
    def backward(ctx, g, h):
        x, inner, out = ctx.saved_tensors
        return g * x.cos() * out + 3 * h, g * inner


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: (x + y).floor())
    backward = staticmethod(lambda ctx, g: (g, None))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, g: -2 * g)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, g: 5 * g)


@torch.compiler.allow_in_graph
def halve_in_place(x):
    return x.mul_(0.5)


@torch.compiler.nested_compile_region
def region(x, y):
    return (x * y).tanh()


def with_a_hook(x, y):
    z = x * y
    early = z.exp()
    z.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return early + z.sin()


def with_a_hook_that_is_never_reached(x, y):
    z = x * y
    z.register_hook(torch.tanh)
    return (z + 1).detach() * y


def with_an_unknown_write(x, y):
    z = x + y
    row, before = z[0], z + 1
    halve_in_place(z)
    return before * z + row


def with_a_cut_in_blocks(x, y):
    with torch.no_grad():
        frozen = halve_in_place(x * y).exp()
    whole = (x.detach() * 2).round().float()  # so that bfloat16 holds the products exactly
    with torch.autocast("cpu"):
        product = halve_in_place(whole @ whole.T) @ torch.eye(len(x))
    return frozen, product, (x * frozen).sin(), whole @ whole.T


def with_inference_mode(x, y):
    with torch.inference_mode():
        z = (x * y).exp()
    return z, (x + z.clone()).sin()


def with_a_new_layout(x, y):
    z = x * y
    row = z[0].exp()
    return z.t_()[0].sin(), row * x


def with_a_write_through_data(x, y):
    z = (x * y).tanh()
    out = halve_in_place(z + 1) * y
    z.data.round_()
    return out.sin() * x


def sine_of(function):
    return lambda x, y: function(x * 2, y).sin()


TAKEN = {
    "a Function": sine_of(lambda x, y: sum(Sloped.apply(x, y))),
    "a Function's unused output": sine_of(lambda x, y: Sloped.apply(x, y)[1]),
    "a straight-through Function": sine_of(Rounded.apply),
    "one row of a Function": sine_of(lambda x, y: (Rounded.apply(x, y) * y).tanh()[1]),
    "vmap": sine_of(torch.vmap(lambda a, b: (a * b).tanh() + a.sum())),
    "nested vmap": sine_of(torch.vmap(torch.vmap(torch.dot, (0, None)), (None, 0), 1)),
    "a checkpoint": sine_of(lambda x, y: checkpoint(lambda a: (a @ y.T).tanh() @ y, x)),
    "nested checkpoints": sine_of(
        lambda x, y: checkpoint(lambda a: checkpoint(torch.tanh, a * y).exp(), x)
    ),
    "a Function in a checkpoint": sine_of(
        lambda x, y: checkpoint(lambda a: Sloped.apply(a.exp(), y)[0] * a, x)
    ),
}
BETWEEN = {
    "a Function that gives a view": sine_of(lambda x, y: Reversed.apply(x) * y),
    "a Function that writes": sine_of(lambda x, y: Doubled.apply(x) * x * y),
    "a hook": with_a_hook,
    "a hook that is never reached": with_a_hook_that_is_never_reached,
    "an unknown write": with_an_unknown_write,
    "a cut in blocks": with_a_cut_in_blocks,
    "inference mode": with_inference_mode,
    "a new layout": with_a_new_layout,
    "a write through data": with_a_write_through_data,
    "grad": sine_of(torch.func.grad(lambda a, b: (a * b).tanh().sum())),
    "jvp": sine_of(lambda x, y: torch.func.jvp(torch.tanh, (x,), (y,))[1]),
    "vmap of grad": sine_of(torch.vmap(torch.func.grad(lambda a, b: (a @ b).tanh()))),
    "cond": sine_of(lambda x, y: torch.cond(x.sum() > 0, torch.cos, torch.tanh, (y,)) * x),
    "a nested region": sine_of(lambda x, y: region(region(x, y), y)),
    "a new leaf": sine_of(lambda x, y: x * torch.ones(6).requires_grad_() * y),
    "a checkpoint with PyTorch's op": sine_of(
        lambda x, y: checkpoint(lambda a: halve_in_place(a * y).tanh(), x)
    ),
    "a checkpoint with two results": sine_of(
        lambda x, y: sum(checkpoint(lambda a: (a.tanh(), (a * y).exp()), x))
    ),
    "a selective checkpoint": sine_of(
        lambda x, y: checkpoint(lambda a: (a @ y.T).tanh(), x, context_fn=saving_products)
    ),
}


def saving_products():
    return checkpoints.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", TAKEN)
def test_what_is_taken_whole_is_in_one_part(name, dynamic, parts):
    ours = compiled(TAKEN[name], dynamic=dynamic)
    for rows in (4, 7)[: 1 + dynamic]:
        check(ours, TAKEN[name], rows=rows)
    assert len(parts) == 1 + dynamic


@pytest.mark.parametrize("name", BETWEEN)
def test_pytorch_makes_its_calls_between_our_parts(name, parts):
    check(compiled(BETWEEN[name]), BETWEEN[name])
    assert len(parts) >= 2


def test_explain_names_the_call_that_stays_and_the_ops_that_are_inside():
    report = explain(lambda x, y: halve_in_place(Rounded.apply(x, y)).sin(), *leaves())
    assert report.reasons == {"halve_in_place": "it may do more than run ops"}
    assert report.on_hotgrad == {"add": 1, "floor": 1, "sin": 1}


@pytest.mark.parametrize("name", ["a Function", "a Function in a checkpoint", "nested checkpoints"])
def test_second_derivatives_follow_the_function_s_own_rule(name):
    found = []
    for each in compiled(TAKEN[name]), TAKEN[name]:
        inputs = leaves()
        slopes = torch.autograd.grad(each(*inputs).sum(), inputs, create_graph=True)
        found.append(torch.autograd.grad(sum(g.square().sum() for g in slopes), inputs))
    torch.testing.assert_close(*found)


def test_sizes_that_depend_on_the_data_cut_a_graph(parts):
    def function(x, y):
        rows = (x * y)[(y[:, 0] > 0).nonzero()[:, 0]]
        return (rows @ y.T).tanh().sum(0) * x.detach().sum().item()

    ours = compiled(function, fullgraph=True)
    for rows in 4, 7, 9:
        check(ours, function, rows=rows)
    assert any(x.shape == (9, 6) for x in parts[-2] + parts[-1] if torch.is_tensor(x))


def test_a_subclass_keeps_only_its_own_ops_in_pytorch(parts):
    from torch.testing._internal.two_tensor import TwoTensor

    pair, x = TwoTensor(torch.ones(3), torch.zeros(3)), torch.arange(3.0)
    mixed, plain = compiled(lambda pair, x: (pair + x.exp(), x.sin()))(pair, x)
    torch.testing.assert_close([mixed.a, mixed.b, plain], [1 + x.exp(), x.exp(), x.sin()])
    assert parts


def test_a_mode_that_an_unknown_call_sets_holds_afterwards():
    @torch.compiler.allow_in_graph
    def freeze(x):
        torch.set_grad_enabled(type(x) is not torch.Tensor)  # Dynamo's own trial changes nothing
        return x + 0

    with torch.enable_grad():
        assert not compiled(lambda x, y: freeze(x * 2) * y)(*leaves()).requires_grad


@pytest.mark.parametrize("inside", [lambda x: x, halve_in_place], ids=["ours", "PyTorch's"])
def test_a_checkpoint_draws_the_same_mask_again(inside):
    def block(x):
        return inside(functional.dropout(x, 0.5) + 0).square()

    ours, x = compiled(lambda x: checkpoint(block, x)), torch.ones(1000, requires_grad=True)
    masks = []
    for _ in range(3):
        y = ours(x)
        assert torch.autograd.grad(y.sum(), x)[0].equal(2 * y) and 400 < (y == 0).sum() < 600
        masks.append(y == 0)
    assert not masks[1].equal(masks[2])


@pytest.mark.parametrize("inside", [lambda x: x, halve_in_place], ids=["ours", "PyTorch's"])
def test_a_checkpoint_saves_only_its_inputs(inside):
    layer, calls = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)), []
    x = torch.ones(500, 8, requires_grad=True)

    def block(x):
        calls.append(None)  # a side effect does not keep Dynamo from taking the block
        return inside(layer(x.tanh()))

    def saved_bytes(function):
        ours, sizes = compiled(lambda x: function(function(x))), {}

        def pack(saved):
            sizes[saved.data_ptr()] = saved.nbytes
            return saved

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            ours(x).sum().backward()
        return sum(sizes.values())

    weights = sum(each.nbytes for each in layer.parameters())
    assert saved_bytes(lambda x: checkpoint(block, x)) <= 2 * x.nbytes + weights
    assert saved_bytes(block) > 16 * x.nbytes and len(calls) == 4


def test_a_checkpoint_updates_running_statistics_as_in_eager_pytorch():
    def states(wrap):
        norm, x = nn.BatchNorm1d(6).double(), leaves()[0]
        function = wrap(lambda x: checkpoint(lambda a: norm(a.sin()).tanh(), x))
        (function(x) * function(2 * x)).sum().backward()
        return x.grad, norm.state_dict()

    torch.testing.assert_close(states(compiled), states(lambda function: function))


@pytest.mark.parametrize("inside", [lambda x: x, halve_in_place], ids=["ours", "PyTorch's"])
def test_a_checkpoint_s_input_must_not_change_before_it_runs_again(inside):
    x, mask = leaves()[0], torch.ones(6)
    y = compiled(lambda x, mask: checkpoint(lambda a, b: inside(a * b).sin(), x, mask))(x, mask)
    mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_tensor_that_a_checkpointed_block_stores_has_its_gradient(parts):
    losses = []

    def block(a, b):
        losses.append((hidden := (a * b).tanh()).square().mean())
        return hidden.exp()

    def function(x, y):
        return checkpoint(block, x, y) + losses.pop()

    check(compiled(function), function)
    assert parts


def test_a_checkpoint_under_autocast():
    def function(x, y):
        with torch.autocast("cpu"):
            return checkpoint(lambda a: (a @ y.T).tanh() @ y, x).float()

    check(compiled(function), function, dtype=torch.float32, precision=torch.bfloat16)
