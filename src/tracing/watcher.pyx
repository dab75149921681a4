"""Seeing which Python code runs on this thread, through the interpreter's profiling hook."""
cimport cython
from cpython.object cimport PyObject

import _random
import builtins
import os


cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1
    ctypedef struct PyThreadState:
        int tracing
        Py_tracefunc c_profilefunc
        PyObject* c_profileobj
    enum:
        PyTrace_CALL
        PyTrace_RETURN
        PyTrace_C_CALL
        PyTrace_C_EXCEPTION
        PyTrace_C_RETURN
    PyThreadState* PyThreadState_Get()
    void PyEval_SetProfile(Py_tracefunc function, PyObject* argument)
    object PyFrame_GetCode "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)
    bint PyCFunction_Check(object function)

cdef object builtin_print = builtins.print, urandom = os.urandom, Random = _random.Random


def can_watch():
    """False inside a debugger's prompt or another hook, where the interpreter reports nothing."""
    return PyThreadState_Get().tracing == 0


@cython.final
cdef class CodeWatcher:
    """Calls `listener.note_code(frame)` before a code object first runs.

    If that returns False, what the code calls is not reported either. Nor is what `print` calls.
    `listener.note_random_draw()` is called for Python's own generators, which are written in C.
    """

    def __init__(self, listener):
        self.listener, self.roles = listener, {}

    def call(self, function, tuple args, dict kwargs):
        """`function(*args, **kwargs)`, watched. A profiler that is running misses this call."""
        cdef PyThreadState* thread = PyThreadState_Get()
        cdef Py_tracefunc outer = thread.c_profilefunc
        held = None if thread.c_profileobj == NULL else <object>thread.c_profileobj
        PyEval_SetProfile(on_event, <PyObject*>self)
        try:
            return function(*args, **kwargs)
        finally:
            if thread.c_profileobj == <PyObject*>self:
                PyEval_SetProfile(outer, NULL if held is None else <PyObject*>held)
            else:
                self.listener.refuse("it starts or stops a Python profiler")

    cdef int enter(self, object frame) except -1:
        code = PyFrame_GetCode(<PyFrameObject*>frame)
        # By address, since hashing a code object is slow. The entry keeps the address in use.
        role = self.roles.get(<size_t><PyObject*>code)
        if role is None:
            role = self.roles[<size_t><PyObject*>code] = self.listener.note_code(frame), code
        if not (<tuple>role)[0]:
            self.silent_frame = <PyObject*>frame
        return 0

    cdef int enter_builtin(self, object frame, object function) except -1:
        if function is builtin_print:
            self.silent_frame = <PyObject*>frame
        elif function is urandom or (
            PyCFunction_Check(function) and isinstance(function.__self__, Random)
        ):
            self.listener.note_random_draw()
        return 0


cdef int on_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* argument) except -1:
    cdef CodeWatcher watcher = <CodeWatcher>owner
    if watcher.paused:
        return 0
    if watcher.silent_frame == <PyObject*>frame:
        if event == PyTrace_RETURN or (
            (event == PyTrace_C_RETURN or event == PyTrace_C_EXCEPTION)
            and <object>argument is builtin_print
        ):
            watcher.silent_frame = NULL
    elif watcher.silent_frame == NULL and event == PyTrace_CALL:
        watcher.enter(<object>frame)
    elif watcher.silent_frame == NULL and event == PyTrace_C_CALL:
        watcher.enter_builtin(<object>frame, <object>argument)
    return 0
