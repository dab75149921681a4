"""The record of a forward pass: a flat list of nodes, walked backwards.

Each tensor id that matters has a slot, and nodes name slots. No node refers to another, so
freeing a tape takes no recursion.
"""
cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ..kernels._array cimport same_shape
from ..kernels._call cimport FLOAT32
from ._context cimport Context, context
from ._dispatch cimport Op, Partial, Recorder, apply, is_unshared
from ._tensor cimport Deferred, Tensor, Variable, outline, snapshot

from ._coerce import ASTYPE
from ._dispatch import PASS as _PASS
from .ops._basic import ADD as _ADD
from .ops._basic import SUM_TO


cdef extern from "Python.h":
    Py_ssize_t count_references "Py_REFCNT"(PyObject* held)

cdef object PASS = _PASS
cdef Op ADD = _ADD

cdef struct Numbers:
    int64_t* items
    int64_t count
    int64_t room


cdef inline int reserve(Numbers* numbers, int64_t extra) except -1:
    cdef int64_t room
    cdef void* grown
    if numbers.count + extra > numbers.room:
        room = 2 * (numbers.count + extra) + 64
        grown = PyMem_Realloc(numbers.items, room * sizeof(int64_t))
        if grown == NULL:
            raise MemoryError("the tape cannot grow")
        numbers.items, numbers.room = <int64_t*>grown, room
    return 0


@cython.final
@cython.no_gc
@cython.freelist(128)
cdef class Node:
    cdef readonly Op op
    cdef readonly object origin
    cdef tuple inputs  # an outline stands for each one that no rule reads; likewise in `out`
    cdef object out
    cdef tuple attrs
    cdef int64_t links  # where the slots of its inputs begin, and then those of its outputs
    cdef int64_t outputs


cdef inline bint is_float(Tensor tensor) noexcept:
    return tensor.array.layout.dtype >= FLOAT32


cdef inline bint looks_alike(Tensor a, Tensor b) noexcept:
    return (
        a.array.layout.dtype == b.array.layout.dtype and a.array.layout.contiguous
        and b.array.layout.contiguous and same_shape(&a.array.layout, &b.array.layout)
    )


cdef Tensor fitted(Tensor gradient, Tensor like):
    """Undo the broadcasting and the promotion that the forward op did."""
    if not same_shape(&gradient.array.layout, &like.array.layout):
        gradient = apply(<Op>SUM_TO, (gradient,), (like.shape,))
    if gradient.array.layout.dtype != like.array.layout.dtype:
        gradient = apply(<Op>ASTYPE, (gradient,), (like.dtype,))
    return gradient


cdef inline bint offer(Tensor tensor) noexcept:
    """Let the next op overwrite a tensor, if the caller's one reference is all that sees it."""
    cdef bint owned = count_references(<PyObject*>tensor) == 1 and is_unshared(tensor.array)
    if owned:
        tensor.array.spare = True
    return owned


cdef int aggregate(list totals, int64_t slot, list incoming, Tensor like) except -1:
    """Add the one gradient in `incoming` to a slot's total, in place where that is unseen."""
    gradient = incoming.pop()
    cdef Tensor total = totals[slot], other = None
    cdef Partial partial
    totals[slot] = None
    if type(gradient) is Partial:
        partial = <Partial>gradient
        if total is not None:
            offer(total)
        totals[slot] = apply(partial.op, (total, *partial.inputs), partial.attrs)
    else:
        other = <Tensor?>gradient
        gradient = None
        other = fitted(other, like)
        if total is None:
            totals[slot] = other
            return 0
        if isinstance(total, Deferred) and isinstance(other, Deferred):
            totals[slot] = total.plus(other)
            return 0
        if not offer(total):
            offer(other)
        totals[slot] = apply(ADD, (total, other), ())
        other.array.spare = False
    if total is not None:
        total.array.spare = False
    return 0


