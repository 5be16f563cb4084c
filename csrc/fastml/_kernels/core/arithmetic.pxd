"""Integer rounding for non-negative values."""


cdef inline Py_ssize_t ceil_div(Py_ssize_t dividend, Py_ssize_t divisor) noexcept nogil:
    """Return `dividend / divisor`, rounded up."""
    return (dividend + divisor - 1) // divisor


cdef inline Py_ssize_t round_up(Py_ssize_t value, Py_ssize_t multiple) noexcept nogil:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple
