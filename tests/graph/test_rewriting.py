"""The rewriter keeps its index exact, and the cache of plans evicts one entry at a time."""

import numpy as np

import hotgrad as hg
from hotgrad.graph.interpreter import interpret
from hotgrad.graph.rewriting import rewrite, rule
from hotgrad.ops.basic import ADD, MULTIPLY
from hotgrad.tracing.capture import Capture
from hotgrad.tracing.places import Call
from hotgrad.tracing.plans import PlanCache

X, Y = hg.tensor([1.0, 2.0]), hg.tensor([3.0, 5.0])


def graph_of(function):
    return Capture(Call(function, (X, Y), {}, None), lambda _: None).graph()


def names(graph):
    return [node.op.label for node in graph.nodes]


@rule(ADD)
def keep_first_term(graph, node):
    return node.operands.a


def test_what_a_rule_makes_dead_goes_unless_it_can_raise():
    graph = graph_of(lambda x, y: x + hg.exp(hg.sin(y[hg.argmax(x)])))
    rewritten = rewrite(graph, [keep_first_term])
    assert names(rewritten) == ["reshape", "argmax", "take"]
    assert rewritten.results == rewritten.arguments[:1]
    assert names(graph)[-1] == "add"


def test_a_later_rule_sees_the_uses_that_an_earlier_one_removed():
    private = []

    @rule(MULTIPLY)
    def look(graph, node):
        private.append(graph.has_one_use(node.operands.a))

    graph = graph_of(lambda x, y: ((z := hg.exp(x)) * y, y + z))
    rewrite(graph, [look], [keep_first_term], [look])
    assert private == [False, True]


def test_equal_new_nodes_are_shared():
    @rule(MULTIPLY)
    def double_the_second_factor(graph, node):
        return node.changed(b=graph.emit(ADD, node.operands.b, node.operands.b))

    graph = rewrite(graph_of(lambda x, y: x * y * y), [double_the_second_factor])
    assert names(graph) == ["add", "multiply", "multiply"]
    np.testing.assert_array_equal(interpret(graph, [X, Y])[0].numpy(), [36, 200])


def test_the_cache_evicts_only_the_least_recently_used():
    cache, made = PlanCache(3), []
    for key in "abcadacdb":
        assert cache.get(key, lambda key=key: made.append(key) or key.upper()) == key.upper()
    assert made == list("abcdb")
    assert set(cache) == set("bcd")
