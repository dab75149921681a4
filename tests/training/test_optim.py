"""Optimisers, schedules and clipping, beside PyTorch's."""

import functools
import operator

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import nn, optim

torch = pytest.importorskip("torch")

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.5, "amsgrad": True, "betas": (0.0, 0.7)}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.003, "alpha": 0.9, "eps": 1e-3, "momentum": 0.7, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"lr": 0.003, "centered": True, "momentum": 0.5}),
]
each_optimizer = pytest.mark.parametrize(("name", "options"), OPTIMIZERS)


def arrays(shapes, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def twins(starts):
    return [*map(hg.Variable, starts)], [torch.tensor(x, requires_grad=True) for x in starts]


def their_step(opt, params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.tensor(grad.copy())
    opt.step()


def assert_same(ours, theirs, tolerance=1e-11):
    for our, their in zip(ours, theirs, strict=True):
        expected = their.detach().numpy()
        np.testing.assert_allclose(our.numpy(), expected, tolerance, tolerance, strict=True)


def everything(opt):
    state = opt.state_dict()
    values = [*opt.params, *(each for entry in state["state"].values() for each in entry.values())]
    return state["steps"], state["param_groups"], [hg.tensor(x).numpy().tobytes() for x in values]


@each_optimizer
def test_fifty_steps_of_a_network_give_pytorch_s_losses(name, options):
    torch.manual_seed(0)
    ours, theirs = (n.Sequential(n.Linear(7, 9), n.Tanh(), n.Linear(9, 3)) for n in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    opt = getattr(optim, name)(ours.parameters(), **options)
    their_opt = getattr(torch.optim, name)(theirs.parameters(), **options)
    for x in torch.randn(50, 16, 7):
        labels = x[:, :3].argmax(1)
        their_loss = torch.nn.functional.cross_entropy(theirs(x), labels)
        their_opt.zero_grad()
        their_loss.backward()
        their_opt.step()
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(ours(x.numpy()), labels.numpy())
        opt.step(tape.gradient(loss, opt.params))
        assert float(loss) == pytest.approx(their_loss.item(), rel=2e-5)


@each_optimizer
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-5)])
def test_any_size_and_layout_with_skipped_gradients(name, options, dtype, tolerance):
    shapes = [(), (0, 3), (1,), (17,), (5, 13), (2, 3, 4), (301, 233)]
    ours, theirs = twins(arrays(shapes, dtype))
    opt = getattr(optim, name)(ours, **options)
    their_opt = getattr(torch.optim, name)(theirs, **options)
    for step in range(1, 6):
        grads = arrays(shapes, dtype, step)
        grads[3], grads[4] = grads[3][::-1], np.asfortranarray(grads[4])
        grads[5] = np.broadcast_to(grads[5][:, :1], shapes[5])
        grads[step + 1] = None
        opt.step([None if grad is None else hg.asarray(grad) for grad in grads])
        their_step(their_opt, theirs, grads)
    assert_same(ours, theirs, tolerance)


def test_groups_have_their_own_options_and_dtypes():
    starts = [*arrays([(3,), (4,)]), *arrays([(5,)], np.float32)]
    ours, theirs = twins(starts)
    opt, their_opt = (
        module.AdamW([{"params": p[:1], "lr": 0.3, "weight_decay": 0}, {"params": p[1:]}], lr=0.1)
        for module, p in ((optim, ours), (torch.optim, theirs))
    )
    for step in range(3):
        opt.step(starts)
        their_step(their_opt, theirs, starts)
        opt.param_groups[0]["lr"] = their_opt.param_groups[0]["lr"] = 0.2 + step
    assert_same(ours, theirs, 1e-6)


def test_the_rate_can_be_set_or_scheduled():
    weight = hg.Variable(0.0)
    opt = optim.SGD([weight], lr=1.0)
    seen = []
    for lr in (1.0, 0, 0.5, lambda step: 10 * step):
        opt.lr = lr
        opt.step([-1.0])
        seen.append(weight.item())
    assert seen == [1, 1, 1.5, 31.5]


def test_a_step_leaves_values_that_were_handed_out():
    weight = hg.Variable([1.0, 2.0])
    opt = optim.SGD([weight], lr=1.0, momentum=0.5)
    with hg.GradientTape() as tape:
        loss = hg.sum(weight * weight)
    array, state, before = weight.numpy(), opt.state_dict(), everything(opt)
    opt.step([weight])
    assert weight.numpy().tolist() == [0, 0]
    assert array.tolist() == [1, 2]
    assert tape.gradient(loss, weight).numpy().tolist() == [2, 4]
    weight.assign(array)
    opt.load_state_dict(state)
    assert everything(opt) == before


def test_parameters_as_each_other_s_gradients_are_read_before_they_change():
    a, b = hg.Variable([1.0]), hg.Variable([10.0])
    optim.SGD([a, b], lr=1.0).step([b, a])
    assert (a.item(), b.item()) == (-9, 9)


