"""numpy reference implementations of the exact distances, with the rounding that docs/neighbors.md specifies."""

import math

import numpy as np

N_LANES = 8
# A smaller sum may have lost precision to underflow, so it is recomputed from rescaled terms.
MIN_ACCURATE_SUM = 2.0**-900
RESCALE_FACTOR = 2.0**600
# Integer powers up to this are computed by repeated multiplication instead of pow.
MAX_MULTIPLIED_POWER = 16


def _vectorize_libm(function, n_arguments=1):
    """Return an elementwise version of the `math` function. numpy's own can differ from libm in the last bit."""

    def call_scalar(*arguments):
        try:
            return function(*arguments)
        except OverflowError:
            return math.inf

    return lambda *arrays: np.asarray(np.frompyfunc(call_scalar, n_arguments, 1)(*arrays), np.float64)


_pow = _vectorize_libm(math.pow, 2)
_sin = _vectorize_libm(math.sin)
_cos = _vectorize_libm(math.cos)
_asin = _vectorize_libm(math.asin)


def sum_by_lanes(terms):
    """Sum the last axis of `terms` in the kernels' order: term i goes to lane i % 8, then the lanes are added."""
    total = np.zeros(terms.shape[:-1])
    for lane in range(min(N_LANES, terms.shape[-1])):
        total = total + np.cumsum(terms[..., lane::N_LANES], axis=-1)[..., -1]
    return total


def _is_in_range(total):
    return (total >= MIN_ACCURATE_SUM) & (total < np.inf)


def _compute_euclidean_norms(vectors):
    """Return the L2 norm of each row of `vectors`, rescaled by a power of two where the sum is out of range."""
    total = sum_by_lanes(vectors * vectors)
    scale = np.where(_is_in_range(total), 1, np.where(total < 1, RESCALE_FACTOR, 1 / RESCALE_FACTOR))
    return np.sqrt(sum_by_lanes((vectors * scale[..., None]) ** 2)) / scale


def _compute_minkowski_norms(vectors, p):
    """Return the Lp norm of each row of `vectors`, rescaled by its largest magnitude where the sum is out of range."""
    magnitudes = np.abs(vectors)
    if p == int(p) and p <= MAX_MULTIPLIED_POWER:
        terms = np.cumprod([magnitudes] * int(p), axis=0)[-1]
    else:
        terms = _pow(magnitudes, p)
    total = sum_by_lanes(terms)
    norms = _pow(total, 1 / p)
    max_magnitudes = magnitudes.max(axis=-1)
    needs_rescaling = ~_is_in_range(total) & (max_magnitudes > 0)
    scales = max_magnitudes[needs_rescaling]
    rescaled_total = sum_by_lanes(_pow(magnitudes[needs_rescaling] / scales[:, None], p))
    norms[needs_rescaling] = scales * _pow(rescaled_total, 1 / p)
    return norms


def _normalize_rows(X):
    """Return `X` with each nonzero row scaled to unit L2 norm."""
    norms = _compute_euclidean_norms(X)
    X = (
        X
        / np.where(norms == np.inf, RESCALE_FACTOR, np.where(norms < MIN_ACCURATE_SUM, 1 / RESCALE_FACTOR, 1))[:, None]
    )
    norms = _compute_euclidean_norms(X)
    return X / np.where(norms > 0, norms, 1)[:, None]


def _map_to_unit_sphere(X):
    """Return the Cartesian coordinates of the (latitude, longitude) rows of `X`, which are in radians."""
    latitude, longitude = X.T
    return np.column_stack([_cos(latitude) * _cos(longitude), _cos(latitude) * _sin(longitude), _sin(latitude)])


def compute_distances(Q, X, metric="euclidean", p=2):
    """Return the matrix of `metric` distances from each row of `Q` to each row of `X`."""
    Q = np.asarray(Q, np.float64)
    X = np.asarray(X, np.float64)
    with np.errstate(over="ignore", under="ignore"):
        if metric == "cosine":
            Q = _normalize_rows(Q)
            X = _normalize_rows(X)
        if metric == "haversine":
            Q = _map_to_unit_sphere(Q)
            X = _map_to_unit_sphere(X)
        return np.array([_compute_query_distances(query, X, metric, p) for query in Q])


def _compute_query_distances(query, X, metric, p):
    """Return the distances from `query` to the rows of `X`, which are already transformed for `metric`."""
    differences = query - X
    match metric:
        case "euclidean":
            return _compute_euclidean_norms(differences)
        case "sqeuclidean":
            return sum_by_lanes(differences * differences)
        case "manhattan":
            return sum_by_lanes(np.abs(differences))
        case "chebyshev":
            return np.abs(differences).max(axis=1)
        case "minkowski":
            return _compute_minkowski_norms(differences, p)
        case "hamming":
            return (differences != 0).sum(axis=1) / X.shape[1]
        case "cosine":
            # A zero row is at distance 1 from every nonzero row.
            return np.where(query.any() == X.any(axis=1), np.minimum(sum_by_lanes(differences * differences) / 2, 2), 1)
        case "haversine":
            return 2 * _asin(np.minimum(_compute_euclidean_norms(differences) / 2, 1))
    raise ValueError(f"metric must have a reference implementation; got {metric!r}.")


def select_nearest(distance_matrix, k, query_is_train=False):
    """Return the distances and indices of the `k` smallest entries of each row, with ties in index order.

    With `query_is_train`, the diagonal is excluded.
    """
    n_queries = len(distance_matrix)
    order = np.argsort(distance_matrix, axis=1, kind="stable")
    if query_is_train:
        order = order[order != np.arange(n_queries)[:, None]].reshape(n_queries, -1)
    return np.take_along_axis(distance_matrix, order[:, :k], axis=1), order[:, :k]


def compute_row_weights(distances, k, compute_weights=np.ones_like):
    """Return each training row's weight, from its `distances` to one query. Equidistant rows share their ranks."""
    nearest = np.sort(distances)[:k]
    rank_weights = compute_weights(nearest)
    weights = np.zeros(len(distances))
    for distance in np.unique(nearest):
        is_tied = distances == distance
        weights[is_tied] = rank_weights[nearest == distance].sum() / is_tied.sum()
    return weights


def predict_by_vote(distances, labels, weights, class_sizes):
    """Return the class with the largest total weight, then the nearest row, the most rows, and the lowest index."""
    totals = np.bincount(labels, weights)
    tied_classes = np.flatnonzero(totals >= totals.max() * (1 - 1e-12))
    return min(tied_classes, key=lambda label: (distances[labels == label].min(), -class_sizes[label]))
