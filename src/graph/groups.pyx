"""Small launches that do not depend on each other, moved together so that they can share one job.

A small launch waits until a later step needs it. If enough independent work is then waiting, it all
becomes a group at that place. Otherwise the launch stays where it was. In a training step this
gathers the running statistics' updates, and the small gradients ahead of the optimiser.
"""
cimport cython
from libc.stdint cimport int64_t

from ..kernels._tuning cimport SHARE_WORK
from ..kernels.arrays.array cimport Array
from ..kernels.arrays.launch cimport Launch
from .chains cimport Chain

from itertools import accumulate

from .lowering import Commit

# Work is counted in additions, as SHARE_WORK is. All of these were picked by hand.
cdef enum:
    LAUNCH_WORK = 512  # starting a kernel
    PRODUCTS_PER_ADDITION = 10
    SMALL_WORK = 8 * SHARE_WORK  # a launch with more is better shared out by itself
    GROUP_WORK = 4 * SHARE_WORK  # less does not repay a job
    FEWEST_STRANDS = 6  # fewer gain too little for the memory that their waiting holds
    SMALL_BYTES = 262144  # of an operand's storage, which must live until its launch has run
    WAITING_BYTES = 2097152  # of all those storages


cdef int64_t work_of(Launch launch) except -2:
    """An estimate for a small launch that cannot fail, and -1 for any other."""
    cdef str name = launch.kernel.name
    cdef int64_t elements = 0
    cdef Array array
    if launch.kernel.explain is not None or name not in ("map", "product", "reduce"):
        return -1
    for array in launch.operands:
        if array is not None:
            if array.storage.nbytes > SMALL_BYTES or array.layout.size > SMALL_WORK:
                return -1
            elements = max(elements, array.layout.size)
    if name == "map":
        elements *= launch.packed_settings.map.cost
    elif name == "product":
        array = launch.operands[1]
        elements += (
            (<Array>launch.operands[0]).layout.size * array.layout.shape[array.layout.ndim - 1]
            // PRODUCTS_PER_ADDITION
        )
    return LAUNCH_WORK + elements if elements <= SMALL_WORK else -1


@cython.final
@cython.internal
cdef class Waiting:
    cdef Py_ssize_t place  # among the steps
    cdef int64_t work, nbytes
    cdef list earlier  # the launches that were waiting when it came, and that must run before it
    cdef Waiting leader  # one that is in the same strand, or None
    cdef bint settled


cdef Waiting leader_of(Waiting each):
    while each.leader is not None:
        if each.leader.leader is not None:
            each.leader = each.leader.leader
        each = each.leader
    return each


cdef list strands_worth_a_job(list launches):
    """The launches in lists that are independent of each other, less any that is too long."""
    cdef Waiting each, other, leader
    cdef dict strands = {}, works = {}
    cdef int64_t total = 0
    for each in launches:
        each.leader, total = None, total + each.work
    if total < GROUP_WORK or len(launches) < FEWEST_STRANDS:
        return []
    for each in launches:
        for other in each.earlier:
            if not other.settled and leader_of(other) is not leader_of(each):
                leader_of(each).leader = leader_of(other)
    for each in launches:
        leader = leader_of(each)
        strands.setdefault(leader, []).append(each.place)
        works[leader] = works.get(leader, 0) + each.work
    for leader in sorted(works, key=works.get, reverse=True):
        if 3 * works[leader] <= 2 * total:  # or the other threads would mostly wait for it
            break
        total -= works[leader]
        del strands[leader]
    if total < GROUP_WORK or len(strands) < FEWEST_STRANDS:
        return []
    return [sorted(strand) for strand in strands.values()]