def test_a_frozen_parameter_is_skipped():
    a, b = hg.Variable(1.0), hg.Variable(1.0)
    opt = optim.AdamW([a, b], lr=0.5, weight_decay=0)
    b.trainable = False
    opt.step([1.0, 1.0])
    assert (a.item(), b.item()) == (pytest.approx(0.5), 1)


def test_the_state_follows_a_model_that_is_cast_later():
    layer = nn.Linear(2, 2, bias=False)
    opt = optim.SGD(layer.parameters(), lr=1.0, momentum=0.5)
    opt.step([np.ones((2, 2))])
    before = layer.to(np.float64).weight.numpy()
    opt.step([np.full((2, 2), 0.1)])
    assert np.array_equal(layer.weight.numpy(), before - 0.6)


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ([np.ones(2)], ValueError, "1 gradients for 2 parameters"),
        ([np.ones(2), np.ones((3, 2))], ValueError, r"gradient 1 has shape \(3, 2\).* \(2, 3\)"),
        ([np.ones(2), np.ones(3)], ValueError, r"gradient 1 has shape \(3,\)"),
        ([None, None], ValueError, "every gradient is None"),
        ([np.ones(2), "text"], TypeError, "gradient 1"),
        (hg.ones((2, 3)), TypeError, "list"),
        ({"a": 1, "b": 2}, TypeError, "list"),
    ],
)
def test_a_refused_step_changes_nothing(grads, error, message):
    opt = optim.Adam([*map(hg.Variable, arrays([(2,), (2, 3)]))])
    before = everything(opt)
    with pytest.raises(error, match=message):
        opt.step(grads)
    assert everything(opt) == before


@pytest.mark.parametrize("lr", [float("nan"), -1.0, None])
def test_a_bad_scheduled_rate_changes_nothing(lr):
    opt = optim.SGD([hg.Variable(1.0)], lr=lambda step: lr)
    before = everything(opt)
    with pytest.raises((TypeError, ValueError), match=f"lr .* got {lr}"):
        opt.step([1.0])
    assert everything(opt) == before


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda w: optim.SGD([]), ValueError, "no parameters"),
        (lambda w: optim.SGD(w), TypeError, "list of Variables"),
        (lambda w: optim.SGD([hg.ones((2,))]), TypeError, "parameter 0 .* Variable"),
        (lambda w: optim.SGD([w, w]), ValueError, "parameter 1 .* twice"),
        (lambda w: optim.SGD([hg.Variable([1], trainable=False)]), TypeError, "parameter 0 is int"),
        (lambda w: optim.SGD([w], lr=-1), ValueError, "lr .* got -1"),
        (lambda w: optim.SGD([w], nesterov=True), ValueError, "nesterov"),
        (lambda w: optim.Adam([w], betas=(0.9, 1.0)), ValueError, "betas .* got 1.0"),
        (lambda w: optim.Adam([{"params": [w], "decay": 1}]), ValueError, "'decay'"),
        (lambda w: optim.Adam([{"lr": 1}]), ValueError, "'params'"),
        (lambda w: optim.cosine_decay(1, 0), ValueError, "steps must be at least 1"),
        (lambda w: optim.clip_by_global_norm([w], -1), ValueError, "limit"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make(hg.Variable([1.0, 2.0]))


def test_a_state_restores_options_and_rate():
    source, opt = (optim.Adam([hg.Variable([1.0])], lr=lr, eps=lr) for lr in (0.5, 0.1))
    source.step([[1.0]])
    opt.params[0].assign(source.params[0])
    opt.load_state_dict(source.state_dict())
    for each in (source, opt):
        each.step([[2.0]])
    assert everything(opt) == everything(source)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda a, b: optim.Adam([b, a]), r"'state.0.exp_avg' has shape \(3,\)"),
        (lambda a, b: optim.Adam([a]), "missing keys 'state.1.step'"),
        (lambda a, b: optim.Adam([a, b], amsgrad=True), "unexpected keys 'state.0.max_exp_avg_sq'"),
        (lambda a, b: optim.AdamW([a, b]), "AdamW"),
        (lambda a, b: optim.Adam([{"params": [a]}, {"params": [b]}]), "groups"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, message):
    params = [*map(hg.Variable, arrays([(2,), (3,)]))]
    opt = optim.Adam(params)
    opt.step(params)
    before = everything(opt)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(other(*params).state_dict())
    assert everything(opt) == before


def edited(state, path, value):
    *parents, last = path
    functools.reduce(operator.getitem, parents, state)[last] = value
    return state


BAD_COUNTS = [-1, hg.tensor(-3), 1.5, np.nan, np.inf, 2**63 - 1, 2**80, [1, 2]]


