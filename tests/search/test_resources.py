"""Memory usage, interruption and fork safety of neighbor searches."""

import sys

import pytest

from tests.subprocess_utils import run_script


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_model_and_search_memory_are_bounded():
    model_mb, *search_peaks_mb = run_script("""
        from fastml.neighbors import KNeighborsClassifier
        X = rng.integers(256, size=(125_000, 128), dtype=np.uint8)
        y = np.zeros(125_000, int)
        KNeighborsClassifier().fit(X[:999], y[:999]).predict(X[:999])
        initial_mb = read_memory_mb()
        model = KNeighborsClassifier(algorithm="brute").fit(X, y)
        model.predict(X[:99])
        print(read_memory_mb() - initial_mb)
        print(measure_peak_memory(lambda: model.predict(X[:3000])))
        print(measure_peak_memory(lambda: model.set_params(n_neighbors=4000).predict(X[:1500])))
        model = KNeighborsClassifier(50).fit(X[:60, :3], y[:60])
        print(measure_peak_memory(lambda: model.predict(X.reshape(-1, 32)[:, :3])))
    """)
    # In MB: the copy of X, the encoding at one byte per value, 32 bytes per row, and two huge pages.
    assert float(model_mb) < 16 + 16 + 4 + 4
    assert all(float(peak_mb) < 64 for peak_mb in search_peaks_mb), search_peaks_mb


def test_sigint_interrupts_search_and_leaves_model_usable():
    """Without the interrupt, each search would run for up to an hour."""
    output = run_script("""
        from fastml.neighbors import NearestNeighbors
        X = rng.random((100_000, 30))
        Q = np.broadcast_to(X[0] + 1, (1_000_000, 30))
        for algorithm, p in ("brute", 0.5), ("kd_tree", 0.5), ("brute", 2):
            model = NearestNeighbors(algorithm=algorithm, p=p).fit(X)
            print(is_interrupted(lambda: model.kneighbors(Q)), model.kneighbors(X[7:8])[1][0, 0])
    """)
    assert output == ["True", "7"] * 3


def test_search_in_forked_child_matches_parent():
    assert run_script("""
        from fastml.neighbors import NearestNeighbors
        X = rng.random((5000, 40))
        expected = NearestNeighbors().fit(X).kneighbors()[1]
        if not os.fork():
            os._exit(int((NearestNeighbors().fit(X).kneighbors()[1] != expected).any()))
        print(os.wait()[1])
    """) == ["0"]
