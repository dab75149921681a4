"""Convolution and attention through cuDNN, or its stand-in where there is no GPU."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from cudnn_stand_in import Frontend, bfloat16_bits, from_bits
from gpu_arrays import normal, sized

import hotgrad as hg
from hotgrad.kernels.cuda.cudnn import checking, library, running
from hotgrad.kernels.cuda.planning import templates_of
from hotgrad.kernels.cuda.runtime.gpu import gpu_at

pytestmark, slow = pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.slow
# As shares of the largest value. bfloat16 has 8 bits, and a gradient is rounded a few times.
TOLERANCE = {"bfloat16": 2**-6, "tf32": 2**-9, "float32": 1e-5}
CONVOLUTION = partial(hg.conv2d, padding=1), [(1, 8, 2, 3), (8, 8, 2, 2)]
ATTENTION = partial(hg.attention, causal=True), [(1, 2, 3, 8), (1, 1, 4, 8), (1, 1, 4, 8)]


def forget_plans():
    """As in a new process."""
    running._plans.clear()
    templates_of(gpu_at(0)).clear()


@pytest.fixture(autouse=True)
def always(configure):
    configure(cudnn="always")


@pytest.fixture
def stand_in(mode, monkeypatch, tmp_path):
    """A new one, about which nothing is known."""
    if mode == "gpu":
        pytest.skip("needs the stand-in for cuDNN")
    frontend = Frontend()
    monkeypatch.setattr(library, "frontend", lambda: frontend)
    monkeypatch.setattr(checking, "cache_home", lambda: tmp_path)
    forget_plans()
    yield frontend
    forget_plans()


def operands(shapes):
    """bfloat16 holds them exactly."""
    return [from_bits(bfloat16_bits(normal(x, seed=seed))) for seed, x in enumerate(shapes)]


def both_passes(function, precision="float32"):
    def run(*inputs):
        with hg.autocast() if precision == "bfloat16" else nullcontext():
            out, pull_back = hg.vjp(function, *inputs)
        upstream = from_bits(bfloat16_bits(np.cos(np.arange(out.size) ** 2)))
        return out, *pull_back(hg.tensor(upstream.reshape(out.shape), out.dtype))

    return run


def check(function, arrays, precision="bfloat16", traced=False):
    """Values and gradients, beside the CPU's in float64."""
    expected = both_passes(function)(*(hg.tensor(x, "float64") for x in arrays))
    run = both_passes(function, precision)
    run = hg.function(run) if traced else run
    with hg.device("cuda"):
        for _ in range(3 if traced else 1):
            actual = run(*map(hg.tensor, arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.device, ours.dtype) == ("cuda", "float32")
        values = theirs.numpy()
        largest = np.abs(values[np.isfinite(values)]).max()
        np.testing.assert_allclose(ours.numpy(), values, 0, TOLERANCE[precision] * largest)


def names(stand_in):
    return [call.graph.function.__name__ for call in stand_in.executed]


@pytest.mark.parametrize("case", [CONVOLUTION, ATTENTION], ids=["convolution", "attention"])
def test_a_small_case(case):
    check(case[0], operands(case[1]))


@slow
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("function", "shapes"),
    sized(
        [
            (partial(hg.conv2d, padding=(1, 0), stride=2), [(2, 3, 4, 5), (5, 3, 3, 2), (5,)]),
            (partial(hg.conv1d, dilation=2, groups=2), [(1, 4, 6), (6, 2, 2)]),
        ],
        [
            (partial(hg.conv2d, padding=1), [(4, 32, 14, 15), (48, 32, 3, 3), (48,)]),
            (partial(hg.conv2d, padding=2, groups=24), [(2, 24, 9, 9), (24, 1, 5, 5)]),
            (hg.conv2d, [(3, 16, 1, 1), (8, 16, 1, 1)]),
            (
                partial(hg.conv_transpose2d, stride=2, padding=1, output_padding=1),
                [(2, 16, 5, 6), (16, 12, 3, 3), (12,)],
            ),
        ],
    ),
)
def test_convolution(function, shapes, precision, configure):
    configure(tf32=precision == "tf32")
    check(function, operands(shapes), precision)


