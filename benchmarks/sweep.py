"""Times every public call against scikit-learn, on inputs that each differ from a default input in one property.

python -m benchmarks.sweep [keyword ...] [--below speedup]
"""

import argparse
import time
import warnings
from functools import cache, cached_property, partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks.report import format_duration
from fastml import text
from fastml._core.threads import get_max_threads

N_BLOBS = 30
N_CLASSES = 5
N_ROUNDS = 3
SECONDS_PER_ROUND = 0.03
# A function that has run for this long in total gets no more rounds.
MAX_SECONDS_FOR_REPEAT = 20 * SECONDS_PER_ROUND
# Long enough for the threads of the previous library to stop spin-waiting.
COOLDOWN_SECONDS = 0.04


class InputConfig(NamedTuple):
    n_rows: int = 10_000
    n_features: int = 20
    # The number of neighbors or clusters.
    k: int = 8
    # The dtype, layout or distribution of the data.
    variant: str = "float32"
    n_threads: int = 2


INPUTS = {
    "default": InputConfig(),
    "100 rows": InputConfig(100),
    "100,000 rows": InputConfig(100_000),
    "1 column": InputConfig(n_features=1),
    "4 columns": InputConfig(n_features=4),
    "300 columns": InputConfig(3000, 300),
    "4,096 columns": InputConfig(1000, 4096),
    "100 x 4,096": InputConfig(100, 4096),
    "k = 1": InputConfig(k=1),
    "k = 100": InputConfig(k=100),
    "k = 1,000": InputConfig(k=1000),
    **{
        variant: InputConfig(variant=variant)
        for variant in ("float64", "int64", "Fortran", "DataFrame", "duplicates", "outliers")
    },
    "one-hot": InputConfig(3000, 200, variant="one-hot"),
    "sparse": InputConfig(3000, 2000, variant="sparse"),
    "one thread": InputConfig(n_threads=1),
}


