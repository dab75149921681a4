# The table of dtypes, which `_call.pxd` includes. A dtype's code is only the number of its row,
# so other code asks `is_float`, `promote` and the like, and never compares two codes by order.
# It is written in C, so that every module has it as a constant and the compiler folds lookups.

cdef extern from * nogil:
    """
    enum {
        HG_BOOL, HG_UINT8, HG_INT32, HG_INT64, HG_FLOAT32, HG_FLOAT64, HG_BFLOAT16, HG_DTYPE_COUNT
    };
    enum { HG_BOOLEAN, HG_INTEGER, HG_FLOATING };  /* each kind holds the values of those before */

    typedef struct {
        const char *name, *module;
        int kind, size, compute;
    } hg_dtype_row;

    static const hg_dtype_row hg_dtypes[] = {
        /*               name       module   kind         size  compute */
        [HG_BOOL]    = {"bool",    "numpy", HG_BOOLEAN,  1,    HG_BOOL},
        [HG_UINT8]   = {"uint8",   "numpy", HG_INTEGER,  1,    HG_UINT8},
        [HG_INT32]   = {"int32",   "numpy", HG_INTEGER,  4,    HG_INT32},
        [HG_INT64]   = {"int64",   "numpy", HG_INTEGER,  8,    HG_INT64},
        [HG_FLOAT32] = {"float32", "numpy", HG_FLOATING, 4,    HG_FLOAT32},
        [HG_FLOAT64] = {"float64", "numpy", HG_FLOATING, 8,    HG_FLOAT64},
        [HG_BFLOAT16] = {"bfloat16", "ml_dtypes", HG_FLOATING, 2, HG_FLOAT32},
    };

    /* What two tensors combine to, with the columns in the order of the rows. As in PyTorch, an
       integer never widens a float. */
    static const signed char hg_promotions[][HG_DTYPE_COUNT] = {
        [HG_BOOL] =
            {HG_BOOL,    HG_UINT8,   HG_INT32,   HG_INT64,   HG_FLOAT32, HG_FLOAT64, HG_BFLOAT16},
        [HG_UINT8] =
            {HG_UINT8,   HG_UINT8,   HG_INT32,   HG_INT64,   HG_FLOAT32, HG_FLOAT64, HG_BFLOAT16},
        [HG_INT32] =
            {HG_INT32,   HG_INT32,   HG_INT32,   HG_INT64,   HG_FLOAT32, HG_FLOAT64, HG_BFLOAT16},
        [HG_INT64] =
            {HG_INT64,   HG_INT64,   HG_INT64,   HG_INT64,   HG_FLOAT32, HG_FLOAT64, HG_BFLOAT16},
        [HG_FLOAT32] =
            {HG_FLOAT32, HG_FLOAT32, HG_FLOAT32, HG_FLOAT32, HG_FLOAT32, HG_FLOAT64, HG_FLOAT32},
        [HG_FLOAT64] =
            {HG_FLOAT64, HG_FLOAT64, HG_FLOAT64, HG_FLOAT64, HG_FLOAT64, HG_FLOAT64, HG_FLOAT64},
        [HG_BFLOAT16] =
            {HG_BFLOAT16, HG_BFLOAT16, HG_BFLOAT16, HG_BFLOAT16, HG_FLOAT32, HG_FLOAT64,
             HG_BFLOAT16},
    };

    _Static_assert(sizeof hg_dtypes / sizeof *hg_dtypes == HG_DTYPE_COUNT, "a dtype has no row");
    _Static_assert(sizeof hg_promotions == HG_DTYPE_COUNT * HG_DTYPE_COUNT, "a dtype has no row");

    static inline int hg_is_dtype(int code) { return (unsigned)code < HG_DTYPE_COUNT; }

    /* A user's dtype is refused with a TypeError long before this, so here it is our own fault. */
    static inline int hg_known(int code) {
        if (__builtin_expect(!hg_is_dtype(code), 0)) Py_FatalError("hotgrad: unknown dtype code");
        return code;
    }
    """
    enum:
        BOOL "HG_BOOL"
        UINT8 "HG_UINT8"
        INT32 "HG_INT32"
        INT64 "HG_INT64"
        FLOAT32 "HG_FLOAT32"
        FLOAT64 "HG_FLOAT64"
        BFLOAT16 "HG_BFLOAT16"
        DTYPE_COUNT "HG_DTYPE_COUNT"

    enum:
        BOOLEAN "HG_BOOLEAN"
        INTEGER "HG_INTEGER"
        FLOATING "HG_FLOATING"

    ctypedef struct DtypeRow "hg_dtype_row":
        const char* name
        const char* module  # where NumPy's scalar type of that name is, imported on first use
        int kind
        int size  # of one element in memory, in bytes
        int compute  # the dtype that arithmetic on it is done in

    const DtypeRow DTYPE_TABLE "hg_dtypes"[DTYPE_COUNT]
    const signed char PROMOTIONS "hg_promotions"[DTYPE_COUNT][DTYPE_COUNT]
    bint is_dtype "hg_is_dtype"(int code)
    int known_dtype "hg_known"(int code)

cdef enum:
    NO_DTYPE = -1  # for "none yet" and "none that arrays can have"


cdef inline int64_t item_size(int dtype) noexcept nogil:
    return DTYPE_TABLE[known_dtype(dtype)].size


cdef inline int compute_dtype(int dtype) noexcept nogil:
    return DTYPE_TABLE[known_dtype(dtype)].compute


cdef inline bint is_float(int dtype) noexcept nogil:
    return is_dtype(dtype) and DTYPE_TABLE[dtype].kind == FLOATING


cdef inline bint is_integer(int dtype) noexcept nogil:
    return is_dtype(dtype) and DTYPE_TABLE[dtype].kind == INTEGER


cdef inline int promote(int a, int b) noexcept nogil:
    """The dtype that arrays of two dtypes combine to. Either may be NO_DTYPE."""
    if a == NO_DTYPE or b == NO_DTYPE:
        return b if a == NO_DTYPE else a
    return PROMOTIONS[known_dtype(a)][known_dtype(b)]


cdef inline int promote_weak(int strong, int weak) noexcept nogil:
    """The same where the second is weak, as a Python number is: only its kind counts.

    So `x + 1` keeps the dtype of any `x` but a bool, and `x + 0.5` keeps that of any float.
    """
    if strong == NO_DTYPE or weak == NO_DTYPE:
        return weak if strong == NO_DTYPE else strong
    if DTYPE_TABLE[known_dtype(weak)].kind > DTYPE_TABLE[known_dtype(strong)].kind:
        return weak
    return strong
