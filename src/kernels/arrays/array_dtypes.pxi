# The dtypes that arrays can have: their codes, names and NumPy's objects for them.

# NumPy's own dtypes are here from the start, and another library's once they are first used.
cdef list loaded_dtypes = [
    np.dtype(DTYPE_TABLE[row].name.decode()) if <bytes>DTYPE_TABLE[row].module == b"numpy" else None
    for row in range(DTYPE_COUNT)
]

DTYPE_NAMES = tuple([DTYPE_TABLE[code].name.decode() for code in range(DTYPE_COUNT)])
FLOAT_NAMES = tuple([name for code, name in enumerate(DTYPE_NAMES) if is_float(code)])


def listed_dtypes():
    """The names of all dtypes as a phrase for an error message, with the floats first."""
    names = [*FLOAT_NAMES, *[name for name in DTYPE_NAMES if name not in FLOAT_NAMES]]
    return f"{', '.join(names[:len(names) - 1])} and {names[len(names) - 1]}"


# Autocast keeps arrays of its own in bfloat16, whether or not ml_dtypes is installed. This names
# that dtype without importing the package, and stands in for it where the package is missing.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])


cdef object numpy_dtype(int dtype):
    if loaded_dtypes[known_dtype(dtype)] is None:
        try:
            return public_dtype(dtype)
        except ImportError:
            loaded_dtypes[dtype] = BFLOAT16_BITS
    return loaded_dtypes[dtype]


cdef object public_dtype(int dtype):
    """The same for a user, who must never get the stand-in."""
    loaded = loaded_dtypes[known_dtype(dtype)]
    if loaded is None or (dtype == BFLOAT16 and loaded is BFLOAT16_BITS):
        name, package = DTYPE_NAMES[dtype], DTYPE_TABLE[dtype].module.decode()
        try:
            module = import_late(package)
        except ImportError as error:
            raise ImportError(f"{name} needs {package}: pip install 'hotgrad[{name}]'") from error
        loaded = loaded_dtypes[dtype] = np.dtype(getattr(module, name))
    return loaded


cdef inline int code_if_loaded(object dtype) noexcept:
    cdef int code
    for code in range(DTYPE_COUNT):
        if dtype is loaded_dtypes[code] and dtype is not None:
            return code
    return BFLOAT16 if dtype is BFLOAT16_BITS else NO_DTYPE


cdef int dtype_code(object dtype) except -2:
    """The code of a NumPy dtype in either byte order, or NO_DTYPE if arrays cannot have it."""
    cdef int code = code_if_loaded(dtype)
    if code == NO_DTYPE:
        # NumPy knows another library's name only once that library is imported.
        dtype = public_dtype(BFLOAT16) if type(dtype) is str and dtype == "bfloat16" else dtype
        dtype = np.dtype(dtype)
        code = code_if_loaded(dtype)
    if code == NO_DTYPE and dtype.name in DTYPE_NAMES:
        code = DTYPE_NAMES.index(dtype.name)
        numpy_dtype(code)  # NumPy is slow to spell a name, so be quicker the next time
    return code


def dtype_named(str name):
    """The NumPy dtype of one of DTYPE_NAMES."""
    return public_dtype(checked_dtype(name))


def is_float_dtype(dtype):
    """Whether arrays can have this dtype, and it is a float. NumPy's `kind` of bfloat16 is "V"."""
    return is_float(dtype_code(dtype))


def is_bfloat16(dtype):
    """Unlike a comparison with that dtype, this works where ml_dtypes is not installed."""
    return dtype_code(dtype) == BFLOAT16


def float_info(dtype):
    """`numpy.finfo`, which does not itself know bfloat16."""
    if checked_dtype(dtype) == BFLOAT16:
        return import_late("ml_dtypes").finfo(dtype)
    return np.finfo(dtype)


def promote_types(a, b):
    """The dtype that arrays of two dtypes combine to, which is not always NumPy's choice."""
    return numpy_dtype(promote(checked_dtype(a), checked_dtype(b)))


cdef int checked_dtype(object dtype) except -1:
    cdef int code = dtype_code(dtype)
    if code == NO_DTYPE:
        raise TypeError(f"dtype {np.dtype(dtype)} is none of {listed_dtypes()}")
    return code