def mask_of(kind, batch, heads, queries, keys):
    if kind == "padding":  # the first example has no keys at all
        return (np.arange(keys) < np.arange(batch)[:, None] * (keys - 1))[:, None, None]
    if kind == "for each head":
        return operands([(heads, queries, keys)])[0]
    return normal((queries, keys)) > -0.3 if kind == "boolean" else None


@slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", [None, "boolean", "padding", "for each head"])
@pytest.mark.parametrize(
    "sizes", sized([(2, 2, 1, 5, 3, 8, 16)], [(2, 6, 2, 70, 131, 72, 40)]), ids=str
)
def test_attention(sizes, kind, causal):
    batch, heads, key_heads, queries, keys, features, width = sizes
    shapes = [(batch, heads, queries, features)]
    shapes += [(batch, key_heads, keys, size) for size in (features, width)]
    mask = mask_of(kind, batch, heads, queries, keys)
    check(partial(hg.attention, causal=causal, mask=mask), operands(shapes))


@slow
def test_a_hidden_key_counts_for_nothing_even_if_it_is_nan():
    length = sized([19], [140])[-1]
    q, k, v = operands([(1, 2, length, 8), *[(1, 1, length, 8)] * 2])
    k[..., -2, :], v[..., -2, :], v[..., -1, 0] = np.nan, np.inf, np.nan
    check(partial(hg.attention, mask=np.arange(length) < length - 2), [q, k, v])
    check(lambda *inputs: hg.attention(*inputs, causal=True)[:, :, :-2], [q, k, v])


@slow
@pytest.mark.parametrize("lowest", [-1e9, np.finfo(np.float32).min])
def test_a_huge_mask_over_a_whole_row_leaves_equal_weights(lowest):
    q, k, v = operands(ATTENTION[1])
    mask = np.zeros((3, 4), np.float32)
    mask[1] = lowest
    run = both_passes(partial(hg.attention, mask=mask))
    expected = run(*map(hg.tensor, (q, k, v)))  # float64 would still see the scores beside 1e9
    with hg.device("cuda"):
        actual = both_passes(partial(hg.attention, mask=mask), "bfloat16")(
            *map(hg.tensor, (q, k, v))
        )
    np.testing.assert_allclose(actual[0].numpy()[0, 0, 1], v[0, 0].mean(0), 2**-8)
    for ours, theirs in zip(actual, expected, strict=True):
        largest = np.abs(theirs.numpy()).max()
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 0, TOLERANCE["bfloat16"] * largest)


@slow
def test_finite_results_of_cudnn_are_kept(stand_in):
    """Our kernels only follow it. These errors start after its plans were checked."""
    run, arrays = both_passes(ATTENTION[0], "bfloat16"), operands(ATTENTION[1])
    with hg.device("cuda"):
        right = [x.numpy() for x in run(*map(hg.tensor, arrays))]
        stand_in.spoil = lambda name, made: [x * 0 + 7 for x in made] if len(made) == 3 else made
        assert all((x.numpy() == 7).all() for x in run(*map(hg.tensor, arrays))[1:])
        stand_in.spoil = lambda name, made: [-made[0], *made[1:]]
        np.testing.assert_array_equal(run(*map(hg.tensor, arrays))[0].numpy(), -right[0])


def small_network(x, first, second, bias):
    y = hg.relu(hg.conv2d(x, first, bias, padding=1))
    return hg.conv2d(y, second, stride=2)


def shared_heads(x):
    """As a decoder has them: broadcast over their group, and inside the positions of one array."""
    parts = x[..., :32], x[..., 32:48], x[..., 48:]
    q, k, v = (hg.moveaxis(hg.reshape(part, (2, 3, 2, -1, 8)), 1, 3) for part in parts)
    return hg.reshape(hg.moveaxis(hg.attention(q, k, v, causal=True), 3, 1), (2, 3, 32))


@slow
@pytest.mark.parametrize(
    ("cudnn", "graphs"), [("always", True), ("always", False), ("never", True)]
)
def test_traced_steps_keep_activations_in_bfloat16(cudnn, graphs, configure):
    configure(cudnn=cudnn, graphs=graphs)
    shapes = (2, 3, 4, 4), (8, 3, 3, 3), (8, 8, 2, 2), (8,)
    check(small_network, operands(shapes), traced=True)
    check(
        lambda x, w: shared_heads(x @ w) @ w.mT[:32],
        [x / 2 for x in operands([(2, 3, 4), (4, 64)])],
        traced=True,
    )


