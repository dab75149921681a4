"""One recorded step on a GPU: checking that it still applies, and issuing it again."""
cimport cython
from libc.stdint cimport int64_t

from ..core.tensor cimport Tensor, Variable, next_id, wrap
from ..kernels._call cimport INT64, Layout, item_size
from ..kernels.arrays.array cimport (
    Array, abstract_array, address, device_array, hold, lie_alike, new_array, new_array_like,
)
from ..kernels.arrays.buffers cimport Storage, planned_storage
from ..kernels.cuda.runtime.commands cimport issue_all
from ..kernels.cuda.runtime.stream cimport Buffer, CudaStream, Handle
from ..kernels.launchers.elementwise cimport copy
from ._cuda_kept cimport KeptCopies, is_unshared

from ..kernels.cuda import settings
from ..kernels.cuda.planning import templates_of
from ..kernels.cuda.runtime.decisions import runs_of
from ..kernels.cuda.runtime.graphs import CudaGraph
from ..kernels.cuda.runtime.memory import rounded_size
from ..kernels.cuda.runtime.stream import STREAM
from ..kernels.launchers import elementwise

cdef dict current = settings.current


cdef inline int64_t bytes_of(Array array) noexcept:
    return array.layout.size * item_size(array.layout.dtype)


@cython.final
cdef class RecordedStep:
    """It reads `inputs`, which are dense, and the Variables in their `homes`.

    Its last command copies `outputs` to the addresses in `targets`. `turns` has each stage's place
    among a graph's branches, and `slots` the addresses in its arena.
    """

    cdef CudaStream gpu
    cdef object device, recording, graph
    cdef list commands, homes, addresses, written, inputs, outputs, sizes, runs
    cdef dict settings
    cdef bytes slots
    cdef Array targets
    cdef bint can_fail
    cdef public KeptCopies copies

    def __init__(self, device, recording, turns, slots, homes, written, inputs, outputs, targets):
        self.device, self.gpu, self.recording = device, device._gpu, recording
        self.commands, self.can_fail = recording.commands, recording.can_fail
        self.settings, self.slots = dict(current), slots
        self.homes = [abstract_array(home) for home in homes]
        self.addresses = [self.gpu.address(home) for home in homes]
        self.written, self.inputs, self.outputs, self.targets = written, inputs, outputs, targets
        self.sizes = [rounded_size(bytes_of(output)) for output in outputs]
        self.runs = runs_of(self.gpu, recording, turns, slots)
        if current["graphs"] and self.commands and not self.runs:
            self.graph = CudaGraph(self.gpu, recording, turns, slots)

    cdef bint fits(self, list variables) except -1:
        cdef Py_ssize_t at
        cdef Array home
        for at in self.written:
            if not is_unshared(variables[at]):
                return False
        for at in range(len(variables)):
            if (<Variable>variables[at]).array.device is not self.device:
                return False
            home = (<Variable>variables[at]).array.handle
            if self.gpu.address(home) != <Handle>self.addresses[at] or not lie_alike(
                &home.layout, &(<Array>self.homes[at]).layout
            ):
                return False
        return self.settings == current

    cdef int bring_in(self, Array given, Array place) except -1:
        cdef const Layout* wanted = &place.layout
        cdef Handle target = self.gpu.address(place)
        if given.device is None:
            if not lie_alike(&given.layout, wanted):
                alike = new_array_like(wanted.dtype, wanted.ndim, wanted.shape, wanted.strides)
                given = copy(given, alike)
            self.gpu.write(target, given)
        elif lie_alike(&(<Array>given.handle).layout, wanted):
            self.gpu.copy_within(target, self.gpu.address(given.handle), bytes_of(place))
        else:
            templates_of(self.gpu).run(elementwise.copy, (given.handle, place), ())
        return 0

    cdef list make_results(self):
        cdef int64_t count = len(self.outputs), at
        cdef Array table = new_array(INT64, 1, &count), handle
        cdef Storage storage
        cdef list results = []
        for at in range(count):
            handle = abstract_array(self.outputs[at])
            storage = planned_storage(bytes_of(handle))
            storage.buffer = self.gpu.pool.allocate(self.sizes[at])
            hold(handle, storage, 0)
            (<Handle*>address(table))[at] = (<Buffer>storage.buffer).address
            results.append(wrap(device_array(self.device, handle)))
        self.gpu.write(self.gpu.address(self.targets), table)
        return results

    def run(self, list variables, list arguments):
        """The results, or None if the Variables have moved, or the settings have changed."""
        cdef Py_ssize_t at
        self.gpu.enter()
        try:
            if not self.fits(variables):
                return None
            self.copies.bring_up_to_date(variables)
            for at in range(len(arguments)):
                self.bring_in((<Tensor?>arguments[at]).array, self.inputs[at])
            results = self.make_results()
            self.gpu.may_have_failed |= self.can_fail
            versions = {place: next_id() for place in self.written}
            for at, version in versions.items():
                (<Variable>variables[at]).version = version
            if self.runs:
                for run in self.runs:
                    run()
            elif self.graph is None:
                issue_all(self.gpu, self.commands, STREAM, <const Handle*><const char*>self.slots)
            else:
                self.gpu.launch_graph(self.graph.handle)
            self.copies.note_step(versions)
            return results
        finally:
            self.gpu.leave()
