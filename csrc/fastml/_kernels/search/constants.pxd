"""Compile-time constants of the search and k-means kernels."""

cdef enum:
    CACHE_LINE_BYTES = 64
    DOUBLES_PER_CACHE_LINE = 8
    # Scratch sizes, in rows of `n_dims` float64 values.
    LOAD_SCRATCH_ROWS = 2  # For `Points.load`.
    DISTANCE_SCRATCH_ROWS = 3  # For `Points.distance_to`.
    PAIR_SCRATCH_ROWS = 5  # For a query that is loaded, followed by `Points.distance_to`.
    # (n_dims + EXTRA_ROUNDINGS) epsilons bound the relative error of a sum of n_dims non-negative terms.
    EXTRA_ROUNDINGS = 16

cdef extern from *:
    # A float64 norm is computed from squares, which underflow below this magnitude and overflow above its inverse.
    const double NORM_UNDERFLOW_BOUND "1e-150"
    const double NORM_OVERFLOW_BOUND "1e150"
