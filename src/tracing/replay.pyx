"""A plan: prebound kernel calls, run in one loop without the GIL.

An operand is an offset from a base. The bases of a call are the arena, the arguments, the
Variables, the packed copies of unchanged weights, and a fresh buffer for each array that outlives
the call. Constants have real addresses.
A group of small launches is one job, in which each task runs a strand of them.
"""
cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t

from ..core.claims cimport Claim, claim, claims_open, wait_for_writers
from ..core.dispatch cimport is_unshared, rebind
from ..core.tensor cimport Tensor, Variable, wrap
from ..kernels.arrays.array cimport Array, address, lie_alike, new_array, same_shape, view_at
from ..kernels._call cimport UINT8, Call, Layout, Machine, Settings
from ..kernels.cpu.elementwise.block cimport MAP_OPERANDS
from ..kernels.system.debug cimport poison, poison_scratch, poisoning
from ..kernels.launchers.elementwise cimport copy
from ..kernels.arrays.launch cimport Launch
from ..kernels.system.threads cimport this_machine, thread_scratch
from ..graph.chains cimport MAX_LINKS, Chain, run_chain

from time import perf_counter_ns

from ..graph.chains import chain_elementwise
from ..graph.arena import place_by_lifetime
from ..graph.groups import group_small_launches
from ..graph.lowering import Commit, HostCall

GROUP_NAME = "small kernels in one job"

cdef struct GroupJob:
    void* plan
    char** bases
    const int64_t* strand_starts
    Machine machine  # with one thread, since the others have strands of their own


class ResultsChanged(ValueError):
    """A callback gave other shapes or dtypes than it did while it was traced."""


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(max(count, <size_t>1), size)
    if memory == NULL:
        raise MemoryError("function: cannot allocate a plan")
    return memory


cdef object operands_of(object step):
    return step.inputs + step.outputs if type(step) is HostCall else step.operands


cdef void run_strand(void* context, int64_t strand, char* scratch) noexcept nogil:
    cdef const GroupJob* job = <GroupJob*>context
    cdef char* data[MAX_LINKS * MAP_OPERANDS]  # a chain has the most operands of any small step
    cdef int64_t number
    cdef Call call
    call.data, call.machine, call.scratch = data, &job.machine, scratch
    for number in range(job.strand_starts[strand], job.strand_starts[strand + 1]):
        poison_scratch(scratch)
        (<Plan>job.plan).run_step(number, job.bases, &call)


cdef void run_group(void* plan, const Step* first, char** bases, const Call* call) noexcept nogil:
    cdef GroupJob job = GroupJob(plan, bases, first.strand_starts, call.machine[0])
    job.machine.threads = 1
    call.machine.run_tasks(run_strand, &job, first.strands, call.scratch)


