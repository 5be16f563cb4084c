"""Print the tables of docs/performance.md on out-of-core trees, and on SLIQ, SPRINT and flag arrays.

python -m benchmarks.tree_memory
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from fastml.datasets import make_agrawal
from tests.subprocess_utils import run_script

N_ROWS = 20_000_000
ROWS_PER_FILE = 1_000_000
# Each fit runs in a separate process, so that it cannot reuse memory that an earlier fit freed.
FIT_SCRIPT = """
    import hashlib
    import pyarrow.dataset
    from fastml.tree import DecisionTreeClassifier
    from fastml.tree._growth.plan import GrowthPlan

    bytes_written = []
    grow_tree = GrowthPlan.grow_tree

    def grow_tree_and_record_bytes(*arguments):
        output = grow_tree(*arguments)
        bytes_written.append(output.bytes_written)
        return output

    GrowthPlan.grow_tree = grow_tree_and_record_bytes
    X, y = (np.load({directory!r} + name, mmap_mode="r")[:{n_rows}] for name in ("/X.npy", "/y.npy"))
    if {source!r} == "array":
        X = np.array(X)
        y = np.array(y)
    if {source!r} == "Parquet":
        X = pyarrow.dataset.dataset({directory!r} + "/parts")
        y = "y"
    model = DecisionTreeClassifier(max_depth=12, **{parameters!r})
    start = time.perf_counter()
    peak_memory_mb = measure_peak_anonymous_memory(lambda: model.fit(X, y))
    digest = hashlib.sha256(b"".join(values.tobytes() for values in model.tree_.arrays.values())).hexdigest()
    print(time.perf_counter() - start, peak_memory_mb, sum(bytes_written) / 1e6, digest)
"""


def write_training_data(directory):
    """Write the same rows to `directory` as .npy files and as a Parquet dataset."""
    X = np.lib.format.open_memmap(directory / "X.npy", "w+", np.float32, (N_ROWS, 9))
    y = np.lib.format.open_memmap(directory / "y.npy", "w+", np.uint8, (N_ROWS,))
    (directory / "parts").mkdir()
    for start in range(0, N_ROWS, ROWS_PER_FILE):
        rows = slice(start, start + ROWS_PER_FILE)
        X[rows], y[rows] = make_agrawal(ROWS_PER_FILE, random_state=start)
        table = pyarrow.table({f"x{column}": X[rows, column] for column in range(9)} | {"y": y[rows]})
        pyarrow.parquet.write_table(table, directory / f"parts/{start:09}.parquet")


def print_comparison(directory, n_rows, runs):
    """Print a table row for each (source, parameters) in `runs`, and check that all give the same tree."""
    print(f"\n| {n_rows:,} rows | Time | Peak growth of anonymous memory | Lists written |\n| --- | --- | --- | --- |")
    digests = set()
    for source, parameters in runs:
        script = FIT_SCRIPT.format(directory=str(directory), n_rows=n_rows, source=source, parameters=parameters)
        *measurements, digest = run_script(script)
        digests.add(digest)
        label = ", ".join([source, *(f'`{name}="{value}"`' for name, value in parameters.items())])
        print("| {} | {:.2f} s | {:,.0f} MB | {:,.0f} MB |".format(label, *map(float, measurements)), flush=True)
    assert len(digests) == 1, f"All runs must give the same tree; got {len(digests)} distinct trees."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_training_data(Path(directory))
        out_of_core = {"memory_limit": "256MB"}
        print_comparison(directory, N_ROWS, [("array", {}), ("memmap", out_of_core), ("Parquet", out_of_core)])
        algorithms = [{"algorithm": algorithm} for algorithm in ("sliq", "sprint", "flags")]
        print_comparison(directory, ROWS_PER_FILE, [("array", parameters) for parameters in algorithms])
        print_comparison(
            directory,
            4 * ROWS_PER_FILE,
            [("memmap", parameters | {"memory_limit": "80MB"}) for parameters in algorithms],
        )
