"""The kernel that runs a plan again and again. It is one launch, so it may be part of a plan."""
cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ..kernels._call cimport UINT8, Call, Settings, item_size, round_up
from ..kernels.arrays.array cimport new_array
from ..kernels.arrays.launch cimport Kernel, Launch, launch
from ..tracing.replay cimport ARENA, FIXED, Plan

import threading

cdef enum:
    STEPS_PER_CHECK = 65536  # between two looks for Ctrl-C

cdef object failure = threading.local()


@cython.final
cdef class Loop:
    """Runs a plan `length` times, or with -1 for as long as its first carry is true.

    The plan takes the carries, a slice of each sequence, and what stays the same. It gives the next
    carries and a slice of each output, all dense. With a `condition` of 0 or 1, it runs only if a
    last operand, a boolean, is that. A carry that is marked `in_place` is changed where it lies.
    """

    cdef Plan plan
    cdef int64_t length, carries, sequences, arguments, outputs, step_count
    cdef int condition
    cdef bint reverse
    cdef bytes marks
    cdef const char* in_place

    def __init__(self, plan, in_place, sequences, length, reverse, condition=-1):
        self.plan, self.carries, self.sequences = plan, len(in_place), sequences
        self.marks = bytes(in_place)
        self.in_place = self.marks
        self.length, self.reverse, self.condition = length, reverse, condition
        self.arguments, self.step_count = len(self.plan.arguments), len(self.plan.calls)
        self.outputs = len(self.plan.results) - self.carries

    def explain(self, *_):
        """A method, so that a launch keeps its loop alive."""
        error, failure.error = failure.error, None
        return error

    def __call__(self, name, arguments, spares, outputs, flag=None):
        """The carries among the arguments get their last values. Each has a spare array."""
        cdef Kernel kernel = Kernel("loops", name, explain=self.explain, takes_bfloat16=True)
        cdef int64_t pointers = 2 + self.arguments + self.carries + self.outputs
        cdef int64_t nbytes = round_up(self.plan.arena_bytes, 8)
        cdef Settings settings
        nbytes += (pointers + self.plan.most_operands) * sizeof(char*)
        kernel.functions[UINT8], settings.chain.links = run_loop, <int64_t><void*>self
        operands = new_array(UINT8, 1, &nbytes), *arguments, *spares, *outputs, flag
        launch(kernel, name, UINT8, operands, &settings)

    cdef void note_failure(self, int64_t step, const Call* call) noexcept with gil:
        failed = <Launch>self.plan.calls[step]
        failure.error = failed.kernel.error(failed.op_name, call.fault)

    cdef bint is_interrupted(self) noexcept with gil:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            failure.error = error
            return True
        return False

    cdef void move_slices(self, const Call* call, char** bases, int64_t index) noexcept nogil:
        """`bases` is numbered as the operands are."""
        cdef int64_t first_output = 1 + self.arguments + self.carries, at
        for at in range(1 + self.carries, 1 + self.carries + self.sequences):
            bases[at] = slice_of(call, at, index)
        for at in range(first_output, first_output + self.outputs):
            bases[at] = slice_of(call, at, index)

    cdef int run(self, const Call* call) noexcept nogil:
        """Operands: the workspace, the plan's arguments, its results, and perhaps the condition."""
        cdef int64_t count = self.arguments + self.carries + self.outputs, done = 0, step, at
        cdef char** bases = <char**>(call.data[0] + round_up(self.plan.arena_bytes, 8))
        cdef char** present = bases + ARENA + 1
        cdef char** following = present + self.arguments
        cdef Call inner = call[0]
        if self.condition >= 0 and (call.data[count + 1][0] != 0) != self.condition:
            return 0
        bases[<int>FIXED], inner.data = NULL, present + count
        memcpy(bases + ARENA, call.data, (count + 1) * sizeof(char*))
        while done < self.length or (self.length < 0 and present[0][0] != 0):
            self.move_slices(call, bases + ARENA, self.length - 1 - done if self.reverse else done)
            step = 0
            if self.plan.run_steps(&step, self.step_count, bases, &inner):
                self.note_failure(step, &inner)
                return 1
            for at in range(self.carries):
                if not self.in_place[at]:
                    present[at], following[at] = following[at], present[at]
            done += 1
            if done % (STEPS_PER_CHECK // (self.step_count + 1) + 1) == 0 and self.is_interrupted():
                return 1
        for at in range(self.carries if done % 2 else 0):
            if not self.in_place[at]:
                memcpy(
                    following[at], present[at],
                    call.layouts[1 + at].size * item_size(call.layouts[1 + at].dtype),
                )
        return 0


cdef inline char* slice_of(const Call* call, int64_t operand, int64_t index) noexcept nogil:
    cdef int64_t step = call.layouts[operand].strides[0] * item_size(call.layouts[operand].dtype)
    return call.data[operand] + index * step


cdef int run_loop(Call* call) noexcept nogil:
    return (<Loop><void*>call.settings.chain.links).run(call)
