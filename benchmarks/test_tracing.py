"""Tracing slows nobody down."""

from .cases import tracing
from .harness.worker import call_in_new_process

GROUP = "the costs of tracing"


def test_guards_of_a_tiny_step(bench):
    guards, _ = call_in_new_process(tracing.guard_seconds, "tiny")
    bench.figure(GROUP, "guards of tiny", 1e6 * guards, "µs", at_most=1.5)


def test_guards_of_a_transformer(bench):
    guards, step = call_in_new_process(tracing.guard_seconds, "gpt")
    bench.figure(GROUP, "guards of gpt, over its step", 100 * guards / step, "%", at_most=1)


def test_changing_lengths(bench):
    epochs = 20
    slowdown = call_in_new_process(tracing.changing_lengths_slowdown, epochs)
    name = f"an LSTM on 60 lengths, traced over plain, first {60 * epochs:,} steps"
    bench.figure(GROUP, name, slowdown, "x", at_most=1.15)