class Dataset:
    """Overlapping blobs in five classes, with a tenth as many queries (at least 100) from the same distribution."""

    def __init__(self, n_rows, n_features, variant):
        rng = np.random.default_rng(7)
        n_total = n_rows + max(100, n_rows // 10)
        blob_ids = rng.integers(N_BLOBS, size=n_total)
        centers = rng.standard_normal((N_BLOBS, n_features))
        X = (centers[blob_ids] + rng.standard_normal((n_total, n_features))).astype(np.float32)
        if variant == "duplicates":
            source_rows = rng.integers(n_total // 50, size=n_total)
            X = X[source_rows]
            blob_ids = blob_ids[source_rows]
        elif variant == "outliers":
            X[rng.random(n_total) < 0.01] *= 1e4
        elif variant == "one-hot":
            identity = np.eye(n_features // 4, dtype=np.float32)
            X = np.hstack([identity[np.argmax(block, 1)] for block in np.hsplit(X, 4)])
        elif variant == "sparse":
            X = X * (X > 3.3)
        convert = {
            "float64": partial(np.array, dtype=np.float64),
            "int64": lambda X: (10 * X).astype(np.int64),
            "Fortran": np.asfortranarray,
            "DataFrame": lambda X: pd.DataFrame(X).add_prefix("x"),
            "sparse": lambda X: csr_array(X, dtype=np.float64),
        }.get(variant, np.array)
        self.X_dense = X[:n_rows]
        self.X = convert(X[:n_rows])
        self.Q = convert(X[n_rows:])
        self.y = blob_ids[:n_rows] % N_CLASSES
        # For the operations whose cost is quadratic, and for fits that are not timed.
        subset_size = min(n_rows, n_rows // 5 + 100)
        self.X_subset = convert(X[:subset_size])
        self.y_subset = self.y[:subset_size]

    @cached_property
    def sample_distances(self):
        """The distances between 2,500 pairs of rows, whose quantiles are used as radii."""
        return np.linalg.norm(self.X_dense[:50, None] - self.X_dense[50:100], axis=2).ravel()


get_dataset = cache(Dataset)


def import_submodule(library, name):
    return import_module(f"{library}.{name}")


# Each prepare_* function takes (library, dataset, k), does the untimed setup, and returns the function to time.
# Its other parameters are bound in OPERATIONS.


def prepare_neighbors(method, library, dataset, k, *, class_name="NearestNeighbors", **params):
    """Prepare `fit` followed by `method` on the queries, for the neighbors estimator `class_name`."""
    estimator_class = getattr(import_submodule(library, "neighbors"), class_name)
    model = estimator_class(n_neighbors=k, n_jobs=get_max_threads(), **params)
    return lambda: getattr(model.fit(dataset.X, dataset.y), method)(dataset.Q)


def prepare_neighbors_fit(library, dataset, k):
    """Prepare `fit` followed by one query, since either library may defer work to the first query."""
    model = import_submodule(library, "neighbors").NearestNeighbors(n_neighbors=k, n_jobs=get_max_threads())
    return lambda: model.fit(dataset.X).kneighbors(dataset.Q[:1])


def prepare_radius_search(fraction, library, dataset, k, *, method="radius_neighbors"):
    """Prepare `fit` followed by `method`, with a radius that contains about `fraction` of the rows."""
    radius = float(np.quantile(dataset.sample_distances, fraction))
    model = import_submodule(library, "neighbors").NearestNeighbors(radius=radius, n_jobs=get_max_threads())
    return lambda: getattr(model.fit(dataset.X), method)(dataset.Q[:300])


def prepare_metric_search(metric, library, dataset, k, *, n_features=None, p=2):
    """Prepare `fit` and `kneighbors` with a slow `metric`, on at most 5,000 rows and the first `n_features` columns."""
    X = dataset.X_dense[:5000, :n_features]
    Q = dataset.X_dense[-200:, :n_features] * np.float32(0.9)
    if metric == "haversine":
        max_magnitude = np.abs(X).max()
        X = X * (1.5 / max_magnitude)
        Q = np.clip(Q * (1.5 / max_magnitude), -1.5, 1.5)
    neighbors = import_submodule(library, "neighbors")
    model = neighbors.NearestNeighbors(n_neighbors=k, metric=metric, p=p, n_jobs=get_max_threads())
    metric_params = {"VI": np.linalg.inv(np.cov(X.T))} if metric == "mahalanobis" else None
    return lambda: model.set_params(metric_params=metric_params).fit(X).kneighbors(Q)


def prepare_pairwise_distances(metric, library, dataset, k):
    return partial(import_submodule(library, "metrics").pairwise_distances, dataset.Q[:1000], dataset.X, metric)


def prepare_silhouette(library, dataset, k):
    return partial(import_submodule(library, "metrics").silhouette_score, dataset.X_subset, dataset.y_subset)


def prepare_kmeans(method, library, dataset, k, **params):
    """Prepare `method` of KMeans. Without `params`, both libraries start from the same centers."""
    params = params or {"init": dataset.X_dense[:k], "tol": 0}
    model = import_submodule(library, "cluster").KMeans(k, max_iter=10, **params)
    if method != "fit":
        model.fit(dataset.X)
    return partial(getattr(model, method), dataset.X)


def prepare_tree(method, library, dataset, k, **params):
    """Prepare `method`, which is a method of DecisionTreeClassifier or an export function."""
    tree = import_submodule(library, "tree")
    model = tree.DecisionTreeClassifier(random_state=0, **params)
    if method in ("fit", "cost_complexity_pruning_path"):
        return partial(getattr(model, method), dataset.X, dataset.y)
    model.fit(dataset.X_subset, dataset.y_subset)
    if method.startswith("export"):
        return partial(getattr(tree, method), model)
    return partial(getattr(model, method), dataset.X)


def prepare_single_linkage(library, dataset, k):
    cluster = import_submodule(library, "cluster")
    model = cluster.MSTClustering(k) if library == "fastml" else cluster.AgglomerativeClustering(k, linkage="single")
    return partial(model.fit, dataset.X_subset)


def prepare_text_classifier(library, dataset, k):
    model = text.GuidedLRCClassifier() if library == "fastml" else LinearSVC()
    return lambda: model.fit(dataset.X, dataset.y).predict(dataset.Q)


ALL_INPUTS = list(INPUTS)
DEFAULT_K_INPUTS = [name for name in INPUTS if not name.startswith("k =")]
DENSE_INPUTS = [name for name in DEFAULT_K_INPUTS if name != "sparse"]
CORE_INPUTS = ["default", "100 rows", "4 columns", "300 columns", "sparse"]
SMALL_INPUTS = ["default", "100 rows", "4 columns"]
# The prepare function and the input names of each operation.
OPERATIONS = {
    "kneighbors": (partial(prepare_neighbors, "kneighbors"), ALL_INPUTS),
    "fit and one query": (prepare_neighbors_fit, DEFAULT_K_INPUTS),
    "kneighbors_graph": (partial(prepare_neighbors, "kneighbors_graph"), [*CORE_INPUTS, "k = 1,000"]),
    "KNeighborsTransformer": (partial(prepare_neighbors, "transform", class_name="KNeighborsTransformer"), CORE_INPUTS),
    "classifier predict": (
        partial(prepare_neighbors, "predict", class_name="KNeighborsClassifier"),
        [*CORE_INPUTS, "k = 1,000"],
    ),
    "classifier predict_proba": (
        partial(prepare_neighbors, "predict_proba", class_name="KNeighborsClassifier", weights="distance"),
        CORE_INPUTS,
    ),
    "regressor predict": (
        partial(prepare_neighbors, "predict", class_name="KNeighborsRegressor"),
        [*CORE_INPUTS, "k = 1,000"],
    ),
    "kneighbors, cosine": (
        partial(prepare_neighbors, "kneighbors", metric="cosine"),
        [*CORE_INPUTS, "100 x 4,096", "one-hot"],
    ),
    "kneighbors, manhattan": (
        partial(prepare_neighbors, "kneighbors", metric="manhattan"),
        [*CORE_INPUTS, "100 x 4,096", "one-hot"],
    ),
    "kneighbors, kd_tree": (partial(prepare_neighbors, "kneighbors", algorithm="kd_tree"), SMALL_INPUTS),
    "kneighbors, ball_tree": (partial(prepare_neighbors, "kneighbors", algorithm="ball_tree"), SMALL_INPUTS),
    "kneighbors, chebyshev": (partial(prepare_metric_search, "chebyshev"), SMALL_INPUTS),
    "kneighbors, hamming": (partial(prepare_metric_search, "hamming"), ["int64", "one-hot"]),
    "kneighbors, haversine": (partial(prepare_metric_search, "haversine", n_features=2), SMALL_INPUTS[:2]),
    "kneighbors, p = 0.5": (partial(prepare_metric_search, "minkowski", p=0.5), SMALL_INPUTS),
    "kneighbors, p = 3": (partial(prepare_metric_search, "minkowski", p=3), SMALL_INPUTS),
    "kneighbors, canberra": (partial(prepare_metric_search, "canberra"), SMALL_INPUTS),
    "kneighbors, correlation": (partial(prepare_metric_search, "correlation"), SMALL_INPUTS),
    "kneighbors, mahalanobis": (partial(prepare_metric_search, "mahalanobis"), SMALL_INPUTS),
    "radius holding 1%": (partial(prepare_radius_search, 0.01), DEFAULT_K_INPUTS),
    "radius holding 80%": (partial(prepare_radius_search, 0.8), CORE_INPUTS),
    "radius_neighbors_graph": (partial(prepare_radius_search, 0.05, method="radius_neighbors_graph"), CORE_INPUTS),
    "pairwise_distances": (partial(prepare_pairwise_distances, "euclidean"), DEFAULT_K_INPUTS),
    "pairwise_distances, cosine": (partial(prepare_pairwise_distances, "cosine"), CORE_INPUTS),
    "pairwise_distances, manhattan": (partial(prepare_pairwise_distances, "manhattan"), CORE_INPUTS),
    "silhouette_score": (prepare_silhouette, DEFAULT_K_INPUTS),
    "KMeans.fit, 10 iterations": (partial(prepare_kmeans, "fit"), ALL_INPUTS),
    "KMeans.fit with k-means++": (partial(prepare_kmeans, "fit", random_state=0), [*CORE_INPUTS, "k = 100"]),
    "KMeans.predict": (partial(prepare_kmeans, "predict"), ALL_INPUTS),
    "KMeans.transform": (partial(prepare_kmeans, "transform"), ALL_INPUTS),
    "KMeans.score": (partial(prepare_kmeans, "score"), [*CORE_INPUTS, "k = 100"]),
    "tree fit": (partial(prepare_tree, "fit"), DEFAULT_K_INPUTS),
    "tree fit, depth 2": (partial(prepare_tree, "fit", max_depth=2), CORE_INPUTS),
    "tree fit, sqrt features": (partial(prepare_tree, "fit", max_features="sqrt"), [*CORE_INPUTS, "4,096 columns"]),
    "tree fit, 8 leaves": (partial(prepare_tree, "fit", max_leaf_nodes=8), CORE_INPUTS),
    "tree predict": (partial(prepare_tree, "predict"), DEFAULT_K_INPUTS),
    "tree predict_proba": (partial(prepare_tree, "predict_proba"), CORE_INPUTS),
    "tree decision_path": (partial(prepare_tree, "decision_path"), CORE_INPUTS),
    "tree pruning path": (partial(prepare_tree, "cost_complexity_pruning_path"), SMALL_INPUTS),
    "export_text": (partial(prepare_tree, "export_text"), SMALL_INPUTS),
    "export_graphviz": (partial(prepare_tree, "export_graphviz"), SMALL_INPUTS),
    "MSTClustering against single linkage": (prepare_single_linkage, DENSE_INPUTS),
    "GuidedLRCClassifier against LinearSVC": (prepare_text_classifier, ["sparse"]),
}


def measure_best_times(functions):
    """Return the minimum time of each of `functions`, which alternate for `N_ROUNDS` rounds, or fewer if slow."""
    times_by_function = [[] for _ in functions]
    for _ in range(N_ROUNDS):
        for function, times in zip(functions, times_by_function, strict=True):
            if sum(times) < MAX_SECONDS_FOR_REPEAT:
                time.sleep(COOLDOWN_SECONDS)
                deadline = time.perf_counter() + SECONDS_PER_ROUND
                while (start := time.perf_counter()) < deadline:
                    function()
                    times.append(time.perf_counter() - start)
    return [min(times) for times in times_by_function]


def measure_case(prepare, config):
    """Return the times of fastml and scikit-learn for the operation `prepare` on the input `config`."""
    dataset = get_dataset(config.n_rows, config.n_features, config.variant)
    with threadpool_limits(config.n_threads), warnings.catch_warnings(action="ignore"):
        return measure_best_times([prepare(library, dataset, config.k) for library in ("fastml", "sklearn")])


def format_row(operation, times, min_speedup):
    """Return the table row of `operation`. `times` maps each input name to (fastml seconds, scikit-learn seconds)."""
    speedups = {name: sklearn_seconds / fastml_seconds for name, (fastml_seconds, sklearn_seconds) in times.items()}
    worst_input = min(speedups, key=speedups.get)
    scaling = ""
    if {"default", "100,000 rows"} <= set(times):
        scaling = "{:.0f}x; scikit-learn {:.0f}x".format(*np.divide(times["100,000 rows"], times["default"]))
    slow_inputs = [
        f"{name} {speedup:.2f}x ({format_duration(times[name][0])})"
        for name, speedup in speedups.items()
        if speedup < min_speedup
    ]
    cells = [
        operation,
        str(len(speedups)),
        f"{np.median(list(speedups.values())):.1f}x",
        f"{speedups[worst_input]:.1f}x, {worst_input}",
        scaling,
        "; ".join(slow_inputs),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("keywords", nargs="*", help="run only the cases whose names contain all of these")
    parser.add_argument("--below", type=float, default=1, help="list each case whose speedup is below this")
    arguments = parser.parse_args()
    print("| Call | Inputs | Median | Minimum | Time at ten times the rows | Below the threshold |\n|" + " --- |" * 6)
    for operation, (prepare, input_names) in OPERATIONS.items():
        selected = [name for name in input_names if all(word in f"{operation}, {name}" for word in arguments.keywords)]
        if selected:
            times = {name: measure_case(prepare, INPUTS[name]) for name in selected}
            print(format_row(operation, times, arguments.below), flush=True)


if __name__ == "__main__":
    main()
