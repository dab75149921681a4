"""The records of ops, and what is built on them: transforms, and nodes with subgraphs."""

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg
from hotgrad.core.dispatch import Op, apply
from hotgrad.core.op import all_ops, find_op
from hotgrad.core.tensor import Transformed
from hotgrad.core.transform import Transform
from hotgrad.graph.graph import Graph, Node
from hotgrad.graph.listing import Listing
from hotgrad.tracing.capture import Capture
from hotgrad.tracing.places import Call

X = np.array([[0.5, 1.0, 2.0], [1.5, 3.0, 0.25]])


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("add", ()),
        ("reshape", ()),
        ("exp", ("out",)),
        ("divide", ("out", "b")),
        ("linear", ("x", "weight")),
        ("take", ("indices",)),
    ],
)
def test_an_op_saves_only_what_its_rules_read(name, saved):
    assert find_op(name).saved == saved


def test_every_op_can_reach_a_device_that_has_only_primitives():
    stranded = [
        op.name
        for op in all_ops()
        if not (op.primitive or op.decomposition or op.handles_devices or op.on_host)
    ]
    # These depend on their pivots, step by step, so such a device leaves them to the host.
    factoring = {"cholesky", "cofactors", "det", "inv", "slogdet", "solve", "solve_triangular"}
    only_for_gpus = {"tracked_moments", "pooled_batch_norm", "activated_batch_norm_grad"}
    assert set(stranded) <= {"read", "assign", *factoring, *only_for_gpus}


def test_a_bad_record_is_refused():
    with pytest.raises(ValueError, match="already an op named 'add'"):
        Op("add", abs)
    with pytest.raises(TypeError, match="asks for 'y'"):
        Op("misspelled", None, vjp=[lambda g, y: g * y])
    with pytest.raises(TypeError, match="a rule or None for each"):
        Op("one_rule_short", None, "a b", vjp=[lambda g: g])


def test_attributes_go_by_order_name_or_default():
    total, x = find_op("sum"), hg.tensor(X)
    assert_close(total(x, (0,), divisor=2), X.mean(0))
    assert total(x, axes=(1,), keepdims=True).shape == (2, 1)
    for named in ({}, {"axes": (0,), "keep": True}):
        with pytest.raises(TypeError, match="its attributes are"):
            total(x, **named)


class Rows(Transformed):
    def __init__(self, transform, rows):
        super().__init__(rows[0])
        self.transform, self.rows = transform, rows


class RowByRow(Transform):
    """The simplest mapping over a leading axis: each op runs once for each row."""

    def rewrite(self, op, inputs, attrs):
        ours = [self.owns(x) for x in inputs]
        count = len(inputs[ours.index(True)].rows)
        columns = [x.rows if own else [x] * count for x, own in zip(inputs, ours, strict=True)]
        return Rows(self, [apply(op, row, attrs) for row in zip(*columns, strict=True)])


def mapped(function):
    def call(x):
        transform = RowByRow()
        rows = Rows(transform, list(hg.unstack(hg.asarray(x) if type(x) is np.ndarray else x)))
        with transform.active():
            result = function(rows)
        return hg.stack(result.rows)

    return call


def energy(row):
    return hg.sum(hg.sin(row) * row)


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function])
def test_a_transform_composes_with_gradients_in_either_order(wrap):
    slope = np.cos(X) * X + np.sin(X)
    for function, expected in [
        (mapped(energy), (np.sin(X) * X).sum(1)),
        (hg.grad(lambda x: hg.sum(mapped(energy)(x))), slope),
        (mapped(hg.grad(energy)), slope),
        (mapped(mapped(hg.exp)), np.exp(X)),
        (hg.grad(lambda x: hg.sum(mapped(hg.grad(energy))(x))), 2 * np.cos(X) - X * np.sin(X)),
    ]:
        function = wrap(function)
        for _ in range(2):
            assert_close(function(hg.tensor(X)), expected, 1e-12)


def test_a_transformed_tensor_never_reaches_a_kernel():
    escaped = Rows(RowByRow(), [hg.ones(2)])
    for use in (hg.exp, hg.Tensor.numpy, hg.Variable):
        with pytest.raises(TypeError, match="no values"):
            use(escaped)


def test_a_node_lists_its_subgraph_and_has_its_effects():
    def around(function):
        x = hg.tensor(X @ X.T)
        body = Capture(Call(function, (x,), {}, None), lambda _: None).graph()
        node = Node.of(Op("loop", None, "x", "body"), (1,), x=0, body=body)
        return Graph([node], body.specs[:1] * 2, arguments=[0], results=[1])

    graph = around(lambda x: hg.relu(x @ x))
    assert "loop {\n  %0: float64[2, 2] = argument" in repr(Listing(graph))
    assert not graph.nodes[0].has_effect
    assert around(lambda x: hg.take(x, [0, 1], 0)).nodes[0].has_effect
