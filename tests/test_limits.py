"""Inputs of over 2^31 values, failed allocations and Ctrl-C, for every family of estimators."""

import sys

import pytest

from tests.subprocess_utils import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MODELS_SCRIPT = """
        from scipy.sparse import csr_array
        from fastml import cluster, neighbors, text, tree
        models = [
            neighbors.KNeighborsClassifier(), neighbors.KNeighborsRegressor(algorithm="kd_tree"),
            neighbors.KNeighborsClassifierCV(), neighbors.KNeighborsClassifier(algorithm=neighbors.ClusterIndex()),
            cluster.KMeans(300), cluster.Canopy(t2=0.9), cluster.DensityCanopy(None, radius="mean"),
            cluster.MSTClustering(),
            tree.DecisionTreeClassifier(), tree.DecisionTreeClassifier(algorithm="flags"),
            text.CNDLRCClassifier(), text.CCNDLRCClassifier(), text.CRCClassifier(), text.SRCClassifier(),
            text.GuidedLRCClassifier(),
        ]
"""
N_MODELS = 15


def test_sigint_interrupts_every_estimator_and_leaves_it_usable():
    script = """
        X = rng.standard_normal((200_000, 60)).astype("f4")
        y = rng.integers(40, size=200_000)
        for model in models:
            def fit_and_predict_forever():
                while True:
                    model.fit(X, y).predict(X)
            print(is_interrupted(fit_and_predict_forever), len(model.fit(X[:400], y[:400]).predict(X[:3])))
    """
    assert run_script(MODELS_SCRIPT + script) == ["True", "3"] * N_MODELS


def test_failed_allocation_raises_memory_error_and_preserves_model():
    script = """
        import resource
        X = rng.standard_normal((3000, 30))
        y = rng.integers(3, size=3000)
        for model in models:
            model.fit(X[:400], y[:400]).predict(X[:9])
        X_large = np.tile(X[:, :8], (700, 1)) + np.arange(2_100_000)[:, None]
        y_large = np.tile(y, 700)
        for model in models:
            resource.setrlimit(resource.RLIMIT_AS, (int(read_memory_mb("VmSize") * 1e6 + 2e7), -1))
            try:
                model.fit(X_large, y_large)
            except MemoryError:
                print("MemoryError")
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            print(len(model.predict(X[:3])))
    """
    # malloc must return freed memory to the system. Otherwise a fit can reuse enough of it to run for hours.
    output = run_script(MODELS_SCRIPT + script, MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="65536")
    assert output == ["MemoryError", "3"] * N_MODELS


def test_predictions_are_correct_for_input_over_int32_size():
    script = """
        from fastml import cluster, metrics, tree
        # Zero pages that are never written use no physical memory.
        X = np.zeros((2**19 + 9, 4096), np.uint8)
        X[-1] = 1
        model = cluster.KMeans(2, init=X[-2:]).fit(X[-2:])
        print(np.flatnonzero(model.predict(X)), np.flatnonzero(metrics.pairwise_distances(X, X[:1])))
        print(np.flatnonzero(tree.DecisionTreeClassifier().fit(X[-2:], [0, 1]).predict(X)))
    """
    assert run_script(script) == ["[524296]"] * 3
