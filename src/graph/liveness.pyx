"""Which nodes are needed, and for how long their values are. Checkpoints ask at every step."""


def live_nodes(list nodes, wanted, given=(), bint effects=True):
    """The nodes that compute the wanted values from the given ones, and any that have `effects`."""
    cdef set needed = set(wanted).difference(given)
    cdef list live = []
    for node in reversed(nodes):
        _, inputs, _, outputs, _ = node
        if not needed.isdisjoint(outputs) or (effects and node.has_effect):
            for value in inputs:
                if value not in given:
                    needed.add(value)
            live.append(node)
    return live[::-1]


def last_uses(list nodes, kept):
    """For each value, the index of the last node that makes or takes it, or the end if kept."""
    cdef dict last = {}
    for place, (_, inputs, _, outputs, _) in enumerate(nodes):
        for value in <tuple>inputs + <tuple>outputs:
            last[value] = place
    return last | dict.fromkeys(kept, len(nodes))
