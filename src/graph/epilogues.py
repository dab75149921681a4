"""Rules that fuse an op into the matrix product, convolution or batch norm that feeds it.

That kernel then does the op as its *epilogue*, while its results are still in registers, which
saves a pass over memory. Each rule applies only where nothing else reads the unfused result.
"""

from collections.abc import Iterator

from ..core.dispatch import ASTYPE, Op
from ..kernels.arrays.array import is_bfloat16
from ..ops.basic import ADD
from ..ops.linalg.matrix_products import BIAS_ADD, PRODUCT
from ..ops.nn.activations import RELU, RELU_GRAD
from ..ops.nn.convolution import CONVOLVE, FOLD_NORM, FUSED_CONVOLVE
from ..ops.nn.fused_norms import ACTIVATED_BATCH_NORM, ACTIVATIONS
from ..ops.nn.normalization import BATCH_NORM
from ..ops.nn.pooling import MAX_POOL, UNPOOL
from .graph import Node
from .rewriting import Rewriter, rule


def _host(graph: Rewriter, node: Node, value: int | None, *ops: Op) -> Node | None:
    """The producer of one of the node's inputs, if it is among `ops` and can absorb the node."""
    host = graph.private_producer(value, *ops)
    if host is None or graph.shape(value) != graph.shape(node.output):
        return None
    if host.op is BATCH_NORM:
        named = host.operands._asdict() | host.attrs._asdict()
        return Node.of(ACTIVATED_BATCH_NORM, host.outputs, activation=None, **named)
    if host.op is PRODUCT and (host.operands.mask is not None or host.attrs.by_columns):
        return None
    # The activation is the last step of every epilogue.
    is_closed = host.attrs.activation if host.op is ACTIVATED_BATCH_NORM else host.attrs.relu
    return None if is_closed else host


def _hosts_of_sum(graph: Rewriter, add: Node, *ops: Op) -> Iterator[tuple[Node, int | None]]:
    """Each term's producer that has no addend yet, with the other term."""
    for term, other in (add.inputs, add.inputs[::-1]):
        if (host := _host(graph, add, term, *ops)) and host.operands.addend is None:
            yield host, other


@rule(RELU)
def relu_into_product(graph: Rewriter, node: Node) -> Node | None:
    host = _host(graph, node, node.operands.x, PRODUCT, CONVOLVE, FUSED_CONVOLVE)
    return host and host.changed(node.outputs, relu=True)


@rule(RELU_GRAD)
def relu_grad_into_product(graph: Rewriter, node: Node) -> Node | None:
    host = _host(graph, node, node.operands.g, PRODUCT)
    return host and host.changed(node.outputs, mask=node.operands.out)


@rule(ADD, BIAS_ADD)
def sum_into_product(graph: Rewriter, node: Node) -> Node | None:
    is_by_column = node.op is BIAS_ADD and node.attrs.axis == len(graph.shape(node.output)) - 1
    for host, other in _hosts_of_sum(graph, node, PRODUCT):
        if node.op is ADD or (is_by_column and other == node.operands.bias):
            return host.changed(node.outputs, addend=other)
    return None


@rule(ASTYPE)
def rounding_into_product(graph: Rewriter, node: Node) -> Node | None:
    """A product can round its own result to bfloat16, after any other epilogue."""
    host, dtype = graph.private_producer(node.operands.x, PRODUCT), graph.specs[node.output].dtype
    if not (host and is_bfloat16(dtype) and graph.specs[host.output].dtype == "float32"):
        return None
    can_round = "bfloat16" in graph.devices.get(node.output, graph.target)._dtypes(PRODUCT).makes
    return host.changed(node.outputs, dtype=dtype) if can_round else None


@rule(BATCH_NORM)
def eval_norm_into_convolution(graph: Rewriter, node: Node) -> Node | None:
    """With fixed statistics, a batch norm is a scale and a shift for each channel."""
    x, center, variance, own, weight, bias = node.inputs
    host = _host(graph, node, x, CONVOLVE)
    if own is not None or not host or graph.touches_bfloat16(node):
        return None
    statistics = {"center": center, "variance": variance, "weight": weight, "bias": bias}
    folded = graph.emit_node(FOLD_NORM, offset=host.operands.bias, eps=node.attrs.eps, **statistics)
    scale, shift = folded.outputs
    named = host.operands._asdict() | host.attrs._asdict() | {"scale": scale, "bias": shift}
    return Node.of(FUSED_CONVOLVE, node.outputs, **named)


@rule(ADD)
def residual_into_convolution(graph: Rewriter, node: Node) -> Node | None:
    for host, other in _hosts_of_sum(graph, node, FUSED_CONVOLVE):
        if graph.specs[node.operands.a] == graph.specs[node.operands.b]:
            return host.changed(node.outputs, addend=other)
    return None


@rule(*(each.op for each in ACTIVATIONS.values()))
def activation_into_norm(graph: Rewriter, node: Node) -> Node | None:
    host = _host(graph, node, node.operands.x, BATCH_NORM, ACTIVATED_BATCH_NORM)
    return host and host.changed(node.outputs, activation=node.op.name)


@rule(ADD)
def residual_into_norm(graph: Rewriter, node: Node) -> Node | None:
    for host, other in _hosts_of_sum(graph, node, BATCH_NORM, ACTIVATED_BATCH_NORM):
        if graph.shape(other) == graph.shape(node.output):
            return host.changed(node.outputs, addend=other)
    return None


@rule(RELU_GRAD)
def relu_grad_before_unpooling(graph: Rewriter, node: Node) -> Node | None:
    """Relu's gradient needs only the elements that pooling chose, so take it on the small image.

    It can then be fused into the product before it.
    """
    unpool = graph.producer(node.operands.g, UNPOOL)
    pool = unpool and graph.producer(unpool.operands.chosen, MAX_POOL)
    if not unpool or not pool or pool.operands.x != node.operands.out:
        return None
    return unpool.changed(node.outputs, g=graph.emit(RELU_GRAD, unpool.operands.g, pool.output))


INTO_CONVOLUTIONS = eval_norm_into_convolution, residual_into_convolution
INTO_PRODUCTS = relu_into_product, relu_grad_into_product, sum_into_product, rounding_into_product
INTO_NORMS = activation_into_norm, residual_into_norm