@slow
@pytest.mark.parametrize("cudnn", ["always", "never"])
def test_a_traced_attention_may_have_only_some_operands_in_bfloat16(cudnn, configure):
    configure(cudnn=cudnn)
    arrays = [x / 2 for x in operands([(1, 2, 3, 8), (8, 8), (1, 1, 4, 8)])]
    check(lambda x, w, k: hg.attention(x @ w, k, k), arrays, traced=True)


@slow
@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_a_norm_a_residual_and_a_relu_follow_a_convolution(precision, configure):
    def block(x, weight, center, spread):
        with hg.autocast() if precision == "bfloat16" else nullcontext():
            y = hg.conv2d(x, weight, padding=1)
            return hg.relu(hg.batch_norm(y, center, spread**2 + 1, spread, center) + x)

    configure(tf32=precision == "tf32")
    arrays, traced = operands([(2, 6, 3, 3), (6, 6, 3, 3), (6,), (6,)]), hg.function(block)
    expected = block(*(hg.tensor(x, "float64") for x in arrays)).numpy()
    for _ in range(3):
        actual = traced(*(hg.tensor(x, device="cuda") for x in arrays))
    np.testing.assert_allclose(actual.numpy(), expected, 0, TOLERANCE[precision] * expected.max())


@slow
def test_bfloat16_heads_are_read_where_they_lie_unless_they_are_misaligned(stand_in):
    pytest.importorskip("ml_dtypes")
    (values,) = operands([(2, 3, 72)])
    for first in (8, 3):
        x = hg.tensor(values, device="cuda").astype("bfloat16")[..., first : first + 64]
        expected = shared_heads(hg.tensor(values[..., first : first + 64], "float64")).numpy()
        np.testing.assert_allclose(shared_heads(x).astype("float32").numpy(), expected, 2**-8, 1e-6)
        q, k, v = stand_in.executed[-1].graph.operands
        assert q.stride == k.stride == v.stride == [216, 8, 72, 1]
        assert (q.dim[1], k.dim[1]) == (4, 2)


@slow
def test_a_stem_gets_channels_that_suit_tensor_cores(stand_in):
    check(hg.conv2d, operands([(1, 3, 3, 3), (5, 3, 2, 2)]))
    assert {x.dim[1] for call in stand_in.executed for x in call.graph.operands} == {8}


def one_element_off(made):
    made[-1].flat[1] += 0.1 * np.abs(made[-1]).max()
    return made


@pytest.mark.parametrize(
    ("operation", "precision", "fault"),
    [
        ("conv_fprop", "bfloat16", one_element_off),
        pytest.param("conv_dgrad", "tf32", lambda made: [], marks=slow, id="writes nothing"),
        pytest.param("conv_wgrad", "tf32", lambda made: [made[0][..., ::-1]], marks=slow),
        pytest.param("sdpa", "bfloat16", one_element_off, marks=slow),
        pytest.param("sdpa_backward", "bfloat16", one_element_off, marks=slow),
    ],
)
def test_a_wrong_plan_is_not_used_and_warns_once(
    operation, precision, fault, stand_in, configure, monkeypatch
):
    configure(cudnn="auto", tf32=precision == "tf32")
    monkeypatch.setattr("hotgrad.kernels.cuda.cudnn.attention._FEWEST_QUERIES", 1)
    stand_in.spoil = lambda name, made: fault(made) if name == operation else made
    function, shapes = CONVOLUTION if "conv" in operation else ATTENTION
    with pytest.warns(RuntimeWarning, match=f"plan for {operation} .* differ") as caught:
        check(function, operands(shapes), precision)
        templates_of(gpu_at(0)).clear()
        check(function, operands(shapes), precision)
    assert [warning.filename for warning in caught] == [__file__]
    assert names(stand_in).count(operation) == 1  # which was its check