@cython.final
@cython.internal
cdef class Grouping:
    cdef dict waiting  # by place
    cdef dict writers, readers  # of each storage: the last launch to write it, and those since
    cdef dict groups  # by the place of the step that each comes before: its strands of places
    cdef int64_t nbytes

    def __init__(self):
        self.waiting, self.writers, self.readers, self.groups = {}, {}, {}, {}

    cdef list conflicts(self, set read, set written):
        cdef list found = [self.writers[each] for each in read | written if each in self.writers]
        for storage in written:
            found += self.readers.pop(storage, ())
        return [each for each in found if not (<Waiting>each).settled]

    cdef wait(self, Py_ssize_t place, int64_t work, set read, set written):
        cdef Waiting launch = Waiting()
        launch.place, launch.work, launch.earlier = place, work, self.conflicts(read, written)
        for storage in read:
            self.readers.setdefault(storage, []).append(launch)
        for storage in written:
            self.writers[storage] = launch
        launch.nbytes = sum([storage.nbytes for storage in read | written])
        self.waiting[place], self.nbytes = launch, self.nbytes + launch.nbytes

    cdef settle(self, Py_ssize_t place, list wanted):
        """Decide where these launches run, and those that they need, before the step at `place`."""
        cdef Waiting each
        cdef dict needed = {}
        while wanted:
            each = wanted.pop()
            if not each.settled and each.place not in needed:
                needed[each.place] = each
                wanted += each.earlier
        if strands_worth_a_job(list(needed.values())):
            # None may go on waiting: it might stay in its place, ahead of one that it needs.
            needed = self.waiting.copy()
            strands = strands_worth_a_job(list(needed.values()))
            if strands:
                self.groups[place] = strands
        for each in needed.values():
            each.settled, self.nbytes = True, self.nbytes - each.nbytes
            each.earlier, each.leader = None, None
            del self.waiting[each.place]

    cdef settle_all(self, Py_ssize_t place):
        self.settle(place, list(self.waiting.values()))

    cdef add(self, Py_ssize_t place, list launches, dict only_read):
        cdef set read = set(), written = set()
        cdef int64_t total = 0, work
        cdef Launch launch
        cdef Array array
        for launch in launches:
            work = work_of(launch)
            total = -1 if work < 0 or total < 0 else total + work
        cdef bint is_small = 0 <= total <= SMALL_WORK + LAUNCH_WORK
        if not (is_small or self.waiting):
            return
        for launch in launches:
            kept = only_read.get(launch, ())
            for array in launch.operands:
                if array is not None:
                    (read if array.storage in kept else written).add(array.storage)
        if not is_small:
            self.settle(place, self.conflicts(read, written))
            return
        if self.nbytes > WAITING_BYTES:
            self.settle_all(place)
        self.wait(place, total, read, written)


def group_small_launches(list steps, dict only_read):
    """The steps in their new order, and by the first step of each group its strands' bounds.

    A strand is a run of steps for one thread. Commits are not counted in the steps' numbers.
    `only_read` is the field of `Lowered`.
    """
    cdef Grouping grouping = Grouping()
    cdef Py_ssize_t place
    for place, step in enumerate(steps):
        if type(step) is Chain:
            grouping.add(place, step.launches, only_read)
        elif type(step) is Launch and (<Launch>step).kernel.explain is None:
            grouping.add(place, [step], only_read)
        elif type(step) is not Commit:  # if it fails, all before it must have been done
            grouping.settle_all(place)
    grouping.settle_all(len(steps))
    if not grouping.groups:
        return steps, {}
    cdef set moved = {at for group in grouping.groups.values() for each in group for at in each}
    cdef list ordered = [], commits = []
    cdef dict bounds = {}
    cdef Py_ssize_t count = 0
    cdef bint is_behind = False
    for place in range(len(steps) + 1):
        if place in grouping.groups:
            strands = grouping.groups[place]
            bounds[count] = list(accumulate(map(len, strands), initial=count))
            count += sum(map(len, strands))
            ordered += [steps[at] for strand in strands for at in strand] + commits
            commits, is_behind = [], False
        if place in moved:
            is_behind = True
        elif place < len(steps) and type(steps[place]) is Commit:
            # A Variable must not take an array that a moved launch has yet to write.
            (commits if is_behind else ordered).append(steps[place])
        elif place < len(steps):
            ordered.append(steps[place])
            count += 1
    return ordered, bounds
