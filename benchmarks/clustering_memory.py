"""Time and peak memory of the clustering methods, each measured in a separate process.

python -m benchmarks.clustering_memory
"""

from tests.subprocess_utils import run_script

SCRIPT = """
    from sklearn.datasets import make_blobs
    from benchmarks import data
    from fastml.cluster import Canopy, DensityCanopy, KMeans, MSTClustering
    from fastml.metrics import silhouette_score
    X = {data_expression}
    start = time.perf_counter()
    peak_mb = measure_peak_memory(lambda: {call})
    print(time.perf_counter() - start, peak_mb)
"""
FASHION_MNIST = "data.load_images('Fashion-MNIST', 'float32')[0]"
GAUSSIAN = "data.make_gaussian(100_000, 32, float)"
BLOBS = "make_blobs({}, 2, centers=10, random_state=0)[0]"
FIT_MST = "MSTClustering(10).fit(X)"
# The expression for X and the measured call of each job.
JOBS = {
    "k-means, Fashion-MNIST, k = 256": (FASHION_MNIST, "KMeans(256, random_state=0).fit(X)"),
    "k-means, Fashion-MNIST, k = 1,024, 20 iterations": (
        FASHION_MNIST,
        "KMeans(1024, init=X[:1024], max_iter=20).fit(X)",
    ),
    "k-means, 1M pixels, k = 64": ("data.load_pixels().astype('f4')", "KMeans(64, random_state=0).fit(X)"),
    "Density Canopy, mean radius, USPS": (
        "data.load_images('USPS', float)[0]",
        "DensityCanopy(max_samples=None, radius='mean').fit(X)",
    ),
    "Canopy, 100,000 x 32, 1,526 canopies": (GAUSSIAN, "Canopy(7.35, 7).fit(X)"),
    "Canopy, 100,000 x 32, 331 canopies that hold nearly every row": (GAUSSIAN, "Canopy().fit(X)"),
    "Silhouette, 20,000 x 784": (FASHION_MNIST, "silhouette_score(X[:20_000], np.arange(20_000) % 10)"),
    "Spanning-tree clustering, blobs 1M x 2": (BLOBS.format(10**6), FIT_MST),
    "Spanning-tree clustering, blobs 10M x 2": (BLOBS.format(10**7), FIT_MST),
    "Spanning-tree clustering, all 70,000 MNIST rows": ("np.concatenate(data.load_images('MNIST'))", FIT_MST),
}

if __name__ == "__main__":
    print("| Job | Time | Peak memory beyond the data |\n| --- | --- | --- |")
    for job, (data_expression, call) in JOBS.items():
        script = SCRIPT.format(data_expression=data_expression, call=call)
        # malloc must return the memory that loading freed. Otherwise the call reuses it, and the peak is too low.
        seconds, peak_mb = map(float, run_script(script, MALLOC_MMAP_THRESHOLD_="65536"))
        print(f"| {job} | {seconds:.2f} s | {peak_mb:,.0f} MB |", flush=True)
