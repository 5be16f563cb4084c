"""Time and peak memory of the text classifiers on generated corpora, at two sizes a factor of 10 apart.

python -m benchmarks.text_memory
"""

from tests.subprocess_utils import run_script

SCRIPT = """
    from scipy.sparse import csr_array
    import fastml.text
    y = rng.integers({n_classes}, size={n_rows} + {n_queries})
    # 30 Zipf-distributed terms per document. A third of them are shifted by an offset that depends on the class.
    terms = (rng.zipf(1.15, (len(y), 30)) + 199 * y[:, None] * (np.arange(30) < 10)) % 200_000
    X = csr_array((np.ones(terms.size), terms.ravel().astype("i4"), np.arange(len(y) + 1, dtype="i4") * 30))
    X.sum_duplicates()
    Q = X[:{n_queries}]
    X = X[{n_queries}:]
    start = time.perf_counter()
    peak_mb = measure_peak_memory(lambda: fastml.text.{method}Classifier().fit(X, y[{n_queries}:]).predict(Q))
    input_mb = 12e-6 * X.nnz  # A float64 value and an int32 index per nonzero.
    print(input_mb, time.perf_counter() - start, peak_mb)
"""
N_QUERIES_BY_METHOD = {"CNDLRC": 1000, "CCNDLRC": 100, "GuidedLRC": 1000}

if __name__ == "__main__":
    headers = (f"{method}, {n_queries:,} queries" for method, n_queries in N_QUERIES_BY_METHOD.items())
    print(f"| Documents | Classes | X | {' | '.join(headers)} |\n|" + " --- |" * (3 + len(N_QUERIES_BY_METHOD)))
    for n_rows, n_classes in [(50_000, 2), (500_000, 2), (20_000, 1000), (200_000, 1000)]:
        cells = []
        for method, n_queries in N_QUERIES_BY_METHOD.items():
            script = SCRIPT.format(method=method, n_rows=n_rows, n_classes=n_classes, n_queries=n_queries)
            # malloc must return the memory that generation freed. Otherwise fit reuses it, and the peak is too low.
            input_mb, seconds, peak_mb = map(float, run_script(script, MALLOC_MMAP_THRESHOLD_="65536"))
            cells.append(f"{peak_mb:,.0f} MB, {seconds:.2f} s")
        print(f"| {n_rows:,} | {n_classes:,} | {input_mb:.0f} MB | {' | '.join(cells)} |", flush=True)
