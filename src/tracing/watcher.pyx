"""Seeing which Python code runs on this thread, through the hooks for profilers and debuggers."""
cimport cython
from cpython.object cimport PyObject

import builtins


cdef extern from "Python.h":
    ctypedef struct PyThreadState:
        int tracing
        Py_tracefunc c_profilefunc, c_tracefunc
        PyObject* c_profileobj
        PyObject* c_traceobj
    ctypedef struct PyCFunctionObject:
        void* m_ml
    enum:
        PyTrace_CALL
        PyTrace_LINE
        PyTrace_RETURN
        PyTrace_C_CALL
        PyTrace_C_EXCEPTION
        PyTrace_C_RETURN
    PyThreadState* PyThreadState_Get()
    void PyEval_SetProfile(Py_tracefunc function, PyObject* argument)
    void PyEval_SetTrace(Py_tracefunc function, PyObject* argument)
    object PyFrame_GetCode "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)
    int PyFrame_GetLineNumber(PyFrameObject* frame)
    bint PyCFunction_Check(object function)

cdef object builtin_print = builtins.print


def can_watch():
    """False inside a debugger's prompt or another hook, where the interpreter reports nothing."""
    return PyThreadState_Get().tracing == 0


cdef void set_line_hook(Py_tracefunc function):
    """The hook's object stays, so that `sys.gettrace()` still gives a debugger's own."""
    cdef PyObject* argument = PyThreadState_Get().c_traceobj
    _held = None if argument == NULL else <object>argument
    PyEval_SetTrace(function, argument)


@cython.final
cdef class CodeWatcher:
    """Calls `listener.note_code` before a code object first runs, to learn its role.

    That is a dict of lines if the code is watched. Each line is then reported before it first runs,
    and so is each compiled function that the code calls. If the role is False, the code's callees
    are not reported. Nor are those of `print`.
    """

    def __init__(self, listener):
        self.listener, self.roles, self.callers, self.compiled = listener, {}, [], set()

    def call(self, function, tuple args, dict kwargs):
        """`function(*args, **kwargs)`, watched. A profiler that is running misses this call."""
        cdef PyThreadState* thread = PyThreadState_Get()
        cdef Py_tracefunc profiler = thread.c_profilefunc, tracer = thread.c_tracefunc
        held = None if thread.c_profileobj == NULL else <object>thread.c_profileobj
        if tracer != on_line:
            self.debugger = tracer
        elif profiler == on_event:
            self.debugger = (<CodeWatcher>held).debugger
        set_line_hook(on_line)
        PyEval_SetProfile(on_event, <PyObject*>self)
        try:
            return function(*args, **kwargs)
        finally:
            is_intact = thread.c_profileobj == <PyObject*>self and thread.c_tracefunc == on_line
            if thread.c_profileobj == <PyObject*>self:
                PyEval_SetProfile(profiler, NULL if held is None else <PyObject*>held)
            if thread.c_tracefunc == on_line:
                set_line_hook(tracer)
            if not is_intact:
                self.listener.refuse("it starts or stops a Python profiler or debugger")

    cdef int enter(self, object frame) except -1:
        code = PyFrame_GetCode(<PyFrameObject*>frame)
        cdef bint caller_is_watched = type(self.role) is dict
        # By address, since hashing a code object is slow. The entry keeps the address in use.
        key = <size_t><PyObject*>code + caller_is_watched
        entry = self.roles.get(key)
        if entry is None:
            entry = self.roles[key] = self.listener.note_code(frame, caller_is_watched), code
        role = (<tuple>entry)[0]
        if role is False:
            self.silent_frame = <PyObject*>frame
            return 0
        self.callers.append((self.role, self.running))
        self.role, self.running = role, <size_t><PyObject*>frame
        if self.debugger != NULL and type(role) is dict:
            frame.f_trace_lines = True  # a debugger turns this off for code that it skips
        return 0

    cdef int enter_compiled(self, object frame, object function) except -1:
        if function is builtin_print:
            self.silent_frame = <PyObject*>frame
        elif type(self.role) is dict and PyCFunction_Check(function):
            definition = <size_t>(<PyCFunctionObject*><PyObject*>function).m_ml
            if definition not in self.compiled:
                self.compiled.add(definition)
                self.listener.note_compiled(function)
        return 0

    cdef int enter_line(self, object frame) except -1:
        if self.running != <size_t><PyObject*>frame:  # Python did not report that it resumed
            self.enter(frame)
        if type(self.role) is dict and self.silent_frame == NULL:
            line = (<dict>self.role).pop(PyFrame_GetLineNumber(<PyFrameObject*>frame), None)
            if line is not None:
                self.listener.note_line(frame, line)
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
    elif watcher.silent_frame != NULL:
        pass
    elif event == PyTrace_CALL:
        watcher.enter(<object>frame)
    elif event == PyTrace_RETURN and watcher.running == <size_t>frame:
        watcher.role, watcher.running = watcher.callers.pop()
    elif event == PyTrace_C_CALL:
        watcher.enter_compiled(<object>frame, <object>argument)
    return 0


cdef int on_line(PyObject* owner, PyFrameObject* frame, int event, PyObject* argument) except -1:
    """It passes every event on, so that debuggers and coverage tools go on working."""
    cdef PyThreadState* thread = PyThreadState_Get()
    if thread.c_profilefunc != on_event:
        return 0
    cdef CodeWatcher watcher = <CodeWatcher>thread.c_profileobj
    if event == PyTrace_LINE and not watcher.paused and watcher.silent_frame == NULL:
        watcher.enter_line(<object>frame)
    return 0 if watcher.debugger == NULL else watcher.debugger(owner, frame, event, argument)