def convolve_ones():
    x = hg.ones((1, 1, 2, 2), device="cuda")
    return hg.conv2d(x, x).item()


def test_a_verdict_is_kept_on_disk_for_its_version_of_cudnn(stand_in, tmp_path):
    def runs_in_a_new_process():
        forget_plans()
        stand_in.executed.clear()
        assert convolve_ones() == 4
        return len(stand_in.executed)

    assert [runs_in_a_new_process(), runs_in_a_new_process()] == [2, 1]
    (path,) = (tmp_path / "cudnn").iterdir()
    path.write_bytes(b"\xff")
    assert [runs_in_a_new_process(), runs_in_a_new_process()] == [2, 1]
    stand_in.backend_version = lambda: 1
    assert runs_in_a_new_process() == 2
    (tmp_path / "cudnn").rename(tmp_path / "old")
    (tmp_path / "cudnn").touch()  # so that nothing can be written there
    assert [runs_in_a_new_process(), runs_in_a_new_process()] == [2, 2]


def test_a_small_error_in_float32_is_caught_and_remembered(stand_in):
    stand_in.spoil = lambda name, made: [made[0] * (1 + 6e-4)]
    for _ in range(2):
        forget_plans()
        with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match=r"cannot run.*differ"):
            convolve_ones()
    assert len(stand_in.executed) == 1


def test_a_check_leaves_no_trace(stand_in):
    """It draws none of the user's numbers, keeps no memory, and leaves faults to the user."""
    x = hg.ones((1, 1, 2, 2), device="cuda")
    hg.random.seed(1)
    expected = hg.random.uniform((3,)).numpy()
    hg.random.seed(1)
    hg.take(x, hg.tensor([9], device="cuda"), axis=2)
    before = x.device.memory_stats()["in_use"]
    hg.conv2d(x, x)
    assert x.device.memory_stats()["in_use"] <= before
    with pytest.raises(IndexError):
        x.numpy()
    np.testing.assert_array_equal(hg.random.uniform((3,)).numpy(), expected)


@slow
@pytest.mark.parametrize("refused", ["sdpa", "sdpa_backward", "conv_dgrad"])
def test_our_kernels_do_what_cudnn_refuses(refused, stand_in, configure, monkeypatch):
    monkeypatch.setattr("hotgrad.kernels.cuda.cudnn.attention._FEWEST_QUERIES", 1)
    stand_in.refused.add(refused)
    function, shapes = CONVOLUTION if "conv" in refused else ATTENTION
    with pytest.raises(RuntimeError, match=f"cuDNN cannot run this {refused} .*no engine"):
        check(function, operands(shapes))
    configure(cudnn="auto")
    check(function, operands(shapes))
    assert stand_in.executed and refused not in names(stand_in)


@pytest.mark.parametrize(
    ("features", "options", "reason"),
    [
        (8, {"dropout": 0.5}, "dropout"),
        (8, {"causal": True, "query_offset": 1}, "query_offset"),
        (8, {"scale": -1.0}, "positive"),
        (4, {}, "eight"),
    ],
)
def test_always_says_why_cudnn_cannot(features, options, reason):
    x = hg.ones((1, 2, features), device="cuda")
    with hg.autocast(), pytest.raises(RuntimeError, match=f"cuDNN cannot run .*{reason}"):
        hg.attention(x, x, x, **options)
    with pytest.raises(RuntimeError, match="needs bfloat16 or autocast"):
        hg.attention(x, x, x, **options)


def test_a_change_of_setting_takes_effect_at_once(stand_in, configure, monkeypatch):
    counts = []
    for cudnn, tf32 in ("always", False), ("never", True), ("auto", False), ("auto", True):
        configure(cudnn=cudnn, tf32=tf32)
        stand_in.executed.clear()
        assert convolve_ones() == 4
        counts.append(len(stand_in.executed))
    assert counts == [2, 0, 0, 2]  # a plan's first run is its check
    monkeypatch.setattr(library, "frontend", lambda: ImportError("no module named cudnn"))
    forget_plans()
    assert convolve_ones() == 4
    configure(cudnn="always")
    with pytest.raises(RuntimeError, match=r"cannot be loaded .*hotgrad\[cuda\]"):
        convolve_ones()
