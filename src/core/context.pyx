"""What each thread is in the middle of."""
cimport cython

import threading


cdef extern from *:
    """
    static __thread void *hg_context;
    """
    void* this_thread "hg_context"

cdef object owners = threading.local()


@cython.final
cdef class Context:
    def __dealloc__(self):
        global this_thread
        if this_thread == <void*>self:
            this_thread = NULL


cpdef Context context():
    """A C thread-local is several times quicker to read than the Python one that owns it."""
    global this_thread
    cdef Context new
    if this_thread == NULL:
        new = Context()
        new.recorders = ()
        owners.context = new
        this_thread = <void*>new
    return <Context>this_thread


cpdef guard_attribute(object owner, str name):
    """Make a trace that is under way hold only while an attribute keeps its present value."""
    runner = context().runner
    if runner is not None:
        runner.guard(owner, name)


@cython.no_gc_clear
cdef class changed:
    """Sets fields of this thread's context for the length of a `with` block."""

    cdef dict fields
    cdef Context entered

    def __init__(self, **fields):
        self.fields = fields

    cdef swap(self, Context current):
        for name, value in self.fields.items():
            self.fields[name] = getattr(current, name)
            setattr(current, name, value)

    def __enter__(self):
        self.entered = context()
        self.swap(self.entered)

    def __exit__(self, *exception):
        current, self.entered = self.entered, None
        if current is not None:
            self.swap(current)

    def __dealloc__(self):
        # From Python 3.14, Ctrl-C can land between __enter__ and the block, and skip __exit__.
        if self.entered is not None:
            self.swap(self.entered)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class autocasting:
    """The same for that one field, without the dict, which a step of a few µs would notice."""

    cdef bint enabled
    cdef Context entered

    def __cinit__(self, bint enabled):
        self.enabled = enabled

    def __enter__(self):
        self.entered = context()
        self.entered.autocast, self.enabled = self.enabled, self.entered.autocast

    cdef void leave(self) noexcept:
        if self.entered is not None:
            self.entered.autocast, self.enabled = self.enabled, self.entered.autocast
            self.entered = None

    def __exit__(self, kind, error, traceback):
        self.leave()

    def __dealloc__(self):
        self.leave()


cdef class TapeScope:
    """The way out of a recorder's `with` block. Ctrl-C could cut a Python one short."""

    cdef public object _tape
    cdef public bint _recording

    def __exit__(self, *exception):
        cdef Context state = context()
        self._recording = False
        state.recorders = tuple([each for each in state.recorders if each is not self._tape])
