"""Seeded data that stresses distance computations, and memory layouts that stress input handling."""

import numpy as np


def make_gaussian(rng, n_rows, n_features):
    return rng.standard_normal((n_rows, n_features))


def make_large_offset(rng, n_rows, n_features):
    """Return Gaussian rows far from the origin, on which the dot-product form of a distance cancels."""
    return make_gaussian(rng, n_rows, n_features) + 10.0 ** rng.integers(3, 13)


def make_mixed_scales(rng, n_rows, n_features):
    """Return Gaussian rows with a different scale for each feature."""
    return make_gaussian(rng, n_rows, n_features) * 10.0 ** rng.integers(-6, 7, n_features)


def make_extreme_scale(rng, n_rows, n_features):
    """Return Gaussian rows at a scale where squares underflow or overflow in float32 or float64."""
    return make_gaussian(rng, n_rows, n_features) * rng.choice(
        [1e-320, 1e-200, 1e-160, 1e-30, 1e30, 1e140, 1e160, 1e290]
    )


def make_outliers(rng, n_rows, n_features):
    """Return Gaussian rows in which four values have extreme magnitudes."""
    X = make_gaussian(rng, n_rows, n_features)
    X[rng.integers(n_rows, size=4), rng.integers(n_features, size=4)] = [1e4, -1e12, 1e40, 1e-300]
    return X


def make_mixed_row_scales(rng, n_rows, n_features):
    """Return Gaussian rows with a different scale for each row."""
    return make_gaussian(rng, n_rows, n_features) * 10.0 ** rng.integers(-40, 40, (n_rows, 1))


def make_distant_clusters(rng, n_rows, n_features):
    """Return three Gaussian clusters whose separation is many orders of magnitude above their variance."""
    noise = make_gaussian(rng, n_rows, n_features)
    centers = make_gaussian(rng, 3, n_features) * 10.0 ** rng.integers(2, 12)
    return noise + centers[rng.integers(3, size=n_rows)]


def make_duplicates(rng, n_rows, n_features):
    """Return rows that are sampled from at most 1, 4 or 40 distinct rows."""
    distinct_rows = rng.integers(-2, 3, (rng.choice([1, 4, 40]), n_features)) * 0.1
    return distinct_rows[rng.integers(len(distinct_rows), size=n_rows)]


def make_sorted_rows(rng, n_rows, n_features):
    """Return Gaussian values that increase along every column."""
    return np.sort(make_gaussian(rng, n_rows, n_features), axis=0)


def make_sparse_booleans(rng, n_rows, n_features):
    """Return boolean rows with fewer than two true values on average."""
    return rng.random((n_rows, n_features)) < 2 / (n_features + 2)


def make_small_integers(rng, n_rows, n_features):
    """Return values in {0, 1, 2}, which produce many tied distances, in a random dtype."""
    return rng.integers(0, 3, (n_rows, n_features)).astype(rng.choice(["u1", "i1", "i4", "f4"]))


def make_full_range_integers(rng, n_rows, n_features):
    """Return values that span the whole range of a random integer dtype, and that are exact in float64."""
    dtype = np.dtype(rng.choice(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]))
    X = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (n_rows, n_features), dtype, endpoint=True)
    return X >> 11 << 11 if dtype.itemsize == 8 else X


def make_scaled_float32(rng, n_rows, n_features):
    """Return float32 rows at a scale between subnormal and near overflow, sometimes with an offset."""
    X = make_gaussian(rng, n_rows, n_features) * rng.choice([1e-42, 1e-20, 1, 1e20, 1e36])
    return (X + rng.choice([0, 0, 1e4])).astype("f4")


# Tests derive seeds from the indices in these two lists.
DATA_GENERATORS = [
    make_gaussian,
    make_large_offset,
    make_mixed_scales,
    make_extreme_scale,
    make_outliers,
    make_mixed_row_scales,
    make_distant_clusters,
    make_duplicates,
    make_sorted_rows,
    make_sparse_booleans,
    make_small_integers,
    make_full_range_integers,
    make_scaled_float32,
]
METRICS = ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming", "haversine"]


def make_rows_and_queries(rng, generator, n_rows, n_queries, n_features):
    """Return (X, Q) from `generator`.

    The queries include new rows, duplicates of rows of `X` and, for float64, rows far outside the range of `X`.
    """
    rows = generator(rng, n_rows + n_queries, n_features)
    X = rows[:n_rows]
    Q = rows[n_rows:].copy()
    Q[1::5] = X[rng.integers(n_rows, size=len(Q[1::5]))]
    if Q.dtype == np.float64:
        Q[2::7] *= 10.0 ** rng.integers(1, 12)
    return X, Q


def make_read_only(X, directory):
    return np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape)


def make_fortran_order(X, directory):
    return np.asfortranarray(X)


def make_strided(X, directory):
    return X.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3]


def make_negative_strides(X, directory):
    return X[::-1, ::-1].copy()[::-1, ::-1]


def make_big_endian(X, directory):
    return X.astype(X.dtype.newbyteorder(">"))


def make_unaligned(X, directory):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


def make_memmap(X, directory):
    np.save(directory / "rows.npy", X)
    return np.load(directory / "rows.npy", mmap_mode="r")


# Each returns the values of `X` in another memory layout, and may write a file in `directory`.
LAYOUTS = [
    make_read_only,
    make_fortran_order,
    make_strided,
    make_negative_strides,
    make_big_endian,
    make_unaligned,
    make_memmap,
]