cdef class Tape(Recorder):
    cdef list nodes
    cdef list outlines  # by slot
    cdef Numbers links
    # A chained hash table from ids to slots. Ids come from a counter, so their low bits spread.
    cdef Numbers entries  # for each slot, its id and the next slot in its chain
    cdef Numbers heads
    cdef readonly bint spent

    def __cinit__(self):
        self.clear()

    def __dealloc__(self):
        PyMem_Free(self.links.items)
        PyMem_Free(self.entries.items)
        PyMem_Free(self.heads.items)

    cpdef clear(self):
        self.nodes, self.outlines, self.spent = [], [], False
        self.links.count = self.entries.count = 0
        self.rehash(64)

    cdef int rehash(self, int64_t size) except -1:
        cdef int64_t slot
        cdef int64_t* head
        reserve(&self.heads, size - self.heads.count)
        self.heads.count = size
        for slot in range(size):
            self.heads.items[slot] = -1
        for slot in range(self.entries.count // 2):
            head = &self.heads.items[self.entries.items[2 * slot] & (size - 1)]
            self.entries.items[2 * slot + 1], head[0] = head[0], slot
        return 0

    cdef inline int64_t find(self, int64_t id) noexcept:
        cdef int64_t slot = self.heads.items[id & (self.heads.count - 1)]
        while slot >= 0 and self.entries.items[2 * slot] != id:
            slot = self.entries.items[2 * slot + 1]
        return slot

    cdef int64_t add_slot(self, Tensor tensor, Tensor model) except -1:
        """`model` is an outline to share, if it fits."""
        cdef int64_t slot = len(self.outlines)
        reserve(&self.entries, 2)
        if slot >= self.heads.count:
            self.rehash(4 * self.heads.count)
        self.outlines.append(
            model if model is not None and looks_alike(tensor, model) else outline(tensor)
        )
        cdef int64_t* head = &self.heads.items[tensor.id & (self.heads.count - 1)]
        self.entries.items[2 * slot], self.entries.items[2 * slot + 1] = tensor.id, head[0]
        self.entries.count += 2
        head[0] = slot
        return slot

    cdef inline int64_t slot_of(self, Tensor tensor) except -2:
        """-1 for a tensor that no gradient can reach. A trainable Variable gets one unasked."""
        if tensor is None or not is_float(tensor):
            return -1
        cdef int64_t slot = self.find(tensor.id)
        if slot < 0 and isinstance(tensor, Variable) and (<Variable>tensor)._trainable:
            return self.add_slot(tensor, None)
        return slot

    def follow(self, Tensor tensor not None):
        if self.find(tensor.id) < 0:
            self.add_slot(tensor, None)

    def knows(self, Tensor tensor not None):
        return self.find(tensor.id) >= 0

    cpdef bint tracks(self, Tensor tensor) except -1:
        return not self.spent and self.slot_of(tensor) >= 0

    cpdef record(self, Op op, tuple inputs, tuple attrs, object result):
        if not op.differentiable or self.spent:
            return
        cdef bint several = type(result) is tuple
        cdef int64_t count = len(inputs), outputs = len(<tuple>result) if several else 1, index, slot
        cdef uint64_t saves = 0
        cdef Tensor model = None, tensor
        if not several and not is_float(<Tensor>result):
            return
        reserve(&self.links, count + outputs)
        cdef int64_t* links = self.links.items + self.links.count
        for index in range(count):
            slot = -1
            if op.vjp is None or op.vjp[index] is not None:
                slot = self.slot_of(<Tensor>inputs[index])
            links[index] = slot
            if slot >= 0:
                saves |= op.saves[index if op.arity >= 0 else 0]
                if model is None:
                    model = <Tensor>self.outlines[slot]
        if model is None:
            return
        for index in range(outputs):
            tensor = <Tensor>((<tuple>result)[index] if several else result)
            links[count + index] = slot = self.add_slot(tensor, model) if is_float(tensor) else -1
            if slot >= 0:
                model = <Tensor>self.outlines[slot]

        cdef Node node = Node.__new__(Node)
        cdef list kept = []
        for index in range(count):
            tensor = <Tensor>inputs[index]
            if tensor is None or saves >> (index + 1 if op.arity >= 0 else 1) & 1:
                kept.append(snapshot(tensor))
            elif links[index] >= 0:
                kept.append(self.outlines[links[index]])
            elif tensor.array.layout.size <= 8:  # smaller than its outline
                kept.append(snapshot(tensor))
            else:
                kept.append(model if looks_alike(tensor, model) else outline(tensor))
        if saves & 1:
            node.out = result
        elif several:
            node.out = tuple([
                outline(result[index]) if links[count + index] < 0
                else self.outlines[links[count + index]]
                for index in range(outputs)
            ])
        else:
            node.out = model
        node.op, node.inputs, node.attrs = op, tuple(kept), attrs
        node.links, node.outputs = self.links.count, outputs
        self.links.count += count + outputs
        self.nodes.append(node)
        runner = context().runner
        if runner is not None:
            node.origin = runner.origin()

    cdef bytearray mark_needed(self, list sources):
        """1 for each slot that depends on a source, and 2 for a source's own."""
        cdef bytearray marks = bytearray(len(self.outlines))
        cdef unsigned char* needed = marks
        cdef const int64_t* links
        cdef int64_t count, index
        cdef bint reached
        cdef Node node
        for index in sources:
            if index >= 0:
                needed[index] = 2
        for node in self.nodes:
            links, count, reached = self.links.items + node.links, len(node.inputs), False
            for index in range(count):
                reached |= links[index] >= 0 and needed[links[index]] != 0
            for index in range(count, count + node.outputs if reached else 0):
                if links[index] >= 0:
                    needed[links[index]] |= 1
        return marks

    cdef inline int64_t link(self, Node node, int64_t index) except -2:
        # Read afresh each time: a persistent tape may record its own backward pass, and grow.
        if node.links + index >= self.links.count:
            raise RuntimeError("gradient: the tape was reset during its backward pass")
        return self.links.items[node.links + index]

    cdef int pull_back(self, Node node, list totals, const unsigned char* needed) except -1:
        cdef int64_t count = len(node.inputs), index, slot
        cdef bint several = type(node.out) is tuple, reached = False
        cdef list upstreams = [] if several else None, needs, incoming = []
        for index in range(count, count + node.outputs):
            slot, upstream = self.link(node, index), None
            if slot >= 0 and totals[slot] is not None:
                upstream, reached = totals[slot], True
                if needed[slot] < 2:
                    totals[slot] = None
            if several:
                upstreams.append(upstream)
        if not reached:
            return 0
        if node.op.vjp is not None:
            arguments = None
            for index in range(count):
                slot = self.link(node, index)
                if slot < 0 or not needed[slot]:
                    continue
                rule = node.op.vjp[index]
                if rule is not PASS and arguments is None:
                    arguments = (upstream, node.out) + node.inputs + node.attrs
                incoming.append(upstream if rule is PASS else rule(*<tuple>arguments))
                aggregate(totals, slot, incoming, self.outlines[slot])
            return 0
        needs = []
        for index in range(count):
            slot = self.link(node, index)
            needs.append(slot >= 0 and needed[slot] != 0)
        if True not in needs:
            return 0
        gradients = list(node.op.gradients(
            needs, upstreams if several else upstream, node.out, node.inputs, node.attrs
        ))
        upstream = upstreams = None
        for index in range(count):
            if needs[index] and gradients[index] is not None:
                incoming.append(gradients[index])
                gradients[index] = None
                slot = self.link(node, index)
                aggregate(totals, slot, incoming, self.outlines[slot])
        return 0

    def backward(self, list targets, list seeds, list sources, bint keep):
        """The sources' gradients, or None. Unless asked to `keep` them, nodes are freed in turn."""
        cdef Context state = context()
        cdef list ends = [self.slot_of(<Tensor?>target) for target in targets]
        cdef list starts = [self.slot_of(<Tensor?>source) for source in sources]
        cdef bytearray marks = self.mark_needed(starts)
        cdef list totals = [None] * len(marks), nodes = list(self.nodes) if keep else self.nodes
        cdef int64_t slot
        cdef Node node
        if not keep:
            self.nodes, self.spent = [], True
        for slot, seed in zip(ends, seeds):
            if slot >= 0 and marks[slot]:
                aggregate(totals, slot, [seed], self.outlines[slot])
        outer_rule = state.rule
        try:
            while nodes:
                state.rule = node = <Node>nodes.pop()
                self.pull_back(node, totals, marks)
        finally:
            state.rule = outer_rule
        return [None if slot < 0 else totals[slot] for slot in starts]
