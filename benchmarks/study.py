"""Prints the tables and draws the plot of docs/study.md, the four-part study of NDC-KNN+.

python -m benchmarks.study noise.png
"""

import sys
import time

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import completeness_score, homogeneity_score

from benchmarks import data
from fastml.cluster import DensityCanopy, KMeans
from fastml.metrics import silhouette_score
from fastml.neighbors import ClusterIndex, KNeighborsClassifier
from fastml.neural import NDCKNNClassifier

DATASETS = ("MNIST", "USPS", "Fashion-MNIST")
N_CLASSES = 10
METHODS = {
    "exact": "auto",
    "DCKNN": ClusterIndex(n_clusters="canopy", n_probe=1),
    "DCKNN+": ClusterIndex(n_clusters="canopy", n_probe=1, enhance=True),
}
K_VALUES = (1, 3, 5, 7, 9)
NOISE_RATES = (0, 0.2, 0.4, 0.6)
N_NOISY_TRAINING_ROWS = 5000
N_NOISY_TEST_ROWS = 2000


def time_call(function, *arguments):
    """Return (result, seconds) of `function(*arguments)`."""
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def print_table(header, rows):
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def evaluate_search(algorithm, X, y, Q, y_test):
    """Yield a table cell for each k: the accuracy, the time to classify `Q`, and the fraction of distances computed."""
    for k in K_VALUES:
        model = KNeighborsClassifier(k, algorithm=algorithm).fit(X, y)
        accuracy, seconds = time_call(model.score, Q, y_test)
        scan_fraction = model.index_.scan_fraction(Q) if hasattr(model, "index_") else 1
        yield f"{100 * accuracy:.2f}, {1000 * seconds:.0f} ms, {scan_fraction:.0%}"


def fit_canopy_kmeans(X):
    """Fit k-means from the centers of the paper's density Canopy."""
    centers = DensityCanopy(radius="mean").fit(X).cluster_centers_
    return KMeans(len(centers), init=centers).fit(X)


def evaluate_clustering(X, y):
    """Yield table cells: the cluster count, then the cost and the scores of k-means from Canopy and from k-means++."""
    canopy_model, canopy_seconds = time_call(fit_canopy_kmeans, X)
    plusplus_model, plusplus_seconds = time_call(KMeans(canopy_model.n_clusters_, random_state=0).fit, X)
    yield canopy_model.n_clusters_
    for model, seconds in (canopy_model, canopy_seconds), (plusplus_model, plusplus_seconds):
        scores = (
            silhouette_score(X, model.labels_, sample_size=5000, random_state=0),
            homogeneity_score(y, model.labels_),
            completeness_score(y, model.labels_),
        )
        yield f"{seconds:.2f} s, {model.n_iter_} iterations"
        yield ", ".join(f"{score:.2f}" for score in scores)


def evaluate_with_noise(dataset, noise_type, noise_rate):
    """Return the accuracy of each method when a fraction `noise_rate` of the labels or pixels is corrupted.

    A wrong label is drawn from the other classes. A noisy pixel is set to black or white, in the test set too.
    """
    rng = np.random.default_rng(0)
    X, Q = data.load_images(dataset)
    y, y_test = data.load_labels(dataset)
    X = X[:N_NOISY_TRAINING_ROWS]
    y = y[:N_NOISY_TRAINING_ROWS]
    Q = Q[:N_NOISY_TEST_ROWS]
    y_test = y_test[:N_NOISY_TEST_ROWS]
    if noise_type == "wrong labels":
        y = np.where(rng.random(len(y)) < noise_rate, (y + rng.integers(1, N_CLASSES, len(y))) % N_CLASSES, y)
    else:
        extremes = [X.min(), X.max()]
        X = np.where(rng.random(X.shape) < noise_rate, rng.choice(extremes, X.shape), X)
        Q = np.where(rng.random(Q.shape) < noise_rate, rng.choice(extremes, Q.shape), Q)
    accuracies = {
        f"{method}, pixels": KNeighborsClassifier(algorithm=algorithm).fit(X, y).score(Q, y_test)
        for method, algorithm in METHODS.items()
    }
    network = NDCKNNClassifier(epochs=8, random_state=0).fit(data.reshape_to_images(X), y).codes_
    codes = network.transform(data.reshape_to_images(X))
    query_codes = network.transform(data.reshape_to_images(Q))
    accuracies |= {
        f"{method}, codes": KNeighborsClassifier(algorithm=algorithm).fit(codes, y).score(query_codes, y_test)
        for method, algorithm in METHODS.items()
    }
    return accuracies | {"the network": (network.classify(data.reshape_to_images(Q)) == y_test).mean()}


def get_line_style(curve_index):
    """Return the style of a curve: one color per method, dashed on pixels, solid on codes, black for the network."""
    feature_index, method_index = divmod(curve_index, len(METHODS))
    if feature_index == 2:
        return {"color": "black"}
    return {"color": f"C{method_index}", "linestyle": "--" if feature_index == 0 else "-"}


def plot_noise_curves(output_path):
    """Save plots of accuracy against the noise rate, for each dataset and type of noise, to `output_path`."""
    figure, axes_grid = plt.subplots(2, 3, figsize=(12, 6.5), sharex=True, layout="constrained")
    for axes_column, dataset in zip(axes_grid.T, DATASETS, strict=True):
        noise_free = evaluate_with_noise(dataset, "wrong labels", 0)
        for axes, noise_type in zip(axes_column, ("wrong labels", "noisy pixels"), strict=True):
            runs = [noise_free, *(evaluate_with_noise(dataset, noise_type, rate) for rate in NOISE_RATES[1:])]
            for curve_index, method in enumerate(noise_free):
                percentages = [100 * accuracies[method] for accuracies in runs]
                axes.plot(NOISE_RATES, percentages, marker=".", label=method, **get_line_style(curve_index))
            axes.set(title=f"{dataset}, {noise_type}", ylabel="accuracy, %", xlabel=f"fraction of {noise_type}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(output_path, dpi=80)


def main():
    network_table = []
    search_table = []
    clustering_table = []
    for dataset in DATASETS:
        X, Q = data.load_images(dataset)
        y, y_test = data.load_labels(dataset)
        network, seconds = data.train_network(dataset)
        accuracy = (network.classify(data.reshape_to_images(Q)) == y_test).mean()
        network_table.append([dataset, f"{seconds:.0f} s", f"{100 * accuracy:.2f}"])
        codes = [network.transform(data.reshape_to_images(rows)) for rows in (X, Q)]
        for feature_type, (rows, queries) in {"pixels": (X, Q), "codes": codes}.items():
            name = f"{dataset} {feature_type}"
            clustering_table.append([name, *evaluate_clustering(rows, y)])
            for method, algorithm in METHODS.items():
                search_table.append([name, method, *evaluate_search(algorithm, rows, y, queries, y_test)])
    print_table(["Data", "Training", "The network's accuracy"], network_table)
    print_table(["Data", "Method", *(f"k = {k}" for k in K_VALUES)], search_table)
    print_table(["Data", "Clusters", "From Canopy", "Its scores", "From k-means++", "Its scores"], clustering_table)
    plot_noise_curves(sys.argv[1])


if __name__ == "__main__":
    main()
