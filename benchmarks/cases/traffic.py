"""The bytes that a traced step writes, worked out from its plan."""

from collections import Counter
from unittest import mock

UPDATES = "weights and moments"  # which an optimiser changes in place


def plan_of(case, library):
    """The step's plan, and the lowered graph that it was made from."""
    from hotgrad.tracing import plans

    made = []

    def planning(lowered, make=plans.Plan):
        made.append((make(lowered), lowered))
        return made[-1][0]

    with mock.patch.object(plans, "Plan", planning):
        step = case.prepare(library)
        step(), step()
    return made[-1]


def _bytes(array):
    return array.size * array.dtype.itemsize


def _written(call, seen):
    """A kernel writes its first operand, and any other whose memory nothing has touched yet."""
    if hasattr(call, "stored"):
        return call.stored
    if hasattr(call, "outputs"):
        return call.outputs
    operands = [x for x in call.operands if x is not None]
    return operands[:1] + [x for x in operands if x.storage.planned and x.storage not in seen]


def written_bytes(case, library):
    """By the name of the op. What a kernel keeps in its threads' scratch space is left out."""
    plan, lowered = plan_of(case, library)
    seen = {x.storage for x in [*lowered.arguments, *lowered.variables.values()]}
    counts = Counter({UPDATES: sum(_bytes(lowered.variables[x]) for x in lowered.written)})
    for call in plan.calls:
        arrays = {id(x): x for x in _written(call, seen)}.values()
        seen.update(x.storage for x in arrays)
        counts[call.op_name] += sum(map(_bytes, arrays))
    return counts


def share_written(case):
    """Under autocast, with the kernels that a processor with AMX would choose."""
    from hotgrad.kernels.launchers import microkernels

    wide = written_bytes(case, "traced").total()
    microkernels.prefer("amx_model")
    microkernels.load("amx_model").module.stub_tiles(True)  # only the plan matters
    return written_bytes(case, "traced-bf16").total() / wide