@cython.final
cdef class Plan:
    def __init__(self, lowered):
        self.arguments, self.results = lowered.arguments, lowered.results
        self.variables, self.starts = list(lowered.variables), list(lowered.variables.values())
        self.written = [variable for variable in self.variables if variable in lowered.written]
        self.calls, self.commits, self.fresh_bytes, self.homes = [], [], [], {}
        steps = chain_elementwise(lowered.steps)
        steps, self.groups = group_small_launches(steps, lowered.only_read)
        for step in steps:
            if type(step) is Commit:
                self.commits.append((len(self.calls), step.variable, step.array))
            else:
                self.calls.append(step)
        self.changed = list({*self.written, *[commit[1] for commit in self.commits]})
        self.births = {}
        self.find_homes(lowered.weights)
        if lowered.weights:
            places = [self.place_of(weight.matrix) for weight in lowered.weights]
            self.kept = KeptPacks(lowered.weights, [(x["base"], x["offset"]) for x in places])
        self.bind()

    def __dealloc__(self):
        PyMem_Free(self.steps)
        PyMem_Free(self.places)
        PyMem_Free(self.layouts)
        PyMem_Free(self.chain_settings)
        PyMem_Free(self.strand_starts)

    cdef find_homes(self, list weights):
        cdef dict lives = {}, tiles = {}
        cdef Array array
        for array in self.arguments + self.starts + [weight.kept for weight in weights]:
            self.homes[array.storage] = ARENA + 1 + len(self.homes), -array.offset
        for array in self.results + [commit[2] for commit in self.commits]:
            if array.storage.region is None and array.storage not in self.homes:
                self.homes[array.storage] = ARENA + 1 + len(self.homes), 0
                self.fresh_bytes.append(array.storage.nbytes)
        for number, step in enumerate(self.calls):
            for array in operands_of(step):
                if array is not None and array.storage.region is None and (
                    array.storage not in self.homes
                ):
                    lives.setdefault(array.storage, [array.storage.nbytes, number, 0])[2] = number
        for step in self.calls:
            if type(step) is Chain:
                tiles = {}
                for array in step.own_operands:
                    life = lives.get(array.storage)
                    if life is not None and life[1] == life[2]:
                        tiles[array.storage], self.homes[array.storage] = len(tiles), (FIXED, 0)
                        del lives[array.storage]
                (<Chain>step).keep_in_tiles(tiles)
        # The steps of a group run at once, so they cannot take over each other's memory.
        firsts = {at: n for n, bounds in self.groups.items() for at in range(n, max(bounds))}
        for life in lives.values() if firsts else ():
            life[1], life[2] = firsts.get(life[1], life[1]), firsts.get(life[2], life[2])
        offsets, self.arena_bytes = place_by_lifetime(list(lives.values()))
        for storage, offset in zip(lives, offsets):
            if offset + storage.nbytes > self.arena_bytes:
                raise RuntimeError("function: a buffer was placed outside its arena")
            self.homes[storage] = ARENA, offset
            if poisoning:
                self.births.setdefault(lives[storage][1], []).append((offset, storage.nbytes))

    cdef Place place_of(self, Array array) except *:
        if array.storage.region is not None:
            return Place(FIXED, <int64_t>address(array))
        base, offset = <tuple>self.homes[array.storage]
        return Place(base, offset + array.offset)

    cdef bind(self):
        cdef int64_t total = sum([len(operands_of(call)) for call in self.calls]), at = 0, number
        cdef Step* step
        cdef Array array
        self.steps = <Step*>zeroed(len(self.calls), sizeof(Step))
        self.chain_settings = <Settings*>zeroed(len(self.calls), sizeof(Settings))
        self.places = <Place*>zeroed(total, sizeof(Place))
        self.layouts = <const Layout**>zeroed(total, sizeof(Layout*))
        for number, call in enumerate(self.calls):
            step = &self.steps[number]
            if type(call) is Launch:
                step.function = (<Launch>call).function
                step.settings = &(<Launch>call).packed_settings
            elif type(call) is Chain:
                step.function, step.settings = run_chain, &self.chain_settings[number]
                step.settings.chain.links = <int64_t>&(<Chain>call).links
            step.first = at
            for array in operands_of(call):
                if array is not None:
                    self.places[at], self.layouts[at] = self.place_of(array), &array.layout
                at += 1
            step.count = at - step.first
            self.most_operands = max(self.most_operands, step.count)
        at, total = 0, sum([len(starts) for starts in self.groups.values()])
        self.strand_starts = <int64_t*>zeroed(total, sizeof(int64_t))
        for number, starts in self.groups.items():
            step = &self.steps[number]
            step.strands, step.strand_starts = len(starts) - 1, self.strand_starts + at
            for start in starts:
                self.strand_starts[at] = start
                at += 1

    def fits(self, list arguments):
        """Whether the arguments and the Variables lie in memory as they did for this plan."""
        cdef Py_ssize_t i
        for given, planned in ((arguments, self.arguments), (self.variables, self.starts)):
            for i in range(len(<list>planned)):
                if (<Tensor?>(<list>given)[i]).array.device is not None or not lie_alike(
                    &(<Tensor>(<list>given)[i]).array.layout, &(<Array>(<list>planned)[i]).layout
                ):
                    return False
        return True

    cdef Array actual(self, Array planned, list bases):
        if planned.storage.region is not None:
            return planned
        cdef Place place = self.place_of(planned)
        return view_at(bases[place.base], &planned.layout, place.offset)

    cdef call_host(self, object call, list bases, list log):
        inputs = [None if each is None else self.actual(each, bases) for each in call.inputs]
        if call.op.keeps_inputs:
            inputs = [None if each is None else copy(<Array>each) for each in inputs]
        try:
            made = call.op.cpu(*inputs, *call.attrs)
        except Exception as error:
            if log is not None:
                log.append((call.op, error))
            raise
        if log is not None:
            log.append((call.op, made))
        made = made if type(made) is tuple else (made,)
        cdef Array array, planned
        cdef bint same = len(made) == len(call.outputs)
        for array, planned in zip(made, call.outputs):
            same &= array.layout.dtype == planned.layout.dtype
            same &= same_shape(&array.layout, &planned.layout)
        if not same:
            raise ResultsChanged(
                f"{call.op.label} gave {[(each.shape, str(each.dtype)) for each in made]}, where a "
                "replay needs the shapes and dtypes that it gave while it was traced"
            )
        for array, planned in zip(made, call.outputs):
            copy(array, self.actual(planned, bases))

    cdef inline int run_step(self, int64_t number, char** bases, Call* call) noexcept nogil:
        cdef const Step* step = &self.steps[number]
        cdef const Place* places = self.places + step.first
        cdef int i
        for i in range(step.count):
            call.data[i] = <char*>(<int64_t>bases[places[i].base] + places[i].offset)
        call.count, call.settings = step.count, step.settings
        call.layouts = self.layouts + step.first
        return step.function(call)

    cdef int run_steps(self, int64_t* at, int64_t end, char** bases, Call* call) noexcept nogil:
        """Stops at a host call, or at a kernel that fails, whose status it returns."""
        cdef const Step* step
        cdef int status
        while at[0] < end and self.steps[at[0]].function != NULL:
            step = &self.steps[at[0]]
            if step.strands:  # none of its steps can fail
                run_group(<void*>self, step, bases, call)
                at[0] = step.strand_starts[step.strands]
                continue
            status = self.run_step(at[0], bases, call)
            if status:
                return status
            at[0] += 1
        return 0

    cdef list gather_bases(self, list arguments):
        cdef Variable variable
        cdef int64_t nbytes
        cdef list bases = [None, new_array(UINT8, 1, &self.arena_bytes)]
        bases += [(<Tensor>tensor).array for tensor in arguments]
        for variable in self.written:
            rebind(variable, variable.array if is_unshared(variable) else copy(variable.array))
        bases += [(<Tensor>tensor).array for tensor in self.variables]
        if self.kept is not None:
            self.kept.add_copies(bases)
        for nbytes in self.fresh_bytes:
            bases.append(new_array(UINT8, 1, &nbytes))
        return bases

    def run(self, list arguments, report=None, list log=None):
        """The results, or None if the plan does not fit.

        `report(name, start, end)` times the steps, and `log` gets what each op on the host gave.
        """
        cdef Claim turn = claim(self.changed) if self.changed else None
        try:
            if claims_open > (turn is not None):
                wait_for_writers(self.variables)
            return self.run_fitted(arguments, report, log) if self.fits(arguments) else None
        finally:
            if turn is not None:
                turn.give_up()

    cdef list run_fitted(self, list arguments, object report, list log):
        cdef list bases = self.gather_bases(arguments)
        cdef int64_t at = 0, count = len(self.calls), end, i
        cdef int status
        cdef Call call
        call.machine, call.scratch = this_machine(), thread_scratch()
        cdef char** addresses = <char**>zeroed(len(bases) + self.most_operands, sizeof(char*))
        call.data = addresses + len(bases)
        for i in range(1, len(bases)):
            addresses[i] = NULL if bases[i] is None else address(<Array>bases[i])
        try:
            while at < count:
                end, start = (count, 0) if report is None else (at + 1, perf_counter_ns())
                if poisoning:  # earlier steps have used the same scratch space and arena
                    end = at + 1
                    poison_scratch(call.scratch)
                    for offset, nbytes in self.births.get(at, ()):
                        poison(addresses[<int>ARENA] + <int64_t>offset, nbytes)
                if self.steps[at].function == NULL:
                    self.call_host(self.calls[at], bases, log)
                    at += 1
                else:
                    with nogil:
                        status = self.run_steps(&at, end, addresses, &call)
                    if status:
                        failed = <Launch>self.calls[at]
                        raise failed.kernel.error(failed.op_name, call.fault)
                if report is not None:
                    name = GROUP_NAME if at > end else self.calls[at - 1].op_name
                    report(name, start, perf_counter_ns())
        finally:
            PyMem_Free(addresses)
            # After a failure too, since the plain function would have got this far.
            for step, variable, array in self.commits:
                if step <= at:
                    rebind(variable, self.actual(array, bases))
        return [wrap(self.actual(array, bases)) for array in self.results]
