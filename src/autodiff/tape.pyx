"""The record of a forward pass: a flat list of nodes, walked backwards.

Each tensor id that matters has a slot, and nodes name slots. No node refers to another, so
freeing a tape takes no recursion.
"""
cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ..kernels.arrays.array cimport count_references, items_of, numpy_dtype, same_shape
from ..kernels._call cimport BFLOAT16, FLOAT32, is_float
from ..kernels.launchers.elementwise cimport Formula
from ..core.context cimport Context, context
from ..core.dispatch cimport Op, Partial, Recorder, apply, apply_at, apply_pair, is_unshared
from .op_log cimport OpLog, restored
from ..core.op cimport MAX_INPUTS, Rule, Saved
from ..core.tensor cimport Deferred, Tensor, Variable, abstract_tensor, snapshot, stand_in

from ..core.dispatch import IDENTITY
from ..core.promotion import ASTYPE
from ..core.op import PASS as _PASS
from ..core.placement import pulled_to
from ..ops.basic import ADD as _ADD
from ..ops.basic import SUM_TO
from .conditional import TAKES_CONDITIONALS, masked, only_if, unwrapped
from .conditional import Conditional as _Conditional
from .element_flags import gradients_by_element

cdef object PASS = _PASS, Conditional = _Conditional
cdef Op ADD = _ADD

include "tape_aggregation.pxi"

# A slot's marks: it depends on a source, it is one, and its gradient goes no further.
cdef enum:
    DEPENDS = 1, SOURCE = 2, STOPS = 4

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
cdef class TapeNode:
    cdef readonly Op op
    cdef readonly object origin
    # An input or output that no rule reads is kept as an abstract tensor, without its memory.
    cdef object out, first, second
    cdef tuple others
    cdef tuple attrs
    cdef int64_t links  # where the slots of its inputs begin, and then those of its outputs
    cdef int inputs, outputs
    cdef bint autocast  # as when the op ran, and again while its rule does
    cdef bint checkpointed  # it may hold placeholders, where a rule needs tensors

    cdef TapeNode with_tensors(self):
        cdef TapeNode node = TapeNode.__new__(TapeNode)
        node.op, node.origin, node.attrs = self.op, self.origin, self.attrs
        node.links, node.inputs, node.outputs = self.links, self.inputs, self.outputs
        node.out, node.first, node.second, node.others = restored(
            (self.out, self.first, self.second, self.others)
        )
        return node

    cdef tuple all_inputs(self):
        if self.inputs > 2:
            return (self.first, self.second) + self.others
        return (self.first, self.second) if self.inputs == 2 else (self.first,)

    cdef object call(self, Rule rule, object g):
        cdef PyObject* pair[2]
        pair[0], pair[1] = <PyObject*>self.first, <PyObject*>self.second
        cdef Saved saved = Saved(<PyObject*>self.out, &pair[0], self.inputs, <PyObject*>self.attrs)
        if self.inputs > 2:
            inputs = self.all_inputs()
            saved.inputs = items_of(inputs)
        return rule.call(g, None, &saved)


cdef inline bint holds_floats(Tensor tensor) noexcept:
    return is_float(tensor.array.layout.dtype)


cdef int donate_results(TapeNode node) except -1:
    """Let the rule overwrite those of an op's results that only its node still holds."""
    cdef PyObject* result
    cdef Py_ssize_t index
    if type(node.out) is tuple and count_references(<PyObject*>node.out) == 1:
        for index in range(node.outputs):
            result = items_of(<tuple>node.out)[index]
            if is_private(<object>result):
                (<Tensor>result).array.donated = True
    return 0


