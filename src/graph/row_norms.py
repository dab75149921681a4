"""Rules that join a layer or RMS norm with the sums around it, on a GPU.

There a product is quickest if it only stores its result in bfloat16, and leaves all adding to the
norm, which has to pass over memory anyway.
"""

from ..core.device import CPU
from ..ops.basic import ADD, RESHAPE, SUM_TO
from ..ops.linalg.matrix_products import PRODUCT
from ..ops.nn.fused_norms import ADD_ROWS_GRAD, NORM_GRAD_OF_SUM, NORM_OF_SUM
from ..ops.nn.normalization import LAYER_NORM, LAYER_NORM_GRAD, RMS_NORM, RMS_NORM_GRAD
from .graph import Node
from .rewriting import Rewriter, rule

_MOST_TERMS = 3


def _has_whole_terms(graph: Rewriter, add: Node) -> bool:
    a, b = add.operands
    return bool(graph.specs[a] == graph.specs[b] == graph.specs[add.output])


@rule(ADD)
def residual_into_row_norm(graph: Rewriter, add: Node) -> int | None:
    norm = next(iter(graph.consumers(add.output)), None)
    if graph.target is CPU or not norm or norm.op not in (LAYER_NORM, RMS_NORM):
        return None
    x, *parameters = norm.inputs
    if x != add.output or x in parameters or graph.touches_bfloat16(norm):
        return None
    if not _has_whole_terms(graph, add):
        return None
    graph.cursor = graph.position(norm.output)
    fused = graph.emit_node(NORM_OF_SUM, *add.inputs, *parameters, **norm.attrs._asdict())
    graph.replace(norm, fused.output)
    return fused.outputs[1] if graph.is_used(add.output) else None


def _split_sum(graph: Rewriter, value: int) -> list[int]:
    """Two values that add up to this one, if nothing else needs their sum."""
    node = graph.private_producer(value, ADD, PRODUCT)
    if not node or graph.touches_bfloat16(node):
        return []
    if node.op is ADD:
        return list(node.operands) if _has_whole_terms(graph, node) else []
    addend, attrs = node.operands.addend, node.attrs
    is_plain = attrs.autocast and not attrs.relu and node.operands.mask is None
    if not is_plain or addend is None or graph.specs[addend] != graph.specs[value]:
        return []
    return [addend, value]


def _terms(graph: Rewriter, g: int) -> tuple[list[int], list[Node]]:
    """Those of a sum, with the products that are among them once they have no addend."""
    terms, products = [g], list[Node]()
    while len(terms) < _MOST_TERMS and (parts := _split_sum(graph, terms[0])):
        if product := graph.producer(terms[0], PRODUCT):
            products.append(product)
        terms[:1] = parts
    return terms, products


def _only_rounds(graph: Rewriter, reader: Node, value: int) -> bool:
    """Whether the reader is a product that would round the value, or a view for such ones."""
    if reader.op is RESHAPE:
        readers = graph.consumers(view := reader.output)
        return not graph.is_returned(view) and all(_only_rounds(graph, x, view) for x in readers)
    if reader.op is not PRODUCT:
        return False
    return reader.attrs.autocast and value not in (reader.operands.addend, reader.operands.mask)


@rule(LAYER_NORM_GRAD, RMS_NORM_GRAD, ADD_ROWS_GRAD)
def sums_into_row_norm_grad(graph: Rewriter, node: Node) -> None:
    """The result also comes as a copy for the products, which a plan can keep in bfloat16."""
    if graph.target is CPU or graph.touches_bfloat16(node):
        return
    addend, g, x, weight = (None, *node.inputs)[-4:]
    by_x, by_weight, by_bias = node.outputs
    assert g is not None
    terms, products = _terms(graph, g)
    readers = graph.consumers(by_x)
    moved = [each for each in readers if _only_rounds(graph, each, by_x)]
    moved += [each for each in readers if moved and each.op is SUM_TO]  # their bias's gradient
    if len(moved) == len(readers) and not graph.is_returned(by_x):
        moved = []
    copy, sums = len(graph.specs), 2 if graph.is_used(by_bias) else int(graph.is_used(by_weight))
    graph.specs.append(graph.specs[by_x])
    outputs = (by_x, copy, by_weight, by_bias)[: 2 + sums]
    options = node.attrs._asdict() | {"sums": sums, "copies": bool(moved)}
    fused = Node.of(NORM_GRAD_OF_SUM, outputs, addend, *terms, x=x, weight=weight, **options)
    graph.replace(node, fused)
    for product in products:
        graph.replace(product, product.changed(addend=None))
    for reader in moved:
        inputs = tuple([copy if each == by_x else each for each in reader.inputs])
        graph.replace(reader, reader._replace(inputs=inputs))
