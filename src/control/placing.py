"""Giving a whole loop or branch to a device, so that a trace records it as one op.

A body's values on the CPU, such as numbers, counters and the random state, move there too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..core.context import context
from ..core.device import Device
from ..core.dispatch import COPY, IDENTITY
from ..graph.graph import Graph, Node
from .staging import Body


def _must_stay(graph: Graph, node: Node) -> bool:
    if node.subgraphs:
        return any(_must_stay(body, inner) for body in node.subgraphs for inner in body.nodes)
    if node.op.handles_devices:
        return node.op is not COPY
    return node.op.on_host and node.output not in graph.devices


def replaying_device(bodies: Sequence[Body]) -> Device | None:
    """The device that can take all of these bodies, if a trace may be recording."""
    devices = {device for body in bodies for device in body.devices.values()}
    if (
        len(devices) != 1
        or context().runner is None
        or not (device := devices.pop())._replays_loops
    ):
        return None
    return None if any(_must_stay(x, node) for x in bodies for node in x.nodes) else device


def wholly_on(device: Device, body: Body) -> Body:
    nodes = [x._replace(op=IDENTITY, attr_values=()) if x.op is COPY else x for x in body.nodes]
    return replace(body, nodes=nodes, devices=dict.fromkeys(range(len(body.specs)), device))