@pytest.mark.parametrize(
    ("path", "value", "error"),
    [
        *((["steps"], count, ValueError) for count in BAD_COUNTS),
        *((["state", 1, "step"], count, ValueError) for count in BAD_COUNTS),
        (["steps"], "3", TypeError),
        (["state", 0, "step"], None, TypeError),
        (["state", 1, "exp_avg_sq"], [1, np.nan, -1e-9], ValueError),
        (["state", 0, "max_exp_avg_sq"], [-1, 1], ValueError),
        (["state", 0], 3, TypeError),
        (["state"], [], TypeError),
        (["param_groups"], None, TypeError),
        (["param_groups", 0], 0.1, TypeError),
        (["param_groups", 0, "lr"], np.nan, ValueError),
        (["param_groups", 0, "eps"], np.complex64(1), TypeError),
    ],
)
def test_nonsense_in_a_state_is_named_and_changes_nothing(path, value, error):
    params = [*map(hg.Variable, arrays([(2,), (3,)]))]
    opt = optim.Adam(params, amsgrad=True)
    state = opt.state_dict()
    opt.step(params)
    before = everything(opt)
    with pytest.raises(error, match=str(path[-1])):
        opt.load_state_dict(edited(state, path, value))
    assert everything(opt) == before


@pytest.mark.parametrize("count", [7.0, np.uint8(7), hg.tensor([7]), torch.tensor(7.0)])
def test_a_step_count_may_be_any_whole_number(count):
    opt = optim.RMSprop([hg.Variable(1.0)])
    opt.load_state_dict(edited(opt.state_dict(), ["state", 0, "step"], count))
    opt.step([1.0])
    assert opt.state_dict()["state"][0]["step"] == 8


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_moments_decay_to_zero_without_passing_through_subnormals(name):
    options = {"betas": (0.5, 0.5)} if name == "Adam" else {"momentum": 0.5}
    options |= {"alpha": 0.5, "centered": True} if name == "RMSprop" else {}
    opt = getattr(optim, name)([hg.Variable(hg.ones((19,)))], **options)
    opt.step([hg.ones((19,))])
    for _ in range(160):
        opt.step([hg.zeros((19,))])
        moments = np.array(
            [x.numpy() for k, x in opt.state_dict()["state"][0].items() if k != "step"]
        )
        assert np.all((moments == 0) | (moments >= np.finfo(np.float32).tiny))
    assert not moments.any()
    assert np.finfo(np.float32).tiny / np.float32(2) > 0


@each_optimizer
def test_nan_reaches_only_its_own_element(name, options):
    weights = [hg.Variable(hg.ones((35,))) for _ in range(35)]
    getattr(optim, name)(weights, **options).step(list(np.where(np.eye(35), np.nan, 1.0)))
    assert np.array_equal(np.isnan([weight.numpy() for weight in weights]), np.eye(35))


def test_the_thread_count_changes_no_bits():
    shapes, results, threads = [(100_003,), (7,), (300, 301)], [], hg.get_num_threads()
    try:
        for count in (1, 3):
            hg.set_num_threads(count)
            opt = optim.Adam([*map(hg.Variable, arrays(shapes, np.float32))])
            opt.step(arrays(shapes, np.float32, seed=1))
            results.append(everything(opt))
    finally:
        hg.set_num_threads(threads)
    assert results[0] == results[1]


def test_schedules_match_pytorch():
    schedulers = torch.optim.lr_scheduler

    def rates(make, steps):
        opt = torch.optim.SGD([torch.zeros(1)], lr=0.3)
        scheduler = make(opt)
        for _ in range(steps):
            yield opt.param_groups[0]["lr"]
            opt.step()
            scheduler.step()

    climb = list(rates(lambda opt: schedulers.LinearLR(opt, 1 / 4, total_iters=3), 4))
    fall = list(rates(lambda opt: schedulers.CosineAnnealingLR(opt, 10, 0.05), 11))
    stairs = list(rates(lambda opt: schedulers.StepLR(opt, 3, 0.5), 10))
    for schedule, expected in [
        (optim.warmup(optim.cosine_decay(0.3, 10, final=0.05), 4), [*climb, *fall, 0.05, 0.05]),
        (optim.warmup(0.3, 4), [*climb, 0.3, 0.3]),
        (optim.warmup(optim.step_decay(0.3, 3, gamma=0.5), 0), stairs),
    ]:
        assert [schedule(step) for step in range(len(expected))] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scale", "limit", "factor"), [(1, 6.5, 0.5), (1, 20, 1), (0, 1, 1), (1e25, 13, 1e-25)]
)
def test_clipping_scales_all_gradients_by_their_joint_norm(scale, limit, factor):
    grads = [hg.tensor([3.0, -4.0]) * scale, None, hg.tensor([[12.0]]) * scale]
    (first, skipped, last), norm = optim.clip_by_global_norm(grads, limit)
    assert float(norm) == pytest.approx(13 * scale)
    assert first.numpy() == pytest.approx(np.array([3, -4]) * (scale * factor))
    assert (skipped, last.dtype) == (None, np.float32)
    assert last.item() == pytest.approx(12 * scale * factor)


@pytest.mark.parametrize("wrap", [hg.function, lambda f: f])
def test_weights_that_nothing_else_holds_are_updated_in_place(wrap):
    weight = hg.Variable(hg.ones(99))
    opt = optim.Adam([weight])

    @wrap
    def step():
        with hg.GradientTape() as tape:
            loss = hg.sum(weight * weight)
        opt.step(tape.gradient(loss, [weight]))

    address = weight.numpy().ctypes.data
    for _ in range(3):
        step()
        assert weight.numpy().ctypes.data == address