cdef class Tape(Recorder):
    cdef list nodes
    cdef list abstract_tensors  # by slot
    cdef Numbers links
    # A chained hash table from ids to slots. Ids come from a counter, so their low bits spread.
    cdef Numbers entries  # for each slot, its id and the next slot in its chain
    cdef Numbers heads
    cdef bint has_bfloat16
    cdef readonly bint spent
    cdef public OpLog op_log  # of the checkpointed block that is running, if any
    cdef public bint is_persistent  # so it may record its own backward pass
    cdef public bint keeps_stand_ins  # in place of the tensor objects that it is shown

    def __cinit__(self):
        self.clear()

    def __dealloc__(self):
        PyMem_Free(self.links.items)
        PyMem_Free(self.entries.items)
        PyMem_Free(self.heads.items)

    cpdef clear(self):
        self.nodes, self.abstract_tensors, self.spent = [], [], False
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
        """`model` is an abstract tensor to share, if it fits."""
        cdef int64_t slot = len(self.abstract_tensors)
        reserve(&self.entries, 2)
        if slot >= self.heads.count:
            self.rehash(4 * self.heads.count)
        self.abstract_tensors.append(
            model if model is not None and looks_alike(tensor, model) else abstract_tensor(tensor)
        )
        cdef int64_t* head = &self.heads.items[tensor.id & (self.heads.count - 1)]
        self.entries.items[2 * slot], self.entries.items[2 * slot + 1] = tensor.id, head[0]
        self.entries.count += 2
        self.has_bfloat16 |= tensor.array.layout.dtype == BFLOAT16
        head[0] = slot
        return slot

    cdef inline int64_t slot_of(self, Tensor tensor) except -2:
        """-1 for a tensor that no gradient can reach. A trainable Variable always gets one."""
        if tensor is None or not holds_floats(tensor):
            return -1
        cdef int64_t slot = self.find(tensor.id)
        if slot < 0 and isinstance(tensor, Variable) and (<Variable>tensor)._trainable:
            return self.add_slot(tensor, None)
        return slot

    def follow(self, Tensor tensor not None):
        if self.find(tensor.id) < 0:
            self.add_slot(tensor, None)

    @property
    def elements(self):
        """Of all the tensors that a backward pass may make a gradient for."""
        return sum([abs((<Tensor>each).array.layout.size) for each in self.abstract_tensors])

    def knows(self, Tensor tensor not None):
        return self.find(tensor.id) >= 0

    cpdef bint tracks(self, Tensor tensor) except -1:
        return not self.spent and self.slot_of(tensor) >= 0

    cdef inline object kept(self, Tensor tensor, bint saved, int64_t slot, Tensor model):
        if saved and self.op_log is not None and tensor is not None:
            return self.op_log.save(tensor)
        if tensor is None or saved or (slot < 0 and tensor.array.layout.size <= 8):
            if self.keeps_stand_ins and tensor is not None:
                return stand_in(tensor, tensor)
            return tensor if type(tensor) is Tensor else snapshot(tensor)
        if slot >= 0:
            return self.abstract_tensors[slot]
        return model if looks_alike(tensor, model) else abstract_tensor(tensor)

    cdef int record_at(
        self, Op op, PyObject** inputs, Py_ssize_t count, tuple attrs, object result
    ) except -1:
        if not op.differentiable or self.spent:
            return 0
        cdef bint several = type(result) is tuple
        cdef int64_t outputs = len(<tuple>result) if several else 1, index, slot
        cdef uint64_t saves = 0
        cdef int64_t at
        cdef Tensor model = None, tensor
        if not several and not holds_floats(<Tensor>result):
            return 0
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
                    model = <Tensor>self.abstract_tensors[slot]
        if model is None:
            return 0
        for index in range(outputs):
            tensor = <Tensor>((<tuple>result)[index] if several else result)
            slot = self.add_slot(tensor, model) if holds_floats(tensor) else -1
            links[count + index] = slot
            if slot >= 0:
                model = <Tensor>self.abstract_tensors[slot]

        cdef TapeNode node = TapeNode.__new__(TapeNode)
        if op.arity < 0:
            saves |= -(saves & 2)  # its rule keeps all its inputs or none
        node.first = self.kept(<Tensor>inputs[0], saves & 2, links[0], model)
        if count > 1:
            node.second = self.kept(<Tensor>inputs[1], saves & 4, links[1], model)
        if count > 2:
            node.others = tuple([
                self.kept(<Tensor>inputs[at], saves >> min(at + 1, 63) & 1, links[at], model)
                for at in range(2, count)
            ])
        node.checkpointed = self.op_log is not None
        if saves & 1 and (node.checkpointed or self.keeps_stand_ins):
            node.out = (
                tuple([self.kept(tensor, True, -1, None) for tensor in <tuple>result]) if several
                else self.kept(<Tensor>result, True, -1, None)
            )
        elif saves & 1:
            node.out = result
        elif several:
            node.out = tuple([
                abstract_tensor(result[index]) if links[count + index] < 0
                else self.abstract_tensors[links[count + index]]
                for index in range(outputs)
            ])
        else:
            node.out = model
        node.op, node.inputs, node.attrs = op, count, attrs
        node.links, node.outputs = self.links.count, outputs
        self.links.count += count + outputs
        self.nodes.append(node)
        cdef Context state = context()
        node.autocast = state.autocast
        if state.runner is not None:
            node.origin = state.runner.origin()
        return 0

    cdef bytearray mark_needed(self, list sources, unsigned char source_mark):
        """The marks of the slots."""
        cdef bytearray marks = bytearray(len(self.abstract_tensors))
        cdef unsigned char* needed = marks
        cdef const int64_t* links
        cdef int64_t count, index
        cdef bint reached
        cdef TapeNode node
        for index in sources:
            if index >= 0:
                needed[index] = source_mark
        for node in self.nodes:
            links, count, reached = self.links.items + node.links, node.inputs, False
            for index in range(count):
                reached |= links[index] >= 0 and needed[links[index]] != 0
            for index in range(count, count + node.outputs if reached else 0):
                if links[index] >= 0:
                    needed[links[index]] |= DEPENDS
        return marks

    cdef inline int64_t link(self, TapeNode node, int64_t index) except -2:
        # Read afresh each time: a persistent tape may record its own backward pass, and grow.
        if node.links + index >= self.links.count:
            raise RuntimeError("gradient: the tape was reset during its backward pass")
        return self.links.items[node.links + index]

    cdef inline object take(self, list totals, int64_t slot, const unsigned char* needed):
        """A slot's accumulated gradient. The slot is cleared unless it is a source's."""
        total = None if slot < 0 or needed[slot] & STOPS else totals[slot]
        if total is not None and not needed[slot] & SOURCE:
            totals[slot] = None
        return total

    cdef int pull_each(
        self, Context state, TapeNode node, list totals, const unsigned char* needed
    ) except -1:
        """For an op with one output, and a rule for each input."""
        cdef int64_t last = -1, index, slot
        upstream = self.take(totals, self.link(node, node.inputs), needed)
        for index in range(node.inputs if upstream is not None else 0):
            slot = self.link(node, index)
            last = index if slot >= 0 and needed[slot] else last
        if node.checkpointed and last >= 0:
            node = node.with_tensors()
        live, is_masked = None, False
        if type(upstream) is Conditional:
            if upstream.live.ndim:
                totals[self.link(node, node.inputs)] = upstream
                return self.pull_all(state, node, totals, needed)
            upstream, live, is_masked = upstream.value, upstream.live, upstream.is_masked
        for index in range(last + 1):
            slot = self.link(node, index)
            if slot < 0 or not needed[slot]:
                continue
            rule, like = node.op.vjp[index], self.abstract_tensors[slot]
            if rule is PASS and live is not None:
                add_conditional(state, totals, slot, only_if(upstream, live, is_masked), like)
                continue
            if rule is PASS:
                aggregate(state, totals, slot, upstream, index == last, <Tensor>like)
                continue
            if index == last and (<Rule>rule).may_overwrite_g and not state.recorders and (
                is_private(upstream)
            ):
                (<Tensor>upstream).array.donated = True
            gradient = node.call(<Rule>rule, upstream)
            (<Tensor>upstream).array.donated = False
            if index == last:
                upstream = None
            if live is not None:
                gradient = only_if(gradient, live, is_masked and node.op.jvp == "linear")
            aggregate(state, totals, slot, gradient, True, <Tensor>like)
        return 0

    cdef int pull_all(
        self, Context state, TapeNode node, list totals, const unsigned char* needed
    ) except -1:
        cdef int64_t count = node.inputs, index, slot
        cdef list upstreams = [], needs = []
        cdef bint reached = False, is_conditional = False, by_element = False
        for index in range(count, count + node.outputs):
            upstreams.append(self.take(totals, self.link(node, index), needed))
            reached |= upstreams[index - count] is not None
            if type(upstreams[index - count]) is Conditional:
                is_conditional = True
                by_element |= upstreams[index - count].live.ndim > 0
        for index in range(count):
            slot = self.link(node, index)
            needs.append(slot >= 0 and needed[slot] != 0)
        if not reached or True not in needs:
            return 0
        if node.checkpointed:
            node = node.with_tensors()
        live = None
        if by_element and type(node.out) is tuple and node.op in TAKES_CONDITIONALS:
            by_element = False
        if is_conditional and not by_element and node.op not in TAKES_CONDITIONALS:
            upstreams, live, _ = unwrapped(upstreams)
        cdef bint donates_g = False
        if not (state.recorders or by_element) and node.op.backward is not None and (
            node.op.backward.may_overwrite_g
        ):
            if type(node.out) is not tuple:
                donates_g = is_private(<object>PyList_GET_ITEM(upstreams, 0))
            elif self.spent:
                donate_results(node)
        if donates_g:
            (<Tensor>upstreams[0]).array.donated = True
        cdef list gradients
        if by_element:
            gradients = gradients_by_element(
                node.op, needs, upstreams, node.out, node.all_inputs(), node.attrs
            )
        else:
            gradients = list(node.op.gradients(
                needs, upstreams if type(node.out) is tuple else upstreams[0], node.out,
                node.all_inputs(), node.attrs,
            ))
        if donates_g:
            (<Tensor>upstreams[0]).array.donated = False
        upstreams = None
        for index in range(count):
            gradient, gradients[index] = gradients[index], None
            if needs[index] and gradient is not None:
                slot = self.link(node, index)
                if live is not None:
                    gradient = only_if(gradient, live)
                aggregate(state, totals, slot, gradient, True, self.abstract_tensors[slot])
        return 0

    cdef int round_total(self, list totals, int64_t slot) except -1:
        if slot >= 0 and is_bfloat16(self.abstract_tensors[slot]):
            total, live, is_masked = totals[slot], None, False
            if type(total) is Conditional:
                total, live, is_masked = total.value, total.live, total.is_masked
            if total is not None and not is_bfloat16(total):
                total = apply(<Op>ASTYPE, (total,), (numpy_dtype(BFLOAT16),))
                totals[slot] = total if live is None else Conditional(total, live, is_masked)
        return 0

    cdef dict finished_by(self, list nodes, list sources):
        """For each node's index, the sources whose gradients are complete once its rule has run."""
        cdef set waiting = set(sources)
        cdef dict finished = {}
        cdef int64_t place, index
        for place in range(len(nodes)):
            for index in range((<TapeNode>nodes[place]).inputs):
                slot = self.link(<TapeNode>nodes[place], index)
                if slot in waiting:
                    waiting.remove(slot)
                    finished.setdefault(place, []).append(slot)
        return finished

    def backward(
        self, list targets, list seeds, list sources, bint keep, bint stops_at_sources=False,
        bint finishes=True,
    ):
        """The sources' gradients, or None. Unless asked to `keep` them, nodes are freed in turn.

        A caller that adds to them passes `finishes=False`. They may then be `Conditional`, and that
        of a bfloat16 source may be float32.
        """
        cdef Context state = context()
        cdef list ends = [self.slot_of(<Tensor?>target) for target in targets]
        cdef list starts = [self.slot_of(<Tensor?>source) for source in sources]
        cdef bytearray marks = self.mark_needed(starts, SOURCE | STOPS * stops_at_sources)
        cdef list totals = [None] * len(marks), nodes = list(self.nodes) if keep else self.nodes
        cdef const unsigned char* needed = marks
        cdef int64_t slot, index, at
        cdef TapeNode node
        cdef bint rounds = self.has_bfloat16
        # Each float32 total is rounded as soon as it is complete, to free its memory.
        cdef dict finished = self.finished_by(nodes, starts * finishes) if rounds else None
        if not keep:
            self.nodes, self.spent = [], True
        # Each rule runs where its op ran, whatever block the backward pass is called in.
        outer_rule, outer_device, state.device = state.rule, state.device, None
        cdef bint outer_autocast = state.autocast
        try:
            for slot, seed in zip(ends, seeds):
                if slot >= 0 and marks[slot]:
                    aggregate(state, totals, slot, seed, False, self.abstract_tensors[slot])
            for index in range(len(nodes) - 1, -1, -1):
                state.rule = node = <TapeNode>nodes[index]
                nodes[index], state.autocast = None, node.autocast
                if rounds and node.op is not IDENTITY:
                    for at in range(node.inputs, node.inputs + node.outputs):
                        self.round_total(totals, self.link(node, at))
                if node.op.vjp is None:
                    self.pull_all(state, node, totals, needed)
                else:
                    self.pull_each(state, node, totals, needed)
                if rounds:
                    for slot in finished.get(index, ()):
                        self.round_total(totals, slot)
            if finishes:
                for slot in starts:
                    if rounds:
                        self.round_total(totals, slot)
                    if slot >= 0 and type(totals[slot]) is Conditional:
                        totals[slot] = masked(totals[slot])
        finally:
            state.rule, state.device, state.autocast = outer_rule, outer_device, outer_autocast
        return [None if slot < 0 else totals[slot] for slot in starts]
