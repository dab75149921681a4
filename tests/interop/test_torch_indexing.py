"""Indexing, scatters and routing run on hotgrad, with PyTorch's values, gradients and errors."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

from hotgrad.interop.torch.subgraph import Subgraph  # noqa: E402
from hotgrad.torch import explain  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")

REDUCTIONS = "sum", "prod", "mean", "amax", "amin"
IDS = torch.tensor([4, 0, 2, 2, 0, 2])


def tied(*shape):
    """Few different values, zero among them."""
    return torch.randint(-2, 3, shape).float().requires_grad_()


def real(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def check(monkeypatch, each_way):
    """Compare each of a function's results, and its gradients. No op may stay in PyTorch."""

    def run(function, *inputs):
        monkeypatch.setattr(Subgraph, "_in_pytorch", lambda *_: pytest.fail("ran in PyTorch"))
        reasons = explain(function, *inputs).reasons
        assert not {op: why for op, why in reasons.items() if "real view" not in str(why)}
        leaves = [x for x in inputs if x.requires_grad]
        pairs = zip(compiled(function)(*inputs), function(*inputs), strict=True)
        for at, results in enumerate(pairs):
            assert_same(*results, f"result {at}")
            if results[1].requires_grad:
                g = torch.randn_like(results[1])
                options = {"retain_graph": True, "materialize_grads": True}
                found = [torch.autograd.grad(y, leaves, g, **options) for y in results]
                for gradients in zip(*found, strict=True):
                    assert_same(*gradients, f"a gradient of result {at}")

    return run


@pytest.mark.parametrize("include_self", [True, False])
def test_reductions_with_ties_and_zeros(check, include_self):
    def function(x, values, elements, rows):
        options = {"include_self": include_self}
        expanded = rows[:, None].expand_as(values)
        return [
            *(x.scatter_reduce(0, elements, values, way, **options) for way in REDUCTIONS),
            *((x * 1).scatter_reduce_(0, expanded, values, way, **options) for way in REDUCTIONS),
            *(x.index_reduce(0, rows, values, way, **options) for way in REDUCTIONS[1:]),
        ]

    check(function, tied(5, 8), tied(6, 8), torch.randint(5, (6, 8)), IDS)


def test_writes_with_repeated_indices(check):
    def function(x, values, elements, rows, mask):
        put, masked = x * 2, x * 3
        put[rows, -rows] = values[:, 0]
        masked[mask] = 7
        return [
            *(put, masked, x.index_put((rows - 5,), values, accumulate=True)),
            *(x.scatter(0, elements, values), x.scatter(1, elements[:2, :3], 2.5)),
            x.scatter_add(1, elements[:3], values[:3]),
            torch.zeros_like(x).index_add_(0, rows, values, alpha=2),
            *((x * 1).index_copy_(0, rows, values), x.index_fill(1, rows, values[0, 0])),
            *(x.masked_scatter(mask, values), x.slice_scatter(values[:2], 0, 1, 5, 2)),
        ]

    check(function, real(5, 8), real(6, 8), torch.randint(5, (6, 8)), IDS, torch.rand(5, 8) < 0.5)


def test_indices_on_axes_that_are_not_neighbours(check):
    def function(x, values, rows):
        y = x * 1
        y[:, rows, :, rows] = values
        return [y]

    check(function, real(2, 5, 3, 6), real(3, 2, 3), IDS[:3])


def test_indices_of_int32(check):
    def function(x, ids):
        return x.index_select(0, ids), x.gather(1, ids[None]), x.index_add(0, ids, x[ids])

    check(function, real(5, 8), IDS.int())


def test_sorting(check):
    def function(x, distinct, edges):
        return [
            *(
                *x.sort(),
                *x.topk(5),
                *distinct.topk(5, sorted=False),
                *x.sort(descending=True, stable=True),
                x.argsort(dim=0, stable=True),
            ),
            *(*distinct.topk(3), *distinct.topk(2, 0, largest=False), *x.median(1)),
            *(torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True)),
        ]

    x = tied(4, 40).detach()
    x[1, 3] = x[1, 7] = math.nan
    check(function, x.requires_grad_(), real(4, 40), torch.tensor([-2.0, -1, -1, 0.5, 2]))


def test_values_at_the_edges_of_a_histogram_s_bins(check):
    def function(x):
        return [x.histc(bins, 0.1, 0.7) for bins in (1, 3, 6, 60)] + [(x * 100).histc(64, 0, 63)]

    check(function, torch.cat([torch.arange(80) / 100, torch.tensor([math.nan, -math.inf])]))


@pytest.mark.parametrize("padding", [None, 0])
def test_bags(check, padding):
    def function(table, factors, ids, offsets):
        def bags(*given, **options):
            return functional.embedding_bag(
                given[0], table, *given[1:], padding_idx=padding, **options
            )

        return [
            *(bags(ids, offsets, mode=mode) for mode in ("sum", "mean", "max")),
            bags(ids, offsets, mode="sum", per_sample_weights=factors, include_last_offset=True),
            bags(ids.view(2, 3)),
        ]

    check(function, tied(5, 8), real(6), IDS, torch.tensor([0, 3, 3, 4, 6]))


def test_a_mixture_of_experts(check):
    pytest.importorskip("transformers.integrations.moe")

    def function(x, router, experts):
        weights, chosen = (x @ router).softmax(-1).topk(2)
        weights /= weights.sum(-1, keepdim=True)
        ids, order = chosen.flatten().sort()
        ends = ids.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        y = torch.ops.transformers.grouped_mm_fallback(
            x.repeat_interleave(2, 0)[order], experts.mT, ends
        )
        y = torch.empty_like(y).index_copy_(0, order, y)
        return [(y.view(len(x), 2, -1) * weights[..., None]).sum(1)]

    check(function, real(9, 8), real(8, 4), real(4, 12, 8))


def test_pairs_from_a_triangle(check):
    def function(x):
        rows, columns = torch.tril_indices(4, 5, -1)
        return x[:, rows, columns], torch.triu_indices(3, 2, dtype=torch.int32) + 1

    check(function, real(2, 4, 5))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: x.index_add(0, i, x[:2]), [-1, 3]),
        (lambda x, i: x.index_add(0, i, x[i % 3] * 2), [-1, 3]),
        (lambda x, i: x.index_copy(0, i, x[:2]), [-1, 3]),
        (lambda x, i: x.index_put((i,), x[0]), [-4, 3]),
        (lambda x, i: x.index_put((i, i * 0), x[0, 0]), [-4, 3]),
        (lambda x, i: x.scatter(0, i[None], 1.0), [-1, 3]),
        (lambda x, i: x.scatter_reduce(0, i[:, None].expand(2, 8), x[:2], "amax"), [-1, 3]),
        (lambda x, i: functional.embedding_bag(i[None], x, mode="sum"), [-1, 3]),
    ],
)
def test_an_index_out_of_range_raises_pytorch_s_error(function, bad):
    x, good, ours = torch.randn(3, 8), torch.tensor([0, 2]), compiled(function)
    assert_same(ours(x, good), function(x, good))
    for index in bad:
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, torch.tensor([0, index]))
        with pytest.raises(expected.type) as raised:
            ours(x, torch.tensor([0, index]))
        assert str(raised.value).splitlines()[0] == str(expected.value).splitlines()[0]
