"""The leave-one-out accuracy of every k from 1 to 30."""

import numpy as np
import sklearn.neighbors
from sklearn.model_selection import GridSearchCV

from benchmarks.searches import search_with_numpy
from fastml.neighbors import KNeighborsClassifierCV
from tests.real_data import get_shared_path

MAX_K = 30


def compute_accuracies(neighbors, y):
    """Return the accuracy of each k, given the sorted `neighbors` of every row and the labels `y`."""
    # Each vote's bonus exceeds the sum of all later bonuses, so the class of the nearest neighbor wins a tie.
    vote_weights = 1 + 0.5 ** np.arange(2, MAX_K + 2)
    votes = (y[neighbors][:, :, None] == np.arange(10)) * vote_weights[:, None]
    return (votes.cumsum(axis=1).argmax(axis=2) == y[:, None]).mean(axis=0)


def test_select_k(compare_runtimes):
    arrays = np.load(get_shared_path("images/mnist.npz"))
    X = arrays["X_train"][:10_000]
    y = arrays["y_train"][:10_000]
    X_float32 = X.astype(np.float32)

    def evaluate_with_single_search():
        model = sklearn.neighbors.NearestNeighbors(n_neighbors=MAX_K, algorithm="brute").fit(X_float32)
        return compute_accuracies(model.kneighbors(return_distance=False), y)

    grid_search = GridSearchCV(sklearn.neighbors.KNeighborsClassifier(), {"n_neighbors": [1, 15, 30]}, refit=False)
    expected = evaluate_with_single_search()
    compare_runtimes(
        "Choosing k from 1 to 30, 10,000 MNIST rows",
        lambda: KNeighborsClassifierCV().fit(X, y).cv_results_["mean_test_score"][::2],
        {"one scikit-learn search": evaluate_with_single_search},
        unranked={
            "numpy": (lambda: compute_accuracies(search_with_numpy(X_float32, X_float32, k=MAX_K + 1)[:, 1:], y), 1),
            "GridSearchCV": (lambda: grid_search.fit(X_float32, y), 3 / MAX_K),
        },
        check=lambda actual, library: np.testing.assert_allclose(actual, expected, atol=2e-4),
        target=4,
    )
