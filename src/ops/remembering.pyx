"""A cache for what a function works out from shapes and options, which a loop asks again."""
cimport cython

cdef enum:
    MOST_RESULTS = 256  # for each function
    LONGEST = 32  # of a sequence in a key
    DEEPEST = 4

cdef object NO_KEY = object()


cdef object key_of(object value, int depth):
    if type(value) is int or type(value) is str or value is None:
        return value
    if type(value) is bool:  # it equals an int, but is refused where that is taken
        return bool, value
    if not (type(value) is tuple or type(value) is list) or len(value) > LONGEST or depth > DEEPEST:
        return NO_KEY
    cdef list keys = []
    for item in value:
        key = key_of(item, depth + 1)
        if key is NO_KEY:
            return NO_KEY
        keys.append(key)
    return tuple(keys)


@cython.final
cdef class remembered:
    """Cache a pure function that treats lists as tuples, and whose results nothing changes.

    Only calls with Python's own ints, bools, strings and None, alone or in sequences, are cached.
    A symbolic size must not be hashed, and an export must see each question that is asked of one.
    """

    cdef object function
    cdef dict results

    def __init__(self, function):
        self.function, self.results = function, {}

    def __call__(self, *arguments):
        key = key_of(arguments, 0)
        if key is NO_KEY:
            return self.function(*arguments)
        result = self.results.get(key)
        if result is None:
            result = self.function(*arguments)
            if len(self.results) >= MOST_RESULTS:
                self.results.clear()
            self.results[key] = result
        return result
